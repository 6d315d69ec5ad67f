package flows

import (
	"fmt"
	"math/bits"
	"slices"

	"shunt/agent/model"
	"shunt/agent/policy"
)

// A port's firewall group is a detour from the tables of its security groups. The flows that lead to the port's firewall
// note in regGroup that the detour is due, and one above the security groups' rules takes it. The group's table either
// refuses the packet, or clears the note and hands it back. So what is left of all this after a rollback has no effect on
// the packets that the stock agent's flows lead there.
//
// As with security groups, a reply meets the rules of the direction in which its connection was opened, reversed.

// The bits of regGroup.
const (
	egressGroupDue uint8 = 1 << iota
	ingressGroupDue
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

// group returns the table of the firewall groups' rules, and the bit of the packets that are due there.
func (s stage) group() (TableID, uint8) {
	if s == egressRules {
		return tableEgressGroup, egressGroupDue
	}
	return tableIngressGroup, ingressGroupDue
}

// loadGroupBit is no set_field, because OVS would list a masked one otherwise, and a dry run then find a difference.
func loadGroupBit(value int, bit uint8) action {
	return actionf("load:%d->NXM_NX_REG%d[%d]", value, regGroup, bits.TrailingZeros8(bit))
}

// enter returns the actions that take a packet to the first table of the port's firewall in one direction.
func (p Port) enter(s stage, table TableID) []action {
	if _, due := s.group(); p.Firewall != nil {
		return []action{loadGroupBit(1, due), resubmit(table)}
	}
	return []action{resubmit(table)}
}

// groupVerdict returns the actions for the packets of one side of a connection. Reject drops, as under the stock agent.
func (s stage) groupVerdict(verdict policy.Action, side ctState) []action {
	_, due := s.group()
	if verdict == policy.Allow {
		return []action{loadGroupBit(0, due), resubmit(s.table)}
	}
	notes := []action{loadGroupBit(1, refusedByGroup)}
	if side == ctReply {
		notes = append(notes, loadGroupBit(1, refusedReply))
	}
	return append(notes, refuse(refusedByRules)...)
}

// FirewallGroup returns the flows of a port's firewall group, if it has one.
func (b Integration) FirewallGroup(p Port) (flows []Flow) {
	if p.Firewall == nil {
		return nil
	}
	for _, s := range ruleStages {
		table, due := s.group()
		flows = append(flows,
			flow(s.table, priorityToGroup, match{port: p.OFPort, groupDue: due}, resubmit(table)),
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

// shieldLifetime is in seconds. The stock agent of 2026.2 does not sweep a shield away until a port changes.
const shieldLifetime = 600

// Shield returns copies of the flows that lead to a port's firewall, which an agent leaves behind when it stops. A stock
// agent that starts writes its firewall groups flow by flow, and the first ones lead to its tables. Until the last, those
// drop packets and mark connections as revoked. The copies are above them.
func (b Integration) Shield(p Port) (entries []Entry) {
	if p.Firewall == nil {
		return nil
	}
	for _, f := range b.Port(p) {
		if f.table == tableClassify && (f.priority == priorityFromPort || f.priority == priorityToPort) || f.table == tableEgressPassed && f.priority == priorityHandOver {
			f.priority = priorityShield
			entries = append(entries, Entry{Selector(fmt.Sprintf("hard_timeout=%d,%s", shieldLifetime, f.selector())), joinActions(f.actions)})
		}
	}
	return entries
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
