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
		whole := remote.Prefix
		if !whole.IsValid() && rule.Family == model.IPv4 {
			whole = netip.PrefixFrom(netip.IPv4Unspecified(), 0)
		} else if !whole.IsValid() {
			whole = netip.PrefixFrom(netip.IPv6Unspecified(), 0)
		}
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
	bits, lower := whole.Bits(), whole.Masked().Addr()
	bytes := lower.AsSlice()
	bytes[bits/8] |= 0x80 >> (bits % 8)
	upper, _ := netip.AddrFromSlice(bytes) // It has the length of an address.
	return append(prefixesExcept(netip.PrefixFrom(lower, bits+1), addresses), prefixesExcept(netip.PrefixFrom(upper, bits+1), addresses)...)
}
