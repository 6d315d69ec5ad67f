package flows

import (
	"math/bits"
	"slices"

	"shunt/agent/model"
	"shunt/agent/policy"
)

// A port's firewall group is a detour from the tables of its security groups. A flow above their rules sends each packet
// to the group's table, which either refuses it or notes in regGroup that it has passed, and hands it back. As with
// security groups, a reply meets the rules of the direction in which its connection was opened, reversed.

// The bits of regGroup. Between two local ports, a packet passes both groups.
const (
	passedEgressGroup uint8 = 1 << iota
	passedIngressGroup
	refusedByGroup
	// refusedReply comes with refusedByGroup, for a packet from the side that has not opened the connection.
	refusedReply
)

// The priorities of tableEgressGroup and tableIngressGroup. Each rule has its own, from priorityFirstGroupRule down.
const (
	priorityGroupState     priority = 65001
	priorityFirstGroupRule priority = 65000
	priorityNoGroupRule    priority = 1
)

// maxGroupRules is how many rules find a priority. What only a later one would allow is refused.
const maxGroupRules = int(priorityFirstGroupRule - priorityNoGroupRule)

// group returns the table of the firewall groups' rules, and the bit of the packets that have passed it.
func (s stage) group() (TableID, uint8) {
	if s == egressRules {
		return tableEgressGroup, passedEgressGroup
	}
	return tableIngressGroup, passedIngressGroup
}

// setGroupBit is no set_field, because OVS would list a masked one otherwise, and a dry run then find a difference.
func setGroupBit(bit uint8) action {
	return actionf("load:1->NXM_NX_REG%d[%d]", regGroup, bits.TrailingZeros8(bit))
}

// groupVerdict returns the actions for the packets of one side of a connection. Reject drops, as under the stock agent.
func (s stage) groupVerdict(verdict policy.Action, side ctState) []action {
	_, passed := s.group()
	if verdict == policy.Allow {
		return []action{setGroupBit(passed), resubmit(s.table)}
	}
	notes := []action{setGroupBit(refusedByGroup)}
	if side == ctReply {
		notes = append(notes, setGroupBit(refusedReply))
	}
	return append(notes, refuse(refusedByRules)...)
}

// FirewallGroup returns the flows of a port's firewall group, if it has one.
func (b Integration) FirewallGroup(p Port) (flows []Flow) {
	if p.Firewall == nil {
		return nil
	}
	for _, s := range ruleStages {
		table, passed := s.group()
		flows = append(flows,
			flow(s.table, priorityToGroup, match{port: p.OFPort, unpassed: passed}, resubmit(table)),
			flow(table, priorityGroupState, match{state: ctRelated}, s.groupVerdict(policy.Allow, ctRelated)...),
			flow(table, priorityDefault, match{}, refuse(refusedState)...))
		for _, side := range []ctState{ctOriginal, ctReply} {
			flows = append(flows, flow(table, priorityNoGroupRule, match{state: side}, s.groupVerdict(policy.Deny, side)...))
		}
		rules := policy.OfFirewall(p.Firewall, s.direction)
		for i, rule := range rules[:min(len(rules), maxGroupRules)] {
			rank := priorityFirstGroupRule - priority(i)
			flows = append(flows, b.groupRule(p, s, rank, rule, ctOriginal)...)
			flows = append(flows, b.groupRule(p, s.opposite(), rank, rule, ctReply)...)
		}
	}
	return b.withTwins(flows)
}

// groupRule returns a rule's flows for one side of a connection.
//
// On the userspace datapath a fragment shows no ports, and would slip past a rule that denies one. Its connection is
// asked instead, as in repliesTo. That tells only the first fragment the ports, so that one decides.
func (b Integration) groupRule(p Port, s stage, rank priority, rule policy.Rule, side ctState) (flows []Flow) {
	table, _ := s.group()
	add := func(m match) { flows = append(flows, flow(table, rank, m, s.groupVerdict(rule.Action, side)...)) }
	seen := rule.Match
	if side == ctReply {
		seen = seen.Reply()
	}
	m := match{state: side, port: p.OFPort, ether: ipTypeOf(rule.Family), src: seen.Source.Prefix, dst: seen.Destination.Prefix}
	whole := m
	whole.protocol = rule.Protocol
	if b.Userspace && rule.Protocol != model.AnyProtocol {
		whole.fragment = noFragment
	}
	for _, whole.srcPort = range portMasks(seen.Source.Ports) {
		for _, whole.dstPort = range portMasks(seen.Destination.Ports) {
			add(whole)
		}
	}
	if whole.fragment == "" {
		return flows
	}
	m.fragment, m.firstProtocol = anyFragment, rule.Protocol
	if later := m; rule.Action == policy.Allow && (rule.Source.Ports != nil || rule.Destination.Ports != nil) {
		later.fragment = laterFragment
		add(later)
	}
	for _, m.firstSourcePort = range portMasks(rule.Source.Ports) {
		for _, m.firstPort = range portMasks(rule.Destination.Ports) {
			add(m)
		}
	}
	return flows
}

// GroupDirection says which of the rules of a port's firewall group the flow's table holds. It is empty for any other table.
func (h Hit) GroupDirection() model.Direction {
	return map[TableID]model.Direction{tableEgressGroup: model.Egress, tableIngressGroup: model.Ingress}[h.Table]
}

// LeadsToGroup reports whether the flow sends the packet to the rules of a firewall group.
func (h Hit) LeadsToGroup() bool {
	return slices.ContainsFunc(ruleStages[:], func(s stage) bool {
		table, _ := s.group()
		return h.Table == s.table && slices.Equal(h.Actions, []string{string(resubmit(table))})
	})
}
