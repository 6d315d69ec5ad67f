// Package policy holds ordered packet-filter rules, and the evaluator that defines their meaning.
//
// Rules speak of a connection's first packet. Every firewall compiles its rules from here, and is tested against
// Rules.Evaluate. What a firewall allows or refuses without a rule, such as ARP or a spoofed source, is its own matter.
package policy

import (
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// Action is what a rule does to the packets that it matches.
type Action uint8

// The actions. Deny drops a packet silently, and Reject tells its sender.
const (
	Deny Action = iota
	Allow
	Reject
)

// Rule gives an action to the packets that it matches. The zero Rule denies every packet.
type Rule struct {
	Match
	Action Action
	// Log asks for a record of each connection that the rule decides.
	Log bool
	// ID names the rule to users, and Group is the security group that it comes from, if any.
	ID    string
	Group model.GroupID
	// Firewall is the firewall group that it comes from, if any.
	Firewall model.FirewallGroupID
}

// Match is a condition on a packet. A zero field matches every packet.
type Match struct {
	Family              model.Family
	Protocol            model.Protocol
	Source, Destination Selector
	// ICMPType needs Protocol to be the family's ICMP, and ICMPCode needs ICMPType.
	ICMPType, ICMPCode *uint8
}

// Selector is a condition on one end of a packet. A zero field matches every end.
type Selector struct {
	Prefix netip.Prefix
	Set    model.AddressSetID
	// Ports needs a protocol that has ports.
	Ports *model.PortRange
}

// Sets holds the members of the address sets that rules name. A set that it lacks is empty.
type Sets map[model.AddressSetID][]model.Member

// Packet is the first packet of a connection. A fragmented one is evaluated whole.
type Packet struct {
	Protocol            model.Protocol
	Source, Destination netip.AddrPort
	// The MACs are zero where they are not known.
	SourceMAC, DestinationMAC model.MAC
	ICMPType, ICMPCode        uint8
}

// Family returns the packet's IP version.
func (p Packet) Family() model.Family { return model.FamilyOf(p.Source.Addr()) }

// Rules are tried in order.
type Rules []Rule

// Evaluate returns the first rule that matches the packet, or else the zero Rule, which denies it.
func (rules Rules) Evaluate(p Packet, sets Sets) Rule {
	for _, rule := range rules {
		if rule.Matches(p, sets) {
			return rule
		}
	}
	return Rule{}
}

// Matches reports whether the packet meets the condition.
func (m Match) Matches(p Packet, sets Sets) bool {
	return (m.Family == 0 || m.Family == p.Family()) &&
		(m.Protocol == model.AnyProtocol || m.Protocol == p.Protocol) &&
		(m.ICMPType == nil || *m.ICMPType == p.ICMPType) &&
		(m.ICMPCode == nil || *m.ICMPCode == p.ICMPCode) &&
		m.Source.matches(p.Source, p.SourceMAC, sets) &&
		m.Destination.matches(p.Destination, p.DestinationMAC, sets)
}

func (s Selector) matches(end netip.AddrPort, mac model.MAC, sets Sets) bool {
	isEnd := func(member model.Member) bool {
		return member.Prefix.Contains(end.Addr()) && (!member.ByMAC() || member.MAC == mac)
	}
	return (s.Prefix == netip.Prefix{} || s.Prefix.Contains(end.Addr())) &&
		(s.Set == "" || slices.ContainsFunc(sets[s.Set], isEnd)) &&
		(s.Ports == nil || s.Ports.Min <= end.Port() && end.Port() <= s.Ports.Max)
}

// Reply returns the condition that the replies to the packets of m meet. An ICMP reply has a type of its own, so the
// condition names none.
func (m Match) Reply() Match {
	return Match{Family: m.Family, Protocol: m.Protocol, Source: m.Destination, Destination: m.Source}
}
