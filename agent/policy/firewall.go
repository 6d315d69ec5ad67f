package policy

import (
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// OfFirewall returns a firewall group's rules for the connections that open in one direction. Each has a family, and
// names no set and no ICMP type. Disabled rules are left out, and a group that is down has none, so it denies all.
//
// A rule that is invalid or contradicts itself denies all that it could have been meant for: leaving it out would let
// a later rule allow that.
func OfFirewall(group *model.FirewallGroup, direction model.Direction) (rules Rules) {
	if !group.AdminUp {
		return nil
	}
	for _, r := range group.Rules(direction) {
		switch {
		case r.Disabled:
		case r.Family == model.IPv4 || r.Family == model.IPv6:
			rules = append(rules, firewallRule(r, group.ID))
		default:
			r.Action = model.FirewallDeny
			for _, r.Family = range []model.Family{model.IPv4, model.IPv6} {
				rules = append(rules, firewallRule(r, group.ID))
			}
		}
	}
	return rules
}

func firewallRule(r model.FirewallRule, group model.FirewallGroupID) Rule {
	understood := r.Invalid == ""
	selector := func(prefix netip.Prefix, ports *model.PortRange) (s Selector) {
		switch {
		case prefix == netip.Prefix{}:
		case !r.Family.Has(prefix):
			understood = false
		case prefix.Bits() > 0:
			s.Prefix = prefix.Masked()
		}
		switch {
		case ports == nil:
		case r.Protocol != model.TCP && r.Protocol != model.UDP, ports.Min > ports.Max:
			understood = false
		case *ports != model.PortRange{Max: 65535}:
			s.Ports = ports
		}
		return s
	}
	rule := Rule{ID: r.ID, Firewall: group, Match: Match{
		Family: r.Family, Protocol: r.Protocol,
		Source: selector(r.Source, r.SourcePorts), Destination: selector(r.Destination, r.DestinationPorts),
	}}
	switch {
	case !understood:
	case r.Action == model.FirewallAllow:
		rule.Action = Allow
	case r.Action == model.FirewallReject:
		rule.Action = Reject
	}
	return rule
}

// OfCrossing returns the rules for the connections that a router forwards from an interface with the group from to one
// with the group to. Either is nil for a device without a group. If both are, the result allows everything.
//
// The rules of the two groups make one list, so the first that matches decides for both. The group with the lower ID
// comes first, and within one group ingress comes before egress, as in the stock agent after a start.
func OfCrossing(from, to *model.FirewallGroup) Rules {
	switch {
	case from == nil && to == nil:
		return Rules{{Match: Match{Family: model.IPv4}, Action: Allow}, {Match: Match{Family: model.IPv6}, Action: Allow}}
	case from == nil:
		return OfFirewall(to, model.Ingress)
	case to == nil:
		return OfFirewall(from, model.Egress)
	case from.ID < to.ID:
		return slices.Concat(OfFirewall(from, model.Egress), OfFirewall(to, model.Ingress))
	default:
		return slices.Concat(OfFirewall(to, model.Ingress), OfFirewall(from, model.Egress))
	}
}
