//go:build e2e

package l2_test

import (
	"strings"
	"testing"

	"shunt/agent/model"
	"shunt/lab"
)

func TestSegmentsAndUnknownUnicast(t *testing.T) {
	c := newSharedNetwork(t, 2)
	near, far := c.plug("vm", 0, 10, "compute:nova"), c.plug("vm", 1, 11, "compute:nova")
	unknown := near.datagram(model.MAC{0xfa, 5: 0x77}, far.ip())

	c.with("a changed provider tag keeps the local VLAN", firewall(model.OVSFirewall), func(c *sharedNetwork) {
		c.wire(vlan)
		c.reaches(near, far)
		a, retagged := c.agents[0], vlan
		before := a.port(near.port.ID).LocalVLAN
		retagged.ID++
		c.wire(retagged)
		c.reaches(near, far)
		recorded := a.run("ovs-vsctl", "get", "Port", near.vm.Device, "other_config:segmentation_id")
		if after := a.port(near.port.ID).LocalVLAN; after != before || recorded != `"301"` {
			c.Errorf("local VLAN %d became %d, and the port records segment %s", before, after, recorded)
		}
		if table := c.agents[1].run("ovs-appctl", "fdb/show", lab.ExternalBridge); !strings.Contains(table, " 301  "+near.port.MAC.String()) {
			c.Errorf("the new tag is not on the wire:\n%s", table)
		}
		c.expect("unknown unicast", near, unknown, c.others(near)...)
	})

	for _, kind := range []model.Firewall{model.OVSFirewall, model.NoFirewall} {
		c.with("egress direct with "+string(kind), func(s *model.SwitchSettings) { s.Firewall, s.EgressDirect = kind, true }, func(c *sharedNetwork) {
			c.wire(vlan)
			c.expect("to a silent local port", c.witnesses[0], c.witnesses[0].to(near), near)
			c.expect("to a silent remote port", near, near.to(far), far)
			c.expect("unknown unicast", near, unknown, far, c.witnesses[1])
			c.expect("broadcast", near, near.datagram(everyone, far.ip()), c.others(near)...)
		})
	}

	// One network has a segment on each of two physical networks, with the same tag, and a local one besides.
	wire, second, lone := c.plug("wire", 0, 12, ""), c.plug("second", 0, 13, ""), c.plug("lone", 0, 14, "")
	c.nodes[0].run("ovs-vsctl", "del-port", wire.vm.Device)
	for _, n := range c.nodes {
		n.run("ovs-vsctl", "add-br", "br-two", "--", "set", "Bridge", "br-two", "datapath_type="+string(n.Datapath))
	}
	c.nodes[0].run("ovs-vsctl", "add-port", "br-two", wire.vm.Device, "tag=300")
	c.with("several segments and mappings", func(s *model.SwitchSettings) { s.BridgeMappings["two"] = "br-two" }, func(c *sharedNetwork) {
		c.wire(vlan)
		c.reaches(near, second)
		second.port.Segment = model.Segment{Type: model.NetworkVLAN, PhysicalNetwork: "two", ID: vlan.ID}
		lone.port.Segment = model.Segment{Type: model.NetworkLocal}
		c.agents[0].send(model.SwitchUpdate{Ports: answers(new(second.port), new(lone.port))})
		c.agents[0].awaitSync(inSync)
		c.expect("the first segment", near, near.asksFor(wire.ip()), c.others(near, wire, second, lone)...)
		c.expect("out of the second", second, second.asksFor(wire.ip()), wire)
		c.expect("into the second", wire, wire.asksFor(second.ip()), second)
		c.expect("the local one", lone, lone.asksFor(wire.ip()))
	})
}

func TestPermittedEtherTypes(t *testing.T) {
	c := newSharedNetwork(t, 2)
	from, near, far := c.plug("sender", 0, 9, "compute:nova"), c.plug("vm", 0, 10, "compute:nova"), c.plug("vm", 1, 11, "compute:nova")
	c.with("openvswitch", func(s *model.SwitchSettings) { s.PermittedEtherTypes = []model.EtherType{0x4008, 0x0800} }, func(c *sharedNetwork) {
		c.wire(vxlan)
		padding := make([]byte, 46)
		for _, to := range []*guest{near, far} {
			c.expect("permitted", from, from.raw(to.port.MAC, 0x4008, padding), to)
			c.expect("not permitted", from, from.raw(to.port.MAC, 0x4009, padding))
			c.expect("from another MAC", from, c.witnesses[0].raw(to.port.MAC, 0x4008, padding))
			forger := &guest{port: model.Port{MAC: from.port.MAC, IPs: c.witnesses[0].port.IPs}}
			c.expect("IPv4 from its own address", from, from.to(to), to)
			c.expect("IPv4 from another address", from, forger.to(to))
		}
	})
}
