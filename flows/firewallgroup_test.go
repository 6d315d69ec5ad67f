package flows

import (
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/agent/policy/policytest"
)

// A groupedPort may use every address, and has a firewall group.
type groupedPort struct {
	Port
	sets  policy.Sets
	flows []Flow
}

func drawGroupedPort(t *rapid.T, b Integration) groupedPort {
	p := groupedPort{Port: vmPort(1), sets: policytest.Sets(t)}
	p.MAC, p.PortSecurity = model.MAC{2, 5: 1}, b.Firewall == model.NoFirewall || rapid.IntRange(0, 2).Draw(t, "port security") > 0
	p.AddressPairs = []model.AddressPair{{MAC: p.MAC, Prefix: prefix("0.0.0.0/0")}, {MAC: p.MAC, Prefix: prefix("::/0")}}
	p.AttachFirewall(policytest.FirewallGroup(t, "fw"), model.SwitchSettings{Firewall: b.Firewall, FirewallGroups: model.OVSGroupDriver})
	known := map[model.GroupID]*model.SecurityGroup{}
	for _, group := range policytest.Groups(t) {
		known[group.ID], p.Groups = group, append(p.Groups, group.ID)
	}
	p.SecurityGroups = p.SecurityGroupsIn(known)
	ids := NewConjunctionIDs(policytest.SetIDs)
	p.flows = slices.Concat(b.Base(), b.Hints(), b.Network(vxlanNetwork, hintsPatch), b.portWithRules(p.Port, ids), b.FirewallGroup(p.Port))
	for set, id := range ids {
		p.flows = append(p.flows, b.AddressSet(id, p.sets[set])...)
	}
	return p
}

// travelling returns a walker with the packet on its way from or to the port.
func (p groupedPort) travelling(direction model.Direction, packet, first policy.Packet) *walker {
	if direction == model.Egress {
		return &walker{Packet: packet, first: first, inPort: p.OFPort}
	}
	return &walker{Packet: packet, first: first, inPort: hintsPatch, vlan: tagged(p.VLAN).value}
}

func TestAPacketPassesOnlyIfBothKindsOfGroupAllowIt(t *testing.T) {
	outcomes := map[[2]bool]int{}
	rapid.Check(t, func(t *rapid.T) {
		b := Integration{
			Firewall: rapid.SampledFrom([]model.Firewall{model.OVSFirewall, model.NoFirewall}).Draw(t, "driver"), FirewallGroups: true,
			Userspace: rapid.Bool().Draw(t, "userspace"),
		}
		if !b.Userspace {
			b.Hint = testHint
		}
		p := drawGroupedPort(t, b)
		security := policy.OfGroups(p.SecurityGroups)
		check := func(w *walker, bits uint32, want bool) {
			for _, state := range roleStates[bits] {
				if got := w.through(t, p.flows, 0, state); (got.Outputs != nil) != want {
					t.Fatalf("%+v in state %s goes to %v under\n%s", w, state, got.Outputs, listing(p.flows))
				}
			}
			if b.Hint == 0 {
				return
			}
			if got := w.through(t, p.flows, testHint|bits, ctInvalid); (got.Outputs != nil) != want || got.Commits > 0 {
				t.Fatalf("%+v in role %d meets %+v under\n%s", w, bits, got, listing(p.flows))
			}
		}
		for _, first := range policytest.Packets(t) {
			direction := policytest.Directions.Draw(t, "direction")
			if first.SourceMAC, first.DestinationMAC = p.MAC, (model.MAC{2, 5: 2}); direction == model.Ingress {
				first.SourceMAC, first.DestinationMAC = first.DestinationMAC, first.SourceMAC
			}
			group := policy.OfFirewall(p.Firewall, direction).Evaluate(first, nil).Action == policy.Allow
			rules := security.Rules(direction).Evaluate(first, p.sets).Action == policy.Allow
			outcomes[[2]bool{group, rules}]++
			check(p.travelling(direction, first, first), 0, group && rules)
			check(p.travelling(direction, first, first), uint32(roleInvalid-hinted), false)

			reply := policytest.Reply(first)
			if rules = policytest.AllowsReply(security.Rules(direction), first, p.sets); security.Stateless {
				rules = security.Rules(direction.Opposite()).Evaluate(reply, p.sets).Action == policy.Allow
			} else {
				check(p.travelling(direction.Opposite(), reply, first), uint32(model.HintRelated), true)
			}
			check(p.travelling(direction.Opposite(), reply, first), uint32(model.HintReply), group && rules)
		}
	})
	if len(outcomes) != 4 {
		t.Errorf("by what the firewall group and the security groups allow, the packets were %v", outcomes)
	}
}

func TestAFragmentDoesNotSlipPastADeniedPortOnTheUserspaceDatapath(t *testing.T) {
	b, p := Integration{Firewall: model.OVSFirewall, Userspace: true}, groupedPort{Port: vmPort(1)}
	p.PortSecurity = false
	p.AttachFirewall(&model.FirewallGroup{AdminUp: true, Ingress: []model.FirewallRule{
		{Action: model.FirewallDeny, Family: model.IPv4, Protocol: model.UDP, DestinationPorts: &model.PortRange{Min: 53, Max: 53}},
		{Action: model.FirewallAllow, Family: model.IPv4},
	}}, model.SwitchSettings{Firewall: b.Firewall, FirewallGroups: model.OVSGroupDriver})
	p.SecurityGroups = p.SecurityGroupsIn(nil)
	flows := slices.Concat(b.Base(), b.Network(vxlanNetwork, hintsPatch), b.portWithRules(p.Port, nil), b.FirewallGroup(p.Port))
	rapid.Check(t, func(t *rapid.T) {
		port := rapid.Uint16Range(52, 54).Draw(t, "port")
		fragment := policy.Packet{
			Protocol: model.UDP, Source: netip.AddrPortFrom(addr("10.0.0.2"), 0), Destination: netip.AddrPortFrom(p.IPs[0], 0), DestinationMAC: p.MAC,
		}
		whole := fragment
		whole.Destination = netip.AddrPortFrom(p.IPs[0], port)
		w := p.travelling(model.Ingress, fragment, whole)
		w.fragment, w.userspace = true, true
		if got := w.through(t, flows, 0, ctNew); (got.Outputs == nil) != (port == 53) {
			t.Fatalf("a fragment for port %d goes to %v", port, got.Outputs)
		}
	})
}
