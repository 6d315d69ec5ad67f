package model

import (
	"cmp"
	"net/netip"
)

// GroupID names a security group.
type GroupID string

// AddressSetID names a set of addresses that rules refer to: a security group's members, or an address group.
type AddressSetID string

// Member is an element of an address set.
type Member struct {
	Prefix netip.Prefix
	// MAC, unless it is zero, confines the member to the frames from and to that MAC. Prefix then has no length.
	MAC MAC
}

// ByMAC reports whether the member is known by its MAC rather than by its addresses.
func (m Member) ByMAC() bool { return m.MAC != MAC{} }

// Compare orders members by prefix, then by MAC.
func (m Member) Compare(other Member) int {
	return cmp.Or(m.Prefix.Compare(other.Prefix), m.MAC.Compare(other.MAC))
}

// SecurityGroup is a list of rules. Rules only ever allow.
type SecurityGroup struct {
	ID GroupID
	// Stateless groups evaluate each packet alone, so replies need rules of their own.
	Stateless bool
	Rules     []Rule
}

// Direction says who opens a connection, seen from the port.
type Direction string

// The directions of a rule.
const (
	Ingress Direction = "ingress"
	Egress  Direction = "egress"
)

// Opposite returns the direction in which replies travel.
func (d Direction) Opposite() Direction {
	if d == Egress {
		return Ingress
	}
	return Egress
}

// Family is an IP version.
type Family uint8

// The IP versions.
const (
	IPv4 Family = 4
	IPv6 Family = 6
)

// FamilyOf returns the IP version of addr.
func FamilyOf(addr netip.Addr) Family {
	if addr.Is4() {
		return IPv4
	}
	return IPv6
}

// Has reports whether a prefix is valid and of this IP version.
func (f Family) Has(prefix netip.Prefix) bool {
	return prefix.IsValid() && FamilyOf(prefix.Addr()) == f
}

// Protocol is an IP protocol number.
type Protocol uint8

// The protocols that Shunt treats specially. As in Neutron, zero stands for every protocol.
const (
	AnyProtocol Protocol = 0
	ICMP        Protocol = 1
	TCP         Protocol = 6
	UDP         Protocol = 17
	DCCP        Protocol = 33
	ICMPv6      Protocol = 58
	SCTP        Protocol = 132
	UDPLite     Protocol = 136
)

// HasPorts reports whether a rule may name ports of the protocol.
func (p Protocol) HasPorts() bool {
	return p == TCP || p == UDP || p == SCTP || p == DCCP || p == UDPLite
}

// PortRange is an inclusive range of transport ports.
type PortRange struct{ Min, Max uint16 }

// Rule allows one kind of traffic. A nil or zero field matches everything.
type Rule struct {
	ID        string
	Direction Direction
	Family    Family
	// Protocol is ICMPv6, never ICMP, in an IPv6 rule.
	Protocol Protocol
	// Ports is the range of destination ports, for a protocol that has them.
	Ports *PortRange
	// ICMPType and ICMPCode are for ICMP and ICMPv6. A code needs a type.
	ICMPType, ICMPCode *uint8
	// At most one of RemotePrefix and RemoteSet is given. The prefix is masked and of the rule's family.
	RemotePrefix netip.Prefix
	RemoteSet    AddressSetID
}
