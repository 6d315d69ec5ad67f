package policy

import (
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// Except returns the policy without any connection to or from one of the addresses, provided that the address sets
// lack them too.
func (p Port) Except(addresses []netip.Addr) Port {
	if len(addresses) > 0 {
		p.Ingress, p.Egress = p.Ingress.except(model.Ingress, addresses), p.Egress.except(model.Egress, addresses)
	}
	return p
}

func (rules Rules) except(direction model.Direction, addresses []netip.Addr) (rest Rules) {
	for _, rule := range rules {
		remote := rule.Remote(direction)
		whole := orEveryone(remote.Prefix, rule.Family)
		if remote.Set != "" || !slices.ContainsFunc(addresses, whole.Contains) {
			rest = append(rest, rule)
			continue
		}
		for _, remote.Prefix = range prefixesExcept(whole, addresses) {
			rest = append(rest, rule)
		}
	}
	return rest
}

// MembersExcept returns an address set without the addresses.
func MembersExcept(members []model.Member, addresses []netip.Addr) []model.Member {
	holdsOne := func(m model.Member) bool { return slices.ContainsFunc(addresses, m.Prefix.Contains) }
	if !slices.ContainsFunc(members, holdsOne) {
		return members
	}
	var rest []model.Member
	for _, member := range members {
		for _, member.Prefix = range prefixesExcept(member.Prefix, addresses) {
			rest = append(rest, member)
		}
	}
	return rest
}

// prefixesExcept covers what is left of a prefix with the fewest others.
func prefixesExcept(whole netip.Prefix, addresses []netip.Addr) []netip.Prefix {
	switch {
	case !slices.ContainsFunc(addresses, whole.Contains):
		return []netip.Prefix{whole}
	case whole.IsSingleIP():
		return nil
	}
	lower, upper := halves(whole)
	return append(prefixesExcept(lower, addresses), prefixesExcept(upper, addresses)...)
}

// halves splits a prefix that has more than one address.
func halves(whole netip.Prefix) (lower, upper netip.Prefix) {
	bits, first := whole.Bits(), whole.Masked().Addr()
	bytes := first.AsSlice()
	bytes[bits/8] |= 0x80 >> (bits % 8)
	middle, _ := netip.AddrFromSlice(bytes) // It has the length of an address.
	return netip.PrefixFrom(first, bits+1), netip.PrefixFrom(middle, bits+1)
}

// orEveryone returns the prefix, or in place of the zero one that of all addresses.
func orEveryone(prefix netip.Prefix, family model.Family) netip.Prefix {
	switch {
	case prefix.IsValid():
		return prefix
	case family == model.IPv4:
		return netip.PrefixFrom(netip.IPv4Unspecified(), 0)
	default:
		return netip.PrefixFrom(netip.IPv6Unspecified(), 0)
	}
}
