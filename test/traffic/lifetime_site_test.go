//go:build e2e

package traffic_test

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

// twinTopology has the same on two nodes: a router, a client behind SNAT, and a server with a floating IP. The client
// may only open connections and the server may only accept them, so every reply depends on conntrack.
const twinTopology = `
nodes:
  - {name: fast, tunnel_address: 10.91.0.1}
  - {name: plain, tunnel_address: 10.91.0.2}
networks:
  - {name: fast, type: vxlan, vni: 1, subnets: [10.1.0.0/24]}
  - {name: plain, type: vxlan, vni: 2, subnets: [10.2.0.0/24]}
  - {name: public, type: flat, physical_network: external, subnets: [203.0.113.0/24]}
security_groups:
  - {name: clients, rules: [{direction: egress}]}
  - name: servers
    rules:
      - {direction: ingress, protocol: tcp, ports: 5000-9999}
      - {direction: ingress, protocol: udp, ports: 5000-9999}
ports:
  - {name: fast-c, network: fast, node: fast, mac: "fa:16:3e:00:01:0a", addresses: [10.1.0.10], security_groups: [clients]}
  - {name: fast-s, network: fast, node: fast, mac: "fa:16:3e:00:01:0b", addresses: [10.1.0.11], security_groups: [servers]}
  - {name: plain-c, network: plain, node: plain, mac: "fa:16:3e:00:02:0a", addresses: [10.2.0.10], security_groups: [clients]}
  - {name: plain-s, network: plain, node: plain, mac: "fa:16:3e:00:02:0b", addresses: [10.2.0.11], security_groups: [servers]}
routers:
  - name: fast
    node: fast
    interfaces: [{network: fast, addresses: [10.1.0.1]}]
    gateway: {network: public, addresses: [203.0.113.2], next_hops: [203.0.113.1]}
    floating_ips: [{address: 203.0.113.12, fixed_ip: 10.1.0.11}]
  - name: plain
    node: plain
    interfaces: [{network: plain, addresses: [10.2.0.1]}]
    gateway: {network: public, addresses: [203.0.113.3], next_hops: [203.0.113.1]}
    floating_ips: [{address: 203.0.113.13, fixed_ip: 10.2.0.11}]
`

// establishedTimeout is the twins' timeout for an idle connection.
const establishedTimeout = 3000 * time.Second

// twins is a cluster of two equal nodes, of which one is accelerated.
type twins struct {
	*lab.Cluster
	fast, plain *twin
	// unit is the length of a step. The shortened timeouts are multiples of it.
	unit     time.Duration
	lastPort uint16
}

// A twin is one of the nodes.
type twin struct {
	*lab.Member
	router, client, server, outside *lab.Namespace
	serverIP, floatingIP, outsideIP netip.Addr
}

// lossTimeout stands in for conntrack's 300 s.
func (w *twins) lossTimeout() time.Duration { return 14 * w.unit }

func newTwins(t *testing.T) *twins {
	t.Helper()
	w := &twins{unit: time.Second, lastPort: 5000}
	// The cache is too small for the connections, so it forgets them as they fall idle.
	w.Cluster = labtest.Deploy(t, twinTopology, lab.Options{
		NIC: lab.Tap, Config: "[fastpath]\nmax_flows = 128\n[ovs]\novsdb_timeout = 60",
		BeforeAgents: func(cluster *lab.Cluster) error {
			fast := cluster.Member("fast")
			fast.L2.Accelerate, fast.L3.Accelerate = true, true
			return nil
		},
	})
	if w.Datapath == model.KernelDatapath {
		w.unit *= 3 // It comes with emulation.
	}
	build := func(name, floatingIP, outsideIP string) *twin {
		node := &twin{
			Member: w.Member(name), client: w.VM(name + "-c").Namespace, server: w.VM(name + "-s").Namespace, outside: w.Outside,
			serverIP: w.VM(name + "-s").IPv4(), floatingIP: netip.MustParseAddr(floatingIP), outsideIP: netip.MustParseAddr(outsideIP),
		}
		var err error
		node.router, err = node.OpenNamespace("qrouter-" + name)
		labtest.Must(t, err)
		t.Cleanup(node.router.Close)
		labtest.Must(t, w.Outside.AddAddress(lab.GuestNIC, netip.PrefixFrom(node.outsideIP, 24)))
		node.setTimeouts(t, map[string]time.Duration{
			"tcp_timeout_established": establishedTimeout, "tcp_timeout_unacknowledged": w.lossTimeout(), "tcp_timeout_max_retrans": w.lossTimeout(),
			"tcp_timeout_close": 8 * w.unit, "udp_timeout": 8 * w.unit, "udp_timeout_stream": 120 * w.unit,
			// As by default, no closing state outlasts unacknowledged data, whose timeout would otherwise cut it short.
			"tcp_timeout_fin_wait": w.lossTimeout(), "tcp_timeout_close_wait": w.lossTimeout(),
			"tcp_timeout_last_ack": w.lossTimeout(), "tcp_timeout_time_wait": w.lossTimeout(),
		})
		return node
	}
	w.fast, w.plain = build("fast", "203.0.113.12", "203.0.113.22"), build("plain", "203.0.113.13", "203.0.113.23")
	return w
}

