package flows

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"shunt/agent/model"
)

func TestPortMasksCoverExactlyTheRange(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		low := rapid.Uint16().Draw(t, "low")
		high := rapid.Uint16Min(low).Draw(t, "high")
		masks := portMasks(&model.PortRange{Min: low, Max: high})
		if len(masks) > 30 {
			t.Fatalf("%d masks, more than any range needs", len(masks))
		}
		next := int(low)
		for _, m := range masks {
			if int(m.value) != next || m.value&^m.mask != 0 {
				t.Fatalf("mask %#v is not an aligned block that begins at %d", m, next)
			}
			next += int(^m.mask) + 1
		}
		if next != int(high)+1 {
			t.Fatalf("the masks end at %d", next-1)
		}
	})
}

func TestRuleThatCannotBeExpressedAllowsNothing(t *testing.T) {
	baseline := len(rulesOf(firewalled, nil))
	in, v4 := model.Ingress, model.IPv4
	for name, rule := range map[string]model.Rule{
		"no direction":           {Family: v4},
		"no family":              {Direction: in},
		"ports without protocol": {Direction: in, Family: v4, Ports: &model.PortRange{Min: 1, Max: 2}},
		"ports of DCCP":          {Direction: in, Family: v4, Protocol: model.DCCP, Ports: &model.PortRange{Min: 1, Max: 2}},
		"reversed ports":         {Direction: in, Family: v4, Protocol: model.TCP, Ports: &model.PortRange{Min: 2, Max: 1}},
		"ICMP type in TCP":       {Direction: in, Family: v4, Protocol: model.TCP, ICMPType: new(uint8(8))},
		"ICMPv4 type in IPv6":    {Direction: in, Family: model.IPv6, Protocol: model.ICMP, ICMPType: new(uint8(8))},
		"prefix of other family": {Direction: in, Family: v4, RemotePrefix: prefix("fd00::/64")},
		"invalid prefix":         {Direction: in, Family: v4, RemotePrefix: netip.PrefixFrom(addr("10.0.0.0"), 33)},
		"prefix and set":         {Direction: in, Family: v4, RemotePrefix: prefix("10.0.0.0/8"), RemoteSet: "web"},
	} {
		flows := rulesOf(firewalled, ConjunctionIDs{"web": 1}, rule)
		if len(flows) != baseline {
			t.Errorf("%s: compiled to\n%s", name, listing(flows))
		}
	}
}

func TestFlowsGrowAsRulesPlusMembers(t *testing.T) {
	const ports = 10
	count := func(rules, members int) int {
		group := &model.SecurityGroup{}
		for i := range uint16(rules) {
			group.Rules = append(group.Rules, model.Rule{
				Direction: model.Ingress, Family: model.IPv4, Protocol: model.TCP,
				Ports: &model.PortRange{Min: 1000 + i, Max: 1000 + i}, RemoteSet: "web",
			})
		}
		var set []model.Member
		for i := range members {
			set = append(set, model.Member{Prefix: host(netip.AddrFrom4([4]byte{10, 1, byte(i >> 8), byte(i)}))})
		}
		ids := NewConjunctionIDs([]model.AddressSetID{"web"})
		var table Table
		table.Set("web", firewalled.AddressSet(ids["web"], set))
		for n := range byte(ports) {
			p := vmPort(n+1, group)
			p.VLAN += model.LocalVLAN(n)
			table.Set(Unit(fmt.Sprint(n)), firewalled.portWithRules(p, ids))
		}
		return table.Len()
	}
	if got, want := count(50, 2000)-count(0, 0), 2*(50*ports+2000); got != want {
		t.Errorf("50 rules and 2000 members take %d flows, want %d", got, want)
	}
}

func TestConjunctionIDs(t *testing.T) {
	// These two words have the same FNV-1a hash.
	const first, second model.AddressSetID = "costarring", "liquid"
	alone := NewConjunctionIDs([]model.AddressSetID{first})[first]
	if other := NewConjunctionIDs([]model.AddressSetID{second})[second]; other != alone {
		t.Fatalf("the names do not collide: %d and %d", alone, other)
	}
	for _, sets := range [][]model.AddressSetID{{first, second, "web"}, {"db", second, first}} {
		if ids := NewConjunctionIDs(sets); ids[first] != alone || ids[second] != alone+1 {
			t.Errorf("ids of %v are %v, want %d and %d for the two that collide", sets, ids, alone, alone+1)
		}
	}
}

func TestAddressPairDoesNotTakeAnotherPortsMAC(t *testing.T) {
	owner, other := vmPort(2), vmPort(1)
	other.AddressPairs = []model.AddressPair{{MAC: owner.MAC, Prefix: prefix("10.0.0.100/32")}}
	for line := range strings.Lines(listing(append(firewalled.portWithRules(other, nil), firewalled.portWithRules(owner, nil)...))) {
		if strings.Contains(line, "dl_dst="+owner.MAC.String()) {
			if !strings.Contains(line, string(setPort(owner.OFPort))) {
				t.Errorf("the first flow for the MAC does not lead to its owner: %s", line)
			}
			return
		}
	}
	t.Error("no flow matches the MAC")
}
