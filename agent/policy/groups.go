package policy

import (
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// Port is the policy that a port's security groups give it. All of its rules allow, and each has a family.
type Port struct {
	// Ingress is for the connections that others open, and Egress for the port's own.
	Ingress, Egress Rules
	// Stateless says that every packet is evaluated as a first one, so that replies need rules of their own.
	Stateless bool
}

// OfGroups returns the policy of a port that is in the given groups. It leaves out a rule that contradicts itself:
// ignoring only a part of it would allow too much.
func OfGroups(groups []*model.SecurityGroup) Port {
	// Neutron does not let a port mix both kinds of group.
	p := Port{Stateless: len(groups) > 0}
	for _, group := range groups {
		p.Stateless = p.Stateless && group.Stateless
		for _, r := range group.Rules {
			if !consistent(r) {
				continue
			}
			rule := Rule{
				Match:  Match{Family: r.Family, Protocol: r.Protocol, ICMPType: r.ICMPType, ICMPCode: r.ICMPCode},
				Action: Allow, ID: r.ID, Group: group.ID,
			}
			switch r.Direction {
			case model.Ingress:
				rule.Source, rule.Destination = Selector{Prefix: r.RemotePrefix, Set: r.RemoteSet}, Selector{Ports: r.Ports}
				p.Ingress = append(p.Ingress, rule)
			case model.Egress:
				rule.Destination = Selector{Prefix: r.RemotePrefix, Set: r.RemoteSet, Ports: r.Ports}
				p.Egress = append(p.Egress, rule)
			}
		}
	}
	return p
}

func consistent(r model.Rule) bool {
	icmp := r.Family == model.IPv4 && r.Protocol == model.ICMP || r.Family == model.IPv6 && r.Protocol == model.ICMPv6
	switch {
	case r.Family != model.IPv4 && r.Family != model.IPv6,
		r.Ports != nil && (!r.Protocol.HasPorts() || r.Ports.Min > r.Ports.Max),
		r.ICMPType != nil && !icmp,
		r.ICMPCode != nil && r.ICMPType == nil:
		return false
	case r.RemotePrefix == netip.Prefix{}:
		return true
	default:
		return r.RemoteSet == "" && r.Family.Has(r.RemotePrefix)
	}
}

// Rules returns the rules for the connections that open in one direction.
func (p Port) Rules(direction model.Direction) Rules {
	if direction == model.Egress {
		return p.Egress
	}
	return p.Ingress
}

// Sets returns the address sets that the rules name, sorted.
func (p Port) Sets() []model.AddressSetID {
	var sets []model.AddressSetID
	for _, rule := range slices.Concat(p.Ingress, p.Egress) {
		sets = append(sets, rule.Source.Set, rule.Destination.Set)
	}
	slices.Sort(sets)
	return slices.DeleteFunc(slices.Compact(sets), func(id model.AddressSetID) bool { return id == "" })
}

// Remote returns the condition on the far end, for a port's packets that travel in the given direction.
func (m *Match) Remote(direction model.Direction) *Selector {
	if direction == model.Egress {
		return &m.Destination
	}
	return &m.Source
}
