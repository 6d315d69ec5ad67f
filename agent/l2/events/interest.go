package events

import (
	"net/netip"
	"slices"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/flows"
)

// subject is a plugged port. It is never changed in place.
type subject struct {
	id     model.PortID
	number model.OFPort
	// port is nil unless it is wired.
	port *model.Port
	// filtered says that the flows enforce the groups.
	filtered bool
	// rules are worked out only for a port that is logged or watched.
	rules func() policy.Port
}

// logs returns those that can be served.
func (s *subject) logs() []model.Log {
	if !s.filtered {
		return nil
	}
	return s.port.Logs
}

// interest narrows what reaches the agent as far as the datapaths can, so that the packets which nobody has asked for use
// up no limit. The agent does the rest.
func (s *subject) interest(filters []admin.EventFilter) (i flows.Interest) {
	if len(s.logs())+len(filters) == 0 {
		return i
	}
	i.Logged.Stateless, i.Watched.Stateless = s.rules().Stateless, s.rules().Stateless
	for _, log := range s.logs() {
		if log.Dropped {
			i.Dropped = []policy.Match{{}}
		}
		if log.Accepted {
			s.addLogged(&i.Logged, log.Group)
		}
	}
	for _, f := range filters {
		if wants(f, s.id, admin.Dropped) {
			i.Dropped = append(i.Dropped, dropsOf(f)...)
		}
		if wants(f, s.id, admin.Allowed) && s.filtered {
			s.addWatched(&i.Watched, f)
		}
	}
	return i
}

func (s *subject) addLogged(to *policy.Port, group model.GroupID) {
	if group == "" {
		s.addWatched(to, admin.EventFilter{})
		return
	}
	for _, direction := range []model.Direction{model.Ingress, model.Egress} {
		for _, rule := range s.rules().Rules(direction) {
			if rule.Group == group {
				rule.Remote(direction).Set = ""
				addOpening(to, direction, rule.Match)
			}
		}
	}
}

// addWatched puts the condition on the far end, unless the port itself may be meant.
func (s *subject) addWatched(to *policy.Port, f admin.EventFilter) {
	sources := append(s.port.Sources(), model.AddressPair{Prefix: netip.PrefixFrom(s.port.MAC.LinkLocal(), 128)})
	own := slices.ContainsFunc(sources, func(source model.AddressPair) bool { return source.Prefix.Overlaps(f.Prefix) })
	for _, direction := range []model.Direction{model.Ingress, model.Egress} {
		for _, m := range protocolsOf(f) {
			if !own {
				m.Remote(direction).Prefix = f.Prefix
			}
			addOpening(to, direction, m)
		}
	}
}

// addOpening takes TCP alone of a stateless port, since nothing else shows where its connections begin.
func addOpening(to *policy.Port, direction model.Direction, m policy.Match) {
	if to.Stateless {
		if m.Protocol != model.AnyProtocol && m.Protocol != model.TCP {
			return
		}
		m.Protocol = model.TCP
	}
	if rule := (policy.Rule{Match: m, Action: policy.Allow}); direction == model.Egress {
		to.Egress = append(to.Egress, rule)
	} else {
		to.Ingress = append(to.Ingress, rule)
	}
}

func wants(f admin.EventFilter, port model.PortID, verdict admin.Verdict) bool {
	return (f.Port == "" || f.Port == port) && (f.Verdict == "" || f.Verdict == verdict)
}

// ignoresPackets reports whether the filter asks nothing of a packet's headers.
func ignoresPackets(f admin.EventFilter) bool {
	return !f.Prefix.IsValid() && f.Protocol == model.AnyProtocol
}

// protocolsOf returns a condition for each IP version that the filter admits.
func protocolsOf(f admin.EventFilter) (matches []policy.Match) {
	for _, family := range []model.Family{model.IPv4, model.IPv6} {
		m := policy.Match{Family: family, Protocol: f.Protocol}
		if family == model.IPv6 && f.Protocol == model.ICMP {
			m.Protocol = model.ICMPv6
		}
		if !f.Prefix.IsValid() || family.Has(f.Prefix) {
			matches = append(matches, m)
		}
	}
	return matches
}

// dropsOf returns conditions of which a packet meets one exactly if the filter admits it.
func dropsOf(f admin.EventFilter) (matches []policy.Match) {
	if ignoresPackets(f) {
		return []policy.Match{{}}
	}
	for _, from := range protocolsOf(f) {
		to := from
		from.Source.Prefix, to.Destination.Prefix = f.Prefix, f.Prefix
		matches = append(matches, from, to)
	}
	return matches
}
