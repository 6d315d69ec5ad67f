package policy

import (
	"net/netip"
	"slices"
	"testing"

	"shunt/agent/model"
)

func tcp(from, to string) Packet {
	return Packet{Protocol: model.TCP, Source: netip.MustParseAddrPort(from), Destination: netip.MustParseAddrPort(to)}
}

func TestTheFirstRuleThatMatchesDecides(t *testing.T) {
	node, stranger := model.MAC{2, 5: 1}, model.MAC{2, 5: 2}
	sets := Sets{"nodes": {{Prefix: netip.MustParsePrefix("10.0.1.0/24")}, {Prefix: netip.MustParsePrefix("0.0.0.0/0"), MAC: node}}}
	rules := Rules{
		{ID: "banned", Action: Deny, Match: Match{Source: Selector{Prefix: netip.MustParsePrefix("10.0.1.9/32")}}},
		{ID: "mail", Action: Reject, Log: true, Match: Match{Protocol: model.TCP, Destination: Selector{Ports: &model.PortRange{Min: 25, Max: 26}}}},
		{ID: "nodes", Action: Allow, Match: Match{Source: Selector{Set: "nodes"}}},
		{ID: "nobody", Action: Allow, Match: Match{Source: Selector{Set: "unknown"}}},
		{ID: "ping", Action: Allow, Match: Match{Family: model.IPv4, Protocol: model.ICMP, ICMPType: new(uint8(8)), ICMPCode: new(uint8(0))}},
	}
	from := func(mac model.MAC, p Packet) Packet { p.SourceMAC = mac; return p }
	icmp := func(kind, code uint8) Packet {
		p := tcp("10.9.0.1:0", "10.0.0.1:0")
		p.Protocol, p.ICMPType, p.ICMPCode = model.ICMP, kind, code
		return p
	}
	for _, test := range []struct {
		packet Packet
		id     string
		action Action
	}{
		{tcp("10.0.1.9:1", "10.0.0.1:25"), "banned", Deny},
		{tcp("10.0.1.8:1", "10.0.0.1:25"), "mail", Reject},
		{tcp("[fd00::1]:1", "[fd00::2]:26"), "mail", Reject},
		{tcp("10.0.1.8:25", "10.0.0.1:27"), "nodes", Allow},
		{from(node, tcp("10.9.0.1:1", "10.0.0.1:80")), "nodes", Allow},
		{from(node, tcp("[fd00::1]:1", "[fd00::2]:80")), "", Deny},
		{from(stranger, tcp("10.9.0.1:1", "10.0.0.1:80")), "", Deny},
		{tcp("10.9.0.1:1", "10.0.0.1:80"), "", Deny},
		{icmp(8, 0), "ping", Allow},
		{icmp(8, 1), "", Deny},
		{icmp(13, 0), "", Deny},
	} {
		if got := rules.Evaluate(test.packet, sets); got.ID != test.id || got.Action != test.action {
			t.Errorf("%+v meets the rule %q with action %d, want %q and %d", test.packet, got.ID, got.Action, test.id, test.action)
		}
	}
}

func TestGroupsNameTheFarEndAndTheDestinationPort(t *testing.T) {
	web, far := &model.PortRange{Min: 80, Max: 80}, netip.MustParsePrefix("10.9.0.0/16")
	p := OfGroups([]*model.SecurityGroup{
		{ID: "a", Stateless: true, Rules: []model.Rule{
			{ID: "in", Direction: model.Ingress, Family: model.IPv4, Protocol: model.TCP, Ports: web, RemotePrefix: far},
			{ID: "out", Direction: model.Egress, Family: model.IPv4, Protocol: model.TCP, Ports: web, RemotePrefix: far},
			{ID: "ports of any protocol", Direction: model.Ingress, Family: model.IPv4, Ports: web},
		}},
		{ID: "b", Rules: []model.Rule{{Direction: model.Egress, Family: model.IPv6, RemoteSet: "peers"}}},
	})
	inward, outward := tcp("10.9.0.1:1", "10.0.0.1:80"), tcp("10.0.0.1:1", "10.9.0.1:80")
	got := []string{p.Ingress.Evaluate(inward, nil).ID, p.Ingress.Evaluate(outward, nil).ID, p.Egress.Evaluate(inward, nil).ID, p.Egress.Evaluate(outward, nil).ID}
	if !slices.Equal(got, []string{"in", "", "", "out"}) {
		t.Errorf("the rules %q decide", got)
	}
	if p.Stateless || OfGroups(nil).Stateless || !slices.Equal(p.Sets(), []model.AddressSetID{"peers"}) {
		t.Errorf("stateless is %t, and the sets are %v", p.Stateless, p.Sets())
	}
}
