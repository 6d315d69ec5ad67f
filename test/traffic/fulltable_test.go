//go:build e2e && guest && soak

package traffic_test

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"time"

	"shunt/agent/linux/sysctl"
	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

const twoTenants = `
nodes:
  - {name: node, tunnel_address: 10.91.0.1}
networks:
  - {name: greedy, type: vxlan, vni: 101, subnets: [10.1.0.0/24]}
  - {name: modest, type: vxlan, vni: 102, subnets: [10.2.0.0/24]}
security_groups:
  - {name: open, rules: [{direction: egress}, {direction: ingress}]}
ports:
  - {name: flooder, node: node, network: greedy, mac: "fa:16:3e:00:01:11", addresses: [10.1.0.11], security_groups: [open]}
  - {name: target, node: node, network: greedy, mac: "fa:16:3e:00:01:12", addresses: [10.1.0.12], security_groups: [open]}
  - {name: client, node: node, network: modest, mac: "fa:16:3e:00:02:11", addresses: [10.2.0.11], security_groups: [open]}
  - {name: server, node: node, network: modest, mac: "fa:16:3e:00:02:12", addresses: [10.2.0.12], security_groups: [open]}
`

// smallTable is the room that the connection tables are given. The kernel's is the whole machine's, which is why these
// tests run only in the guest.
const smallTable = 1000

func TestSoakOneGuestCannotFillConntrack(t *testing.T) {
	for _, setup := range []struct {
		datapath model.Datapath
		firewall model.Firewall
	}{{model.KernelDatapath, model.OVSFirewall}, {model.KernelDatapath, model.HybridFirewall}, {model.UserspaceDatapath, model.OVSFirewall}} {
		t.Run(fmt.Sprint(setup.datapath, " ", setup.firewall), func(t *testing.T) {
			n := newCrowdedNode(t, setup.datapath, setup.firewall)
			lasting := n.connect("flooder", "target")
			if limits := n.limits(); limits != "" {
				t.Errorf("a node with room has the limits %s", limits)
			}

			// Near the end, the pace is one that the agent keeps up with, even under emulation.
			n.flood(smallTable*3/4, 2*time.Millisecond)
			n.flood(smallTable*2/5, 30*time.Millisecond)
			n.expectRoom()
			n.Await(func() error {
				status, err := n.node.SwitchStatus(n.ctx)
				if err != nil {
					return err
				}
				if len(status.LimitedZones) != 1 && setup.firewall == model.OVSFirewall || len(status.LimitedZones) == 0 {
					return fmt.Errorf("status has %+v and the warnings %q", status.LimitedZones, status.Warnings)
				}
				if got := status.LimitedZones[0].Network; got != "greedy" && setup.firewall == model.OVSFirewall {
					return fmt.Errorf("the limit is on %q", got)
				}
				return nil
			})
			n.exchange(lasting)

			// A table that has filled while no agent ran gets room again.
			n.Must(n.node.L2.Stop(n.ctx))
			if limits := n.limits(); limits != "" {
				t.Errorf("the agent has left the limits %s", limits)
			}
			n.Await(func() error {
				if n.flood(smallTable/10, time.Millisecond); n.count() < smallTable*95/100 {
					return fmt.Errorf("the table has only %d connections", n.count())
				}
				return nil
			})
			n.Must(n.node.L2.Start(n.ctx))
			n.expectRoom()

			// Limits that a killed agent has left go when there is room.
			n.flood(smallTable, 5*time.Millisecond)
			n.node.L2.Kill()
			n.Exec("ovs-appctl", "dpctl/flush-conntrack")
			n.Must(n.node.L2.Start(n.ctx))
			n.Await(func() error {
				status, err := n.node.SwitchStatus(n.ctx)
				if err == nil && (len(status.Warnings) > 0 || n.limits() != "") {
					return fmt.Errorf("an empty table has the limits %q and the warnings %q", n.limits(), status.Warnings)
				}
				return err
			})
		})
	}
}

// crowdedNode is a node with two tenants and a small connection table.
type crowdedNode struct {
	*testing.T
	ctx     context.Context
	cluster *lab.Cluster
	node    *lab.Member
	// opened counts the flood's connections.
	opened *uint16
}

