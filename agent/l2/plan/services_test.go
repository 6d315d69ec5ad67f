package plan_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"shunt/agent/l2/ext/metadatapath"
	"shunt/agent/l2/ext/ovsfw"
	"shunt/agent/l2/plan"
	"shunt/agent/l2/state"
	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/policy"
	"shunt/flows"
)

// newMetadataNode has room for five aliases.
func newMetadataNode() (node, *metadatapath.Extension) {
	extension := metadatapath.New(&model.MetadataPathSettings{Range: netip.MustParsePrefix("240.0.0.0/29"), ListenPort: 80, VLAN: 1})
	s := state.New(model.SwitchSettings{
		OVS: model.OVSSettings{IntegrationBridge: "br-int", Datapath: model.KernelDatapath}, Firewall: model.OVSFirewall, Hint: 0x100,
		BridgeMappings: map[string]string{model.MetadataPhysicalNetwork: "br-meta"},
	})
	n := node{plan.New(s, []plan.Extension{extension, new(ovsfw.Extension)}), s}
	s.SeeConfig(vswitch.System{}, []vswitch.Bridge{{Name: "br-meta"}})
	s.Assume(n.BridgeRows())
	s.Accept(model.SwitchUpdate{Synced: true})
	return n, extension
}

// boot plugs a VM into the local network.
func (n node) boot(number byte, instance string, groups ...model.GroupID) model.PortID {
	p := newPort(number, len(segments)-1, groups...)
	p.Instance = model.Instance{ID: instance, Project: "project"}
	n.plug(p.ID, 10+model.OFPort(number))
	n.answer(p)
	return p.ID
}

func TestNothingOpensToTheMetadataAddress(t *testing.T) {
	n, _ := newMetadataNode()
	n.state.Accept(model.SwitchUpdate{
		Groups: map[model.GroupID]*model.SecurityGroup{"open": {ID: "open", Rules: []model.Rule{
			{Direction: model.Egress, Family: model.IPv4}, {Direction: model.Egress, Family: model.IPv4, RemoteSet: "all"},
		}}},
		AddressSets: policy.Sets{"all": {{Prefix: netip.MustParsePrefix("128.0.0.0/1")}}},
	})
	filtered, bare, unserved := n.boot(1, "vm", "open"), n.boot(2, "vm"), n.boot(3, "")
	n.pass()
	if !n.Port(filtered).Uniform || n.Port(bare).Uniform || !n.Port(unserved).Uniform || !n.Port(bare).Verdict.Granted() {
		t.Errorf("the ports are %+v, %+v and %+v", n.Port(filtered), n.Port(bare), n.Port(unserved))
	}
	for to, want := range map[netip.Addr]policy.Action{model.MetadataIPv4: policy.Deny, model.MetadataIPv4.Prev(): policy.Allow} {
		packet := policy.Packet{Protocol: model.TCP, Source: netip.MustParseAddrPort("10.0.0.1:40000"), Destination: netip.AddrPortFrom(to, 80)}
		if got := n.Port(filtered).Rules.Egress.Evaluate(packet, policy.Sets{"all": n.OpeningMembers("all")}).Action; got != want {
			t.Errorf("the action for %s is %d", to, got)
		}
	}
}

func TestNoTwoPortsShareAnAlias(t *testing.T) {
	n, extension := newMetadataNode()
	// The stock agent may have given out the proxy's own address, and a copied row repeats another.
	for i, recorded := range []string{"", "240.0.0.1", "240.0.0.4", "240.0.0.4", "10.0.0.1"} {
		iface := n.state.Interfaces[n.boot(byte(i), "vm").SwitchVeth()]
		iface.Port.OtherConfig = map[string]string{"provider_ip": recorded, "provider_mac": "fa:16:ee:00:00:44"}
		n.state.SeeInterface(iface.Name, iface)
	}
	n.pass()
	holders := map[netip.Addr]model.PortID{}
	for id, guest := range extension.Guests {
		holders[guest.Alias.Address] = id
	}
	for i := range byte(5) {
		if alias := netip.AddrFrom4([4]byte{240, 0, 0, 2 + i}); holders[alias] == "" {
			t.Errorf("nobody has %s: %v", alias, holders)
		}
	}
	if want := (flows.Alias{MAC: model.MAC{0xfa, 0x16, 0xee, 0, 0, 0x44}, Address: netip.MustParseAddr("240.0.0.4")}); extension.Guests["port2"].Alias != want {
		t.Errorf("the recorded alias has become %v", extension.Guests["port2"].Alias)
	}

	n.state.SeeInterface(model.PortID("port2").SwitchVeth(), vswitch.Interface{})
	late := n.boot(9, "vm")
	for _, after := range []time.Duration{time.Second, time.Minute + time.Second} {
		n.Note(n.state.TakeChanges())
		n.Devices(time.Time{}.Add(after))
		n.Flows()
		if _, served := extension.Guests[late]; served != (after > time.Minute) {
			t.Errorf("%s after its holder has gone, the only alias is given out: %t", after, served)
		}
	}
	if tables := fmt.Sprint(n.tables()); !strings.Contains(tables, "nw_src=10.0.0.9 actions=pop_vlan") || !strings.Contains(tables, "in_port=19,vlan_tci=0x0000/0x0fff,dl_src") {
		t.Errorf("the port that has waited lacks its flows: %s", tables)
	}
}

func TestATenantsTextAddsNothingToTheProxy(t *testing.T) {
	n, extension := newMetadataNode()
	n.boot(1, "vm")
	n.pass()
	want := extension.Proxy().Config
	for _, c := range " \t\r\n#\\\"'$%{}," {
		n.boot(2, fmt.Sprintf("a%cb", c))
		n.pass()
		if got := extension.Proxy().Config; got != want || !strings.Contains(got, "X-Instance-ID vm\n") {
			t.Errorf("with %q in an ID, the proxy has\n%s", c, got)
		}
	}
}