func (w *twins) port() uint16 {
	w.lastPort++
	return w.lastPort
}

// setTimeouts changes the node's namespace and its router's, which both are the lab's own.
func (n *twin) setTimeouts(t *testing.T, timeouts map[string]time.Duration) {
	t.Helper()
	for name, timeout := range timeouts {
		for _, ns := range []*lab.Namespace{n.Namespace, n.router} {
			labtest.Must(t, ns.Sysctl("net/netfilter/nf_conntrack_"+name, strconv.Itoa(int(timeout/time.Second))))
		}
	}
}

func (n *twin) shunt(t *testing.T, args ...string) {
	t.Helper()
	_, err := n.Shunt(t.Context(), args...)
	labtest.Must(t, err)
}

func (n *twin) killAgents() {
	n.L2.Kill()
	n.L3.Kill()
}

func (n *twin) startAgents(t *testing.T) {
	t.Helper()
	labtest.Must(t, n.L2.Start(t.Context()))
	labtest.Must(t, n.L3.Start(t.Context()))
}

// hits counts those of the accelerated node's switch and router.
func (n *twin) hits(t *testing.T) (switched, routed uint64) {
	t.Helper()
	l2, err := n.SwitchStatus(t.Context())
	labtest.Must(t, err)
	l3, err := n.RoutingStatus(t.Context())
	labtest.Must(t, err)
	for _, router := range l3.Routers {
		routed += router.Hits
	}
	return l2.FastPath.Hits, routed
}

// lifetimes has the time that is left to the entries of one table, longest first, by the server's port.
type lifetimes map[uint16][]time.Duration

var (
	zoneEntry   = regexp.MustCompile(`^(?:tcp|udp),orig=\([^)]*dport=(?P<port>\d+)\).*zone=.*timeout=(?P<left>\d+)`)
	routerEntry = regexp.MustCompile(`^(?:tcp|udp) +\d+ (?P<left>\d+) .*?dport=(?P<port>\d+)`)
)

// tables returns the lifetimes in the firewall's zone and in the router.
func (n *twin) tables(t *testing.T) map[string]lifetimes {
	t.Helper()
	read := func(ns *lab.Namespace, entry *regexp.Regexp, argv ...string) lifetimes {
		output, err := ns.Run(t.Context(), argv...)
		labtest.Must(t, err)
		found := lifetimes{}
		for line := range strings.Lines(output) {
			if match := entry.FindStringSubmatch(line); match != nil {
				port, _ := strconv.Atoi(match[entry.SubexpIndex("port")])
				left, _ := strconv.Atoi(match[entry.SubexpIndex("left")])
				found[uint16(port)] = append(found[uint16(port)], time.Duration(left)*time.Second)
			}
		}
		for _, times := range found {
			slices.Sort(times)
			slices.Reverse(times)
		}
		return found
	}
	return map[string]lifetimes{
		"zone":   read(n.Namespace, zoneEntry, "ovs-appctl", "dpctl/dump-conntrack", "-s"),
		"router": read(n.router, routerEntry, "conntrack", "-L"),
	}
}

// at returns the time that is left to a port's nth entry. One that has gone has none.
func (l lifetimes) at(port uint16, nth int) time.Duration {
	if nth < len(l[port]) {
		return l[port][nth]
	}
	return 0
}

// lasting fails unless a connection has an entry in each table on its way, with the timeout of an idle one.
func (c *scriptedConn) lasting(tables map[string]lifetimes) error {
	for name, table := range tables {
		if left := table.at(c.port, 0); left < establishedTimeout/2 && (name == "zone" || c.way != withinNetwork) {
			return fmt.Errorf("the entry for port %d in the %s ends in %s", c.port, name, left)
		}
	}
	return nil
}
