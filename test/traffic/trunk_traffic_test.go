//go:build e2e

package traffic_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

// The ids are UUIDs, so that the patch ports get the stock agent's names.
const (
	trunkParent  = "aaaaaaaa-1111-4111-8111-111111111111"
	redSubport   = "bbbbbbbb-2222-4222-8222-222222222222"
	greenSubport = "cccccccc-3333-4333-8333-333333333333"
)

// In trunkTopology the VMs without port security see whatever reaches their network. Red's subport accepts only
// port 5001, and green's only 5002.
const trunkTopology = `
nodes:
  - {name: node1, tunnel_address: 10.91.0.1}
  - {name: node2, tunnel_address: 10.91.0.2}
networks:
  - {name: blue, type: vxlan, vni: 100}
  - {name: red, type: vxlan, vni: 200}
  - {name: green, type: vxlan, vni: 300}
security_groups:
  - {name: parent, rules: [{direction: egress}, {direction: ingress}]}
  - {name: red, rules: [{direction: egress}, {direction: ingress, protocol: udp, ports: 5001}]}
  - {name: green, rules: [{direction: egress}, {direction: ingress, protocol: udp, ports: 5002}]}
ports:
  - {name: ` + trunkParent + `, network: blue, node: node1, mac: "fa:16:3e:00:00:01", addresses: [10.0.0.1],
     security_groups: [parent], subports: [{port: ` + redSubport + `, vlan: 10}]}
  - {name: ` + redSubport + `, network: red, node: node1, mac: "fa:16:3e:00:01:01", addresses: [10.0.1.1], security_groups: [red]}
  - {name: blue, network: blue, node: node1, mac: "fa:16:3e:00:00:02", addresses: [10.0.0.2], port_security: false}
  - {name: red, network: red, node: node2, mac: "fa:16:3e:00:01:02", addresses: [10.0.1.2], port_security: false}
  - {name: green, network: green, node: node1, mac: "fa:16:3e:00:02:02", addresses: [10.0.2.2], port_security: false}
`

// A trunkLeg is one port of the trunk, and the VM at the other end of its network.
type trunkLeg struct {
	c       cloud
	self    identity
	out, in *wire
}

func (c cloud) trunkLeg(port, peer string) trunkLeg {
	c.Helper()
	spec := c.Topology.Port(port)
	return trunkLeg{c, identity{spec.MAC, spec.Addresses[0]}, c.wire(trunkParent, peer), c.wire(peer, trunkParent)}
}

// tagFrame leaves a frame as it is for VLAN 0.
func tagFrame(frame []byte, vlan uint16) []byte {
	if vlan == 0 {
		return frame
	}
	return slices.Concat(frame[:12], []byte{0x81, 0, byte(vlan >> 8), byte(vlan)}, frame[12:])
}

func (l trunkLeg) outbound() []byte {
	return l.c.udpFrame(l.self, identity4(l.out.to), l.c.FreshPort(), 9)
}

func (l trunkLeg) inbound(port uint16) []byte {
	return l.c.udpFrame(identity4(l.in.from), l.self, l.c.FreshPort(), port)
}

// pass sends a frame until it arrives. A packet socket shows a frame without its tag.
func (l trunkLeg) pass(w *wire, frame []byte, vlan uint16) {
	l.c.Helper()
	l.c.Await(func() error {
		if w.copies(frame) > 0 {
			return nil
		}
		w.send(tagFrame(frame, vlan))
		return fmt.Errorf("nothing from %s reaches %s for %s", w.from.Port, w.to.Port, l.self.ip)
	})
}

// wantFast sends one flow's frames until the fast path forwards them, and checks that those arrive.
func (l trunkLeg) wantFast(w *wire, frame []byte, vlan uint16) {
	l.c.Helper()
	l.c.Await(func() error {
		hits, copies := l.c.Status(l.c.Here).FastPath.Hits, w.copies(frame)
		for range batch {
			w.send(tagFrame(frame, vlan))
		}
		l.c.Await(func() error { return labtest.Equal(w.copies(frame), copies+batch) })
		if hits = l.c.Status(l.c.Here).FastPath.Hits - hits; hits < batch*9/10 {
			return fmt.Errorf("%d hits from %s to %s", hits, w.from.Port, w.to.Port)
		}
		return nil
	})
}

