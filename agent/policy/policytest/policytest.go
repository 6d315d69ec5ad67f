// Package policytest draws security groups, address sets and packets for the tests that hold a firewall against
// package policy. All come from a small world, so that rules often match and often just miss.
package policytest

import (
	"fmt"
	"net/netip"

	"pgregory.net/rapid"

	"shunt/agent/model"
	"shunt/agent/policy"
)

// SetIDs are the address sets that the rules may name.
var SetIDs = []model.AddressSetID{"a", "b"}

// Directions draws a direction.
var Directions = rapid.SampledFrom([]model.Direction{model.Ingress, model.Egress})

var (
	families = rapid.SampledFrom([]model.Family{model.IPv4, model.IPv6})
	macs     = rapid.SampledFrom([]model.MAC{{2, 5: 1}, {2, 5: 2}, {0xfa, 0x16, 0x3e, 5: 1}})
	ports    = rapid.Uint16Range(1, 9)
	icmpKind = rapid.Uint8Range(0, 1)
)

func protocol(t *rapid.T, family model.Family) model.Protocol {
	const gre = 47
	icmp := map[model.Family]model.Protocol{model.IPv4: model.ICMP, model.IPv6: model.ICMPv6}[family]
	return rapid.SampledFrom([]model.Protocol{model.TCP, model.UDP, icmp, model.SCTP, gre}).Draw(t, "protocol")
}

func address(t *rapid.T, family model.Family) netip.Addr {
	start := map[model.Family]string{model.IPv4: "10.0.0.", model.IPv6: "fd00::"}[family]
	return netip.MustParseAddr(fmt.Sprint(start, rapid.IntRange(0, 7).Draw(t, "host")))
}

func prefix(t *rapid.T, family model.Family) netip.Prefix {
	addr := address(t, family)
	free := rapid.SampledFrom([]int{0, 1, 2, addr.BitLen()}).Draw(t, "free bits")
	return netip.PrefixFrom(addr, addr.BitLen()-free).Masked()
}

func rule(t *rapid.T) model.Rule {
	r := model.Rule{Direction: Directions.Draw(t, "direction"), Family: families.Draw(t, "family")}
	if rapid.Bool().Draw(t, "has a protocol") {
		r.Protocol = protocol(t, r.Family)
	}
	switch {
	case !rapid.Bool().Draw(t, "is narrow"):
	case r.Protocol.HasPorts():
		low, high := ports.Draw(t, "port"), ports.Draw(t, "port")
		r.Ports = &model.PortRange{Min: min(low, high), Max: max(low, high)}
	case r.Protocol == model.ICMP || r.Protocol == model.ICMPv6:
		r.ICMPType, r.ICMPCode = new(icmpKind.Draw(t, "type")), rapid.Ptr(icmpKind, true).Draw(t, "code")
	}
	switch rapid.IntRange(0, 3).Draw(t, "remote") {
	case 0, 1:
		r.RemoteSet = rapid.SampledFrom(SetIDs).Draw(t, "set")
	case 2:
		r.RemotePrefix = prefix(t, r.Family)
	}
	return r
}

// Groups draws a port's security groups. Each rule has an ID of its own.
func Groups(t *rapid.T) (groups []*model.SecurityGroup) {
	stateless := rapid.Bool().Draw(t, "stateless")
	for i, rules := range rapid.SliceOfN(rapid.SliceOfN(rapid.Custom(rule), 0, 8), 0, 3).Draw(t, "groups") {
		for j := range rules {
			rules[j].ID = fmt.Sprint(i, ".", j)
		}
		groups = append(groups, &model.SecurityGroup{ID: model.GroupID(fmt.Sprint(i)), Stateless: stateless, Rules: rules})
	}
	return groups
}

// Sets draws the members of SetIDs.
func Sets(t *rapid.T) policy.Sets {
	member := rapid.Custom(func(t *rapid.T) model.Member {
		m := model.Member{Prefix: prefix(t, families.Draw(t, "family"))}
		if rapid.Bool().Draw(t, "by MAC") {
			m = model.Member{Prefix: netip.PrefixFrom(m.Prefix.Addr(), 0).Masked(), MAC: macs.Draw(t, "MAC")}
		}
		return m
	})
	sets := policy.Sets{}
	for _, id := range SetIDs {
		sets[id] = rapid.SliceOfN(member, 0, 5).Draw(t, "members")
	}
	return sets
}

// Packets draws first packets. None is of a kind that a firewall lets in without a rule.
func Packets(t *rapid.T) []policy.Packet {
	return rapid.SliceOfN(rapid.Custom(func(t *rapid.T) policy.Packet {
		family := families.Draw(t, "family")
		p := policy.Packet{Protocol: protocol(t, family), SourceMAC: macs.Draw(t, "from"), DestinationMAC: macs.Draw(t, "to")}
		var from, to uint16
		if p.Protocol.HasPorts() {
			from, to = ports.Draw(t, "port"), ports.Draw(t, "port")
		} else if p.Protocol == model.ICMP || p.Protocol == model.ICMPv6 {
			p.ICMPType, p.ICMPCode = icmpKind.Draw(t, "type"), icmpKind.Draw(t, "code")
		}
		p.Source, p.Destination = netip.AddrPortFrom(address(t, family), from), netip.AddrPortFrom(address(t, family), to)
		return p
	}), 20, 20).Draw(t, "packets")
}

// Reply returns the packet that answers p, but for its ICMP type.
func Reply(p policy.Packet) policy.Packet {
	return policy.Packet{Protocol: p.Protocol, Source: p.Destination, Destination: p.Source, SourceMAC: p.DestinationMAC, DestinationMAC: p.SourceMAC}
}

// AllowsReply reports whether the rules let the answer to p through. They do if they allow p, whatever its ICMP type.
func AllowsReply(rules policy.Rules, p policy.Packet, sets policy.Sets) bool {
	replies := make(policy.Rules, len(rules))
	for i, r := range rules {
		replies[i] = policy.Rule{Match: r.Reply(), Action: r.Action}
	}
	return replies.Evaluate(Reply(p), sets).Action == policy.Allow
}
