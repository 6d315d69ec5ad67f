//go:build e2e

package traffic_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"go.yaml.in/yaml/v3"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

const qosTopology = `
nodes:
  - {name: node1, tunnel_address: 10.91.0.1}
  - {name: node2, tunnel_address: 10.91.0.2}
networks:
  - {name: tenant, type: vxlan, vni: 100}
  - {name: provider, type: flat, physical_network: external}
security_groups:
  - name: open
    rules: [{direction: egress}, {direction: ingress}, {direction: egress, family: ipv6}, {direction: ingress, family: ipv6}]
ports:
  - {name: vm, network: tenant, node: node1, mac: "fa:16:3e:00:00:01", addresses: [10.0.0.1, "fd00::1"], security_groups: [open]}
  - {name: peer, network: tenant, node: node2, mac: "fa:16:3e:00:00:02", addresses: [10.0.0.2, "fd00::2"], security_groups: [open]}
  - {name: gold, network: provider, node: node1, mac: "fa:16:3e:00:01:01", addresses: [203.0.113.11], security_groups: [open]}
  - {name: bronze, network: provider, node: node1, mac: "fa:16:3e:00:01:02", addresses: [203.0.113.12], security_groups: [open]}
  - {name: sink, network: provider, node: node2, mac: "fa:16:3e:00:01:03", addresses: [203.0.113.13], security_groups: [open]}
`

func newQoSCloud(t *testing.T) cloud {
	t.Helper()
	options := lab.Options{Accelerate: true, Config: "[agent]\nextensions = qos"}
	c := cloud{labtest.NewCluster(t, qosTopology, options)}
	c.Must(c.AwaitFastPath(c.Deadline(), true))
	c.openTunnel("vm", "peer")
	c.openTunnel("peer", "vm")
	return c
}

// policies are the qos keys of ports, in YAML.
type policies map[string]string

// setQoS gives the ports their policies and every other port none, and waits until that is in force.
func (c cloud) setQoS(want policies) {
	c.Helper()
	for i := range c.Topology.Ports {
		port := &c.Topology.Ports[i]
		port.QoS = topology.QoS{}
		c.Must(yaml.Unmarshal([]byte(want[port.Name]), &port.QoS))
	}
	c.Must(c.Apply(c.Deadline(), c.Topology))
}

// node1Port returns what node1 says of a port.
func (c cloud) node1Port(id model.PortID) admin.Port {
	c.Helper()
	ports := c.Status(c.Member("node1")).Ports
	if i := slices.IndexFunc(ports, func(p admin.Port) bool { return p.ID == id }); i >= 0 {
		return ports[i]
	}
	return admin.Port{}
}

// vsctl1 runs ovs-vsctl on node1. No argument may hold a space.
func (c cloud) vsctl1(arguments string) string {
	c.Helper()
	return strings.TrimSpace(c.Command(c.Member("node1").Namespace, strings.Fields("ovs-vsctl "+arguments)...))
}

func TestQoS(t *testing.T) {
	c := newQoSCloud(t)
	f := c.connect("udp", c.endpoint("vm", c.FreshPort()), c.endpoint("peer", c.FreshPort()))
	c.wantFast(f)

	c.step("DSCP", func(c cloud) {
		out, in := c.wire("vm", "peer"), c.wire("peer", "vm")
		port := c.FreshPort() // One flow goes on through the changes, so that it has a lease when each comes.
		c.wantMark(out, port, guestDSCP)
		for _, mark := range []uint8{46, 0} {
			c.setQoS(policies{"vm": fmt.Sprintf("dscp: %d", mark)})
			c.wantMark(out, port, mark)
		}
		c.wantMark(in, c.FreshPort(), guestDSCP)
		c.setQoS(nil)
		c.wantMark(out, port, guestDSCP)
	})
	c.step("ingress bandwidth", func(c cloud) {
		c.setQoS(policies{"vm": "ingress: {kbps: 2000}"})
		c.wantRates(bandwidthLoad("peer", "vm", 2000))
		c.setQoS(nil)
		c.wantUnlimited(bandwidthLoad("peer", "vm", 2000))
	})
	// The userspace datapath reads frames before the kernel polices them, and sends them without their queue.
	if c.Datapath == model.KernelDatapath {
		c.step("egress bandwidth", func(c cloud) {
			c.wantUnlimited(bandwidthLoad("vm", "peer", 2000))
			c.setQoS(policies{"vm": "egress: {kbps: 2000}"})
			c.wantRates(bandwidthLoad("vm", "peer", 2000))
		})
		c.step("minimum bandwidth", func(c cloud) {
			c.setQoS(policies{"gold": "min_kbps: 1500", "bronze": "min_kbps: 500"})
			// With a link this slow the two compete, and without their queues would get half each.
			c.vsctl1("set QoS " + lab.ExternalNIC + " other_config:max-rate=2000000")
			gold, bronze := bandwidthLoad("gold", "sink", 1500), bandwidthLoad("bronze", "sink", 500)
			bronze.surplus = 8
			c.wantRates(gold, bronze)
		})
	}
	c.step("back on the fast path without limits", func(c cloud) {
		c.setQoS(nil)
		// TCP comes first, since a device may lose packets while it gets the hooks' qdisc back.
		c.wantFast(c.connect("tcp", c.endpoint("vm", c.FreshPort()), c.endpoint("peer", c.FreshPort())), f)
	})
}

// guestDSCP is the mark that the VMs set themselves.
const guestDSCP = 10

// wantMark checks that each packet of an IPv4 and an IPv6 flow arrives with a DSCP mark, and otherwise as it was sent,
// from its first packet until it takes the fast path.
func (c cloud) wantMark(w *wire, port uint16, mark uint8) {
	c.Helper()
	for _, ends := range [][2]identity{{identity4(w.from), identity4(w.to)}, {identity6(w.from), identity6(w.to)}} {
		plain := c.udpFrame(ends[0], ends[1], port, port)
		sent, want := c.withDSCP(plain, ends[0].ip, guestDSCP), c.withDSCP(plain, ends[0].ip, mark)
		c.Await(func() error {
			const packets, nodes = 10, 2
			before, hitsBefore := w.copies(want), c.hits()
			for range packets {
				w.send(sent)
			}
			c.Await(func() error {
				if got := w.copies(want) - before; got != packets {
					return fmt.Errorf("%d of %d packets from %s have arrived with DSCP %d", got, packets, ends[0].ip, mark)
				}
				return nil
			})
			if hits := c.hits() - hitsBefore; hits <= (packets-2)*nodes {
				return fmt.Errorf("%d hits for %d packets from %s with DSCP %d; node1 has %+v", hits, packets, ends[0].ip, mark, c.lastStatus())
			}
			return nil
		})
	}
}

// withDSCP also sets an ECN bit, which marking must keep.
func (c cloud) withDSCP(frame []byte, source netip.Addr, mark uint8) []byte {
	c.Helper()
	const ect0 = 2
	decoded := gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.Default)
	ethernet, payload := decoded.LinkLayer().(*layers.Ethernet), gopacket.Payload(decoded.NetworkLayer().LayerPayload())
	if source.Is4() {
		ip := decoded.NetworkLayer().(*layers.IPv4)
		ip.TOS = mark<<2 | ect0
		return c.serialize(ethernet, ip, payload)
	}
	ip := decoded.NetworkLayer().(*layers.IPv6)
	ip.TrafficClass = mark<<2 | ect0
	return c.serialize(ethernet, ip, payload)
}