// wantRefused sends a frame between others that do arrive.
func (l trunkLeg) wantRefused(what string, w *wire, frame []byte, vlan uint16, witness func()) {
	l.c.Helper()
	for range 3 {
		w.send(tagFrame(frame, vlan))
		witness()
	}
	if w.copies(frame) > 0 {
		l.c.Errorf("%s reached %s", what, w.to.Port)
	}
}

// trunkPorts lists the patch ports of trunks on node1.
func (c cloud) trunkPorts() string {
	c.Helper()
	names := slices.DeleteFunc(strings.Fields(c.vsctl1("--bare --columns=name find Interface type=patch")), func(name string) bool {
		return !slices.Contains([]string{"tpi-", "tpt-", "spi-", "spt-"}, name[:4])
	})
	slices.Sort(names)
	return strings.Join(names, " ")
}

func (c cloud) wantTrunkPorts(want string) {
	c.Helper()
	c.Await(func() error {
		if got := c.trunkPorts(); got != want {
			return fmt.Errorf("the trunk's patch ports are %q, want %q", got, want)
		}
		return nil
	})
}

const (
	parentPatches = "tpi-aaaaaaaa-11 tpt-aaaaaaaa-11"
	redPatches    = "spi-bbbbbbbb-22 spt-bbbbbbbb-22 "
)

// plugAsStock builds the trunk as the stock agent leaves it, with a subport that has been removed since.
func plugAsStock(c cloud) {
	bridge := lab.TrunkBridge(trunkParent)
	for _, p := range []struct{ kind, id, mac, tag string }{
		{"tp", trunkParent, "fa:16:3e:00:00:01", "[]"},
		{"sp", redSubport, "fa:16:3e:00:01:01", "10"},
		{"sp", "dddddddd-4444-4444-8444-444444444444", "fa:16:3e:00:03:01", "30"},
	} {
		inner, outer := p.kind+"i-"+p.id[:11], p.kind+"t-"+p.id[:11]
		ids := fmt.Sprintf("type=patch external_ids:iface-id=%s external_ids:attached-mac=%q", p.id, p.mac)
		c.vsctl1(fmt.Sprintf(`add-port br-int %[1]s -- set Interface %[1]s options:peer=%[2]s %[3]s
			-- add-port %[4]s %[2]s tag=%[5]s -- set Interface %[2]s options:peer=%[1]s %[3]s`, inner, outer, ids, bridge, p.tag))
	}
}

