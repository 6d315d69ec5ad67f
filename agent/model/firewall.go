package model

import (
	"cmp"
	"net/netip"
	"slices"
)

// FirewallGroupID names a firewall group: a Neutron UUID, or a name in a topology file.
type FirewallGroupID string

// FirewallGroup is a group of FWaaS v2. It filters the router interfaces and VM ports that it is attached to, each of
// which has at most one. A group is shared by its ports, and never changed in place.
type FirewallGroup struct {
	ID      FirewallGroupID
	Name    Name
	Project string
	// AdminUp is false for a group that lets nothing through.
	AdminUp bool
	// Ingress is for the connections that go to a VM port, or into the network of a router's interface. Egress is for
	// those that come from there. The first rule that matches decides, and a connection that none matches is denied.
	Ingress, Egress []FirewallRule
}

// FirewallAction is what a rule does to a connection.
type FirewallAction string

// The actions, spelt as Neutron spells them.
const (
	FirewallAllow  FirewallAction = "allow"
	FirewallDeny   FirewallAction = "deny"
	FirewallReject FirewallAction = "reject"
)

// Valid reports whether a is one of the actions.
func (a FirewallAction) Valid() bool {
	return a == FirewallAllow || a == FirewallDeny || a == FirewallReject
}

// FirewallRule gives an action to one kind of traffic. A nil or zero field matches everything.
type FirewallRule struct {
	ID       string
	Action   FirewallAction
	Disabled bool
	Family   Family
	// Protocol is ICMPv6, never ICMP, in an IPv6 rule.
	Protocol Protocol
	// The prefixes are masked and of the rule's family.
	Source, Destination netip.Prefix
	// The ports need TCP or UDP.
	SourcePorts, DestinationPorts *PortRange
	// Invalid says why the source could not understand the rule. The fields that it could not read are zero, and the
	// rule denies all that the others match.
	Invalid string
}

// FirewallStatus says whether a group is in force.
type FirewallStatus string

// The statuses that an agent reports, spelt as Neutron spells them. A group is inactive if it has no port, and down if
// it is not AdminUp.
const (
	FirewallActive   FirewallStatus = "ACTIVE"
	FirewallInactive FirewallStatus = "INACTIVE"
	FirewallDown     FirewallStatus = "DOWN"
	FirewallError    FirewallStatus = "ERROR"
)

// Status returns the status of the group once it is in force on its ports.
func (g *FirewallGroup) Status() FirewallStatus {
	if g.AdminUp {
		return FirewallActive
	}
	return FirewallDown
}

// Rules returns the rules for the connections that open in one direction.
func (g *FirewallGroup) Rules(direction Direction) []FirewallRule {
	if direction == Egress {
		return g.Egress
	}
	return g.Ingress
}

// AttachFirewalls gives each interface its group, and each SNAT port that of the interface with which it shares a subnet.
func (r *Router) AttachFirewalls(groups map[PortID]*FirewallGroup) {
	for i := range r.Interfaces {
		port := &r.Interfaces[i]
		if port.Firewall = groups[port.ID]; port.Firewall == nil {
			continue
		}
		for j, snat := range r.SNATPorts {
			if snat.Network == port.Network && slices.ContainsFunc(snat.Addresses, func(address netip.Prefix) bool {
				return slices.ContainsFunc(port.Addresses, address.Overlaps)
			}) {
				r.SNATPorts[j].Firewall = port.Firewall
			}
		}
	}
}

// FirewallGroups returns the groups of the router's interfaces, each once and sorted by ID.
func (r *Router) FirewallGroups() (groups []*FirewallGroup) {
	for _, port := range r.Interfaces {
		if port.Firewall != nil {
			groups = append(groups, port.Firewall)
		}
	}
	slices.SortFunc(groups, func(a, b *FirewallGroup) int { return cmp.Compare(a.ID, b.ID) })
	return slices.CompactFunc(groups, func(a, b *FirewallGroup) bool { return a.ID == b.ID })
}
