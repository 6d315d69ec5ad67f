package policy

import "slices"

// Router is what the fast path has to respect of the rules in one of a router's namespaces.
type Router struct {
	Filters []Filter
	// Excluded connections are left to the namespace, in both directions. A condition is tried on each packet as it
	// enters the router, and as it leaves.
	Excluded []Match
	// Directed says that the router may get filters, which would judge its open connections by the end that has opened them.
	Directed bool
}

// Filter is the rules that a router applies to what it forwards across one device. They see a connection's first packet
// after DNAT and before SNAT. The packets that follow, and the replies, pass. In a distributed router's own namespace, a
// filter sees only what crosses the link to the floating namespace.
type Filter struct {
	Device string
	// Leaving says that the rules are for what leaves the router by the device, and not for what enters by it.
	Leaving bool
	Rules   Rules
}

// RulesAt returns the rules by which connections may open across a device, and reports whether it has a filter. Where
// two filters meet, there are no such rules.
func (r Router) RulesAt(device string, leaving bool) (rules Rules, filtered bool) {
	for _, filter := range r.Filters {
		if filter.Device != device || filter.Leaving != leaving {
			continue
		}
		if filtered {
			return nil, true
		}
		rules, filtered = filter.Rules, true
	}
	return rules, filtered
}

// Excludes reports whether a packet, in either direction, is of an excluded connection.
func (r Router) Excludes(p Packet) bool {
	return slices.ContainsFunc(r.Excluded, func(m Match) bool { return m.Matches(p, nil) || m.Reply().Matches(p, nil) })
}