func TestTrunk(t *testing.T) {
	const rows = "get Interface tpi-aaaaaaaa-11 _uuid -- get Interface spi-bbbbbbbb-22 _uuid -- get Interface spt-bbbbbbbb-22 _uuid"
	var stockRows string
	var c cloud
	labtest.Deploy(t, trunkTopology, lab.Options{Accelerate: true, BeforeAgents: func(cluster *lab.Cluster) error {
		c.Cluster = labtest.Adopt(t, cluster)
		plugAsStock(c)
		stockRows = c.vsctl1(rows)
		return nil
	}})
	c.Must(c.AwaitFastPath(c.Deadline(), true))
	setSubports := func(c cloud, subports ...topology.Subport) {
		c.Topology.Port(trunkParent).Subports = subports
		c.Must(c.Apply(c.Deadline(), c.Topology))
	}

	c.step("takeover", func(c cloud) {
		c.wantTrunkPorts(redPatches + parentPatches)
		if got := c.vsctl1(rows); got != stockRows {
			c.Errorf("patch ports were replaced: %q, then %q", stockRows, got)
		}
		got := c.vsctl1("get Interface " + c.VM(trunkParent).Device + " external_ids:bridge_name external_ids:subport_ids")
		if want := "tbr-aaaaaaaa-1\n" + `"[\"` + redSubport + `\"]"`; got != want {
			c.Errorf("the VM's interface has %s, want %s", got, want)
		}
		for _, id := range []model.PortID{trunkParent, redSubport} {
			if port := c.node1Port(id); port.State != admin.PortUp || !port.Accelerated || port.TrunkDevice != c.VM(trunkParent).Device {
				c.Errorf("port %s has the status %+v", id, port)
			}
		}
	})
	c.step("each tag reaches its own network", func(c cloud) {
		blue, red := c.trunkLeg(trunkParent, "blue"), c.trunkLeg(redSubport, "red")
		both := func() {
			blue.pass(blue.out, blue.outbound(), 0)
			red.pass(red.out, red.outbound(), 10)
		}
		both()
		blue.pass(blue.in, blue.inbound(5002), 0)
		red.pass(red.in, red.inbound(5001), 0)
		blue.wantFast(blue.out, blue.outbound(), 0)
		blue.wantFast(blue.in, blue.inbound(5002), 0)
		red.wantFast(red.out, red.outbound(), 10)
		red.wantFast(red.in, red.inbound(5001), 0)
		blue.wantRefused("a frame with red's tag", blue.out, blue.outbound(), 10, both)
		blue.wantRefused("a frame with an unknown tag", blue.out, blue.outbound(), 30, both)
		red.wantRefused("a frame without a tag", red.out, red.outbound(), 0, both)
		red.wantRefused("a port that only others allow", red.in, red.inbound(5002), 0, func() { red.pass(red.in, red.inbound(5001), 0) })
	})
	if c.Datapath == model.KernelDatapath {
		c.step("TCP from a VLAN device", func(c cloud) {
			vm, address := c.VM(trunkParent), netip.MustParsePrefix("10.0.1.1/24")
			c.Must(vm.AddSubport(model.Subport{MAC: c.Topology.Port(redSubport).MAC, VLAN: 10}, address))
			connect := func(network string, port uint16) *flow {
				return c.connect(network, endpoint{vm, netip.AddrPortFrom(address.Addr(), port)}, c.endpoint("red", port))
			}
			c.wantFast(connect("tcp", c.FreshPort()))
			// The far port has no port security, and so needs no entry.
			c.wantOpening(1, func(port uint16) *flow { return connect("udp", port) })
			c.Exec("ovs-ofctl", "add-flow", lab.TrunkBridge(trunkParent), "udp,udp_dst=1,actions=drop")
			c.Await(func() error {
				return labtest.Contains(c.Status(c.Here).FastPath.Opening.Reason, lab.TrunkBridge(trunkParent))
			})
			c.Exec("ovs-ofctl", "del-flows", lab.TrunkBridge(trunkParent), "udp")
		})
	}
	c.step("subports come, move and go while the parent carries traffic", func(c cloud) {
		parent := c.connect("udp", c.endpoint(trunkParent, c.FreshPort()), c.endpoint("blue", c.FreshPort()))
		c.during([]*flow{parent}, func() {
			before := c.trunkLeg(redSubport, "red")
			leased := before.outbound()
			before.wantFast(before.out, leased, 10)
			spec := *c.Topology.Port(redSubport)
			spec.Name, spec.Network, spec.SecurityGroups = greenSubport, "green", []string{"green"}
			spec.MAC, spec.Addresses = model.MAC{0xfa, 0x16, 0x3e, 0, 2, 1}, []netip.Addr{netip.MustParseAddr("10.0.2.1")}
			c.Topology.Ports = append(c.Topology.Ports, spec)
			setSubports(c, topology.Subport{Port: redSubport, VLAN: 20}, topology.Subport{Port: greenSubport, VLAN: 10})
			red, green := c.trunkLeg(redSubport, "red"), c.trunkLeg(greenSubport, "green")
			red.pass(red.out, red.outbound(), 20)
			green.pass(green.out, green.outbound(), 10)
			red.wantRefused("a frame with the old tag", red.out, red.outbound(), 10, func() { red.pass(red.out, red.outbound(), 20) })
			red.wantRefused("a fast flow with the old tag", red.out, leased, 10, func() { red.pass(red.out, red.outbound(), 20) })
			red.wantFast(red.out, red.outbound(), 20)
			green.wantRefused("a port that only others allow", green.in, green.inbound(5001), 0, func() { green.pass(green.in, green.inbound(5002), 0) })

			c.Topology.Ports = c.Topology.Ports[:len(c.Topology.Ports)-1]
			setSubports(c, topology.Subport{Port: redSubport, VLAN: 20})
			c.wantTrunkPorts(redPatches + parentPatches)
			green.wantRefused("a removed subport's frame", green.out, green.outbound(), 10, func() { red.pass(red.out, red.outbound(), 20) })
		})
	})
	c.step("the patch ports go with the VM, and return with it", func(c cloud) {
		c.Must(c.Unplug(c.Deadline(), trunkParent))
		c.wantTrunkPorts("")
		c.Must(c.Apply(c.Deadline(), c.Topology))
		blue, red := c.trunkLeg(trunkParent, "blue"), c.trunkLeg(redSubport, "red")
		blue.pass(blue.out, blue.outbound(), 0)
		red.pass(red.out, red.outbound(), 20)

		c.vsctl1("del-br " + lab.TrunkBridge(trunkParent)) // os-vif does this when Nova unplugs a trunk.
		c.wantTrunkPorts("")
	})
}
