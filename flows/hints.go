package flows

import (
	"fmt"

	"shunt/agent/model"
	"shunt/agent/policy"
)

// Conntrack may not know a connection that has opened in the fast path, so a packet of one that takes OVS carries its
// role in its mark. That moves into regRole, and every rule has a twin that goes by the register instead of by
// conntrack. A hinted packet meets the same rules as any other, and is never committed.

// role is a value of regRole. Its low bits are those of the mark, and hinted is set in all.
type role uint8

const (
	hinted role = 4 + iota
	roleReply
	roleRelated
	// roleInvalid meets no rule, and is therefore refused.
	roleInvalid
	roleOriginal = hinted
)

var roleOf = map[ctState]role{ctOriginal: roleOriginal, ctReply: roleReply, ctRelated: roleRelated}

// Hints returns the flows that take a packet's role from its mark. They clear the mark, by which the kernel may route.
func (b Integration) Hints() (flows []Flow) {
	if b.Hint == 0 {
		return nil
	}
	for r := roleOriginal; r <= roleInvalid; r++ {
		flows = append(flows, flow(tableInput, priorityTakeHint, match{mark: uint32(b.Hint) | uint32(r-hinted)},
			actionf("set_field:%d->reg%d", r, regRole), "set_field:0->pkt_mark", resubmit(tableInput)))
	}
	// Fragments visit conntrack, which puts them together, and so do packets from link-local addresses. Its word is ignored.
	for _, s := range ruleStages {
		flows = append(flows,
			flow(s.table, priorityUntrack, match{anyRole: true, state: ctTracked}, "ct_clear", resubmit(s.table)),
			flow(s.table, priorityInvalid, match{role: roleInvalid}, refuse(refusedState)...))
	}
	for _, ip := range ipTypes {
		flows = append(flows, flow(tableIngress, priorityHintedIn, match{anyRole: true, ether: ip, fragment: noFragment}, resubmit(tableIngressRules)))
	}
	// NORMAL could not give the mark back to one port alone.
	if b.Firewall == model.HybridFirewall {
		flows = append(flows,
			flow(tableClassify, priorityHintedArrival, match{anyRole: true}, resubmit(tableForward)),
			flow(tableEgressPassed, priorityHintedOnward, match{anyRole: true}, resubmit(tableForward)))
	}
	return flows
}

// hintedDelivery returns the flows that give a packet its mark back on its way to a port's Linux bridge.
func (b Integration) hintedDelivery(p Port) []Flow {
	if b.Hint == 0 || !p.Bridged || !p.Filtered() {
		return nil
	}
	deliver := []action{
		actionf("set_field:%#x->pkt_mark", uint32(b.Hint)), actionf("move:NXM_NX_REG%d[0..1]->NXM_NX_PKT_MARK[0..1]", regRole), untag, output(p.OFPort),
	}
	flows := []Flow{flow(tableOutput, priorityLocatedHinted, match{anyRole: true, network: p.VLAN, location: p.OFPort}, deliver...)}
	if b.Distributed {
		flows = append(flows, flow(tableClassify, priorityRoutedHinted, match{anyRole: true, routed: true, vlan: tagged(p.VLAN), dstMAC: mac(p.MAC)}, deliver...))
	}
	return flows
}

// pastConntrack returns the flows that lead a port's hinted packets straight to its egress rules.
func (b Integration) pastConntrack(p Port) (flows []Flow) {
	if b.Hint == 0 {
		return nil
	}
	for _, source := range p.sources() {
		flows = append(flows, flow(tableEgress, priorityHintedOut, match{
			anyRole: true, port: p.OFPort, srcMAC: mac(source.MAC), src: source.Prefix,
			ether: ipTypeOf(model.FamilyOf(source.Prefix.Addr())), fragment: noFragment,
		}, resubmit(tableEgressRules)))
	}
	return flows
}

// withTwins adds the twins of the flows that go by conntrack's state. The flow of an AddressSet that goes by a
// connection's label can have none.
func (b Integration) withTwins(flows []Flow) []Flow {
	for _, f := range flows {
		if r := roleOf[f.match.state]; r != 0 && b.Hint != 0 {
			f.match.state, f.match.role = "", r
			flows = append(flows, f)
		}
	}
	return flows
}

// RuleProbe asks the rule tables about a hinted packet, through ofproto/trace-packet-out.
type RuleProbe struct {
	Flow, Actions string
	// Allowed is the table that the packet reaches if a rule allows it.
	Allowed TableID
}

// ProbeRules returns the probe for the first packet of a TCP or UDP connection, at the port with the given number.
func ProbeRules(port model.OFPort, direction model.Direction, first policy.Packet) RuleProbe {
	s := ingressRules
	if direction == model.Egress {
		s = egressRules
	}
	_, due := s.group()
	m := match{
		role: roleOriginal, port: port, inPort: localPort, ether: ipTypeOf(first.Family()), protocol: first.Protocol,
		src: host(first.Source.Addr()), dst: host(first.Destination.Addr()),
	}
	transport := protocolNames[ipv4][first.Protocol]
	return RuleProbe{
		Flow:    fmt.Sprintf("%s,%s_src=%d,%[2]s_dst=%[4]d", m.String()[1:], transport, first.Source.Port(), first.Destination.Port()),
		Actions: joinActions([]action{loadGroupBit(1, due), resubmit(s.table)}), Allowed: s.accept,
	}
}