func newCrowdedNode(t *testing.T, datapath model.Datapath, firewall model.Firewall) crowdedNode {
	ctx, cancel := context.WithTimeout(t.Context(), 6*time.Minute)
	t.Cleanup(cancel)
	n, l := crowdedNode{T: t, ctx: ctx, opened: new(uint16)}, labtest.New(t)
	l.Datapath = datapath
	file, err := topology.Parse(t.Name(), []byte(twoTenants))
	n.Must(err)
	n.cluster, err = l.Deploy(ctx, file, lab.Options{Binary: labtest.Binary(t), Firewall: firewall})
	n.Must(err)
	n.node = n.cluster.Member("node")
	if datapath == model.UserspaceDatapath {
		n.Exec("ovs-appctl", "dpctl/ct-set-maxconns", strconv.Itoa(smallTable))
		return n
	}
	// The VMs' own namespaces would run into the same capacity.
	for vm, chain := range map[string]string{"flooder": "OUTPUT", "target": "PREROUTING"} {
		_, err := n.cluster.VM(vm).Run(ctx, "iptables", "-t", "raw", "-A", chain, "-p", "udp", "-j", "CT", "--notrack")
		n.Must(err)
	}
	const capacity = "net/netfilter/nf_conntrack_max"
	before, err := sysctl.Get(capacity)
	n.Must(err)
	set := func(value string) {
		_, err := sysctl.Set(capacity, value)
		n.Must(err)
	}
	set(strconv.Itoa(smallTable))
	t.Cleanup(func() { set(before) })
	// The flood's entries last as those of established connections do.
	n.Must(n.node.Sysctl("net/netfilter/nf_conntrack_udp_timeout", "3600"))
	return n
}

func (n crowdedNode) Must(err error) {
	n.Helper()
	if err != nil {
		n.Fatal(err)
	}
}

func (n crowdedNode) Await(check func() error) {
	n.Helper()
	ctx, cancel := context.WithTimeout(n.ctx, 40*time.Second)
	defer cancel()
	n.Must(lab.Await(ctx, check))
}

func (n crowdedNode) Exec(argv ...string) string {
	n.Helper()
	output, err := n.node.Run(n.ctx, argv...)
	n.Must(err)
	return strings.TrimSpace(output)
}

func (n crowdedNode) limits() string {
	_, zones, _ := strings.Cut(n.Exec("ovs-appctl", "dpctl/ct-get-limits"), "\n")
	return zones
}

func (n crowdedNode) count() int {
	return strings.Count(n.Exec("ovs-appctl", "dpctl/dump-conntrack"), "orig=")
}

// flood opens connections, one in each interval.
func (n crowdedNode) flood(connections int, interval time.Duration) {
	conn, err := n.cluster.VM("flooder").ListenPacket("udp", ":0")
	n.Must(err)
	defer conn.Close()
	for range connections {
		*n.opened++
		_, err := conn.WriteTo([]byte{0}, net.UDPAddrFromAddrPort(netip.AddrPortFrom(n.cluster.VM("target").IPv4(), 1000+*n.opened%60000)))
		n.Must(err)
		time.Sleep(interval)
	}
}

// connect returns the two ends of a new TCP connection.
func (n crowdedNode) connect(from, to string) (ends [2]net.Conn) {
	n.Helper()
	listener, err := n.cluster.VM(to).Listen("tcp", fmt.Sprint(n.cluster.VM(to).IPv4(), ":0"))
	n.Must(err)
	defer listener.Close()
	ends[0], err = n.cluster.VM(from).DialWith(n.ctx, &net.Dialer{Timeout: 20 * time.Second}, "tcp", listener.Addr().String())
	n.Must(err)
	n.Cleanup(func() { ends[0].Close() })
	ends[1], err = listener.Accept()
	n.Must(err)
	n.Cleanup(func() { ends[1].Close() })
	n.exchange(ends)
	return ends
}

func (n crowdedNode) exchange(ends [2]net.Conn) {
	n.Helper()
	for i, end := range []net.Conn{ends[1], ends[0]} {
		n.Must(ends[i].SetReadDeadline(time.Now().Add(20 * time.Second)))
		_, err := end.Write([]byte{0})
		n.Must(err)
		_, err = ends[i].Read(make([]byte, 1))
		n.Must(err)
	}
}

// expectRoom checks that the other tenant can open connections, and not by the luck of the kernel's evictions.
func (n crowdedNode) expectRoom() {
	n.Helper()
	n.Await(func() error {
		if count := n.count(); count > smallTable*92/100 {
			return fmt.Errorf("the table has %d connections of %d", count, smallTable)
		}
		return nil
	})
	for range 5 {
		n.connect("client", "server")
	}
}
