package flows

import (
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/agent/policy/policytest"
)

// tracked is a packet as a rule table sees it.
type tracked struct {
	policy.Packet
	// state is empty for a packet that has bypassed conntrack.
	state ctState
	first policy.Packet
}

func (m match) covers(p tracked) bool {
	bits := func(m masked, value uint16) bool { return value&m.mask == m.value }
	within := func(prefix netip.Prefix, end netip.AddrPort) bool {
		return !prefix.IsValid() || prefix.Contains(end.Addr())
	}
	is := func(m maskedMAC, address model.MAC) bool { return m == maskedMAC{} || m.value == address }
	return m.conjunction == 0 && m.fragment == "" && m.opener == model.MAC{} &&
		(m.state == "" || m.state == p.state) && (m.ether == "" || m.ether == ipTypeOf(p.Family())) &&
		is(m.srcMAC, p.SourceMAC) && is(m.dstMAC, p.DestinationMAC) && within(m.src, p.Source) && within(m.dst, p.Destination) &&
		(m.protocol == model.AnyProtocol || m.protocol == p.Protocol) && bits(m.srcPort, p.Source.Port()) && bits(m.dstPort, p.Destination.Port()) &&
		(m.firstProtocol == model.AnyProtocol || m.firstProtocol == p.first.Protocol) && bits(m.firstPort, p.first.Destination.Port()) &&
		bits(m.firstSourcePort, p.first.Source.Port()) &&
		(m.icmpType == nil || *m.icmpType == p.ICMPType) && (m.icmpCode == nil || *m.icmpCode == p.ICMPCode)
}

// accepts reports whether a flow, or both clauses of a conjunction that has one, would pass the packet on.
func (s stage) accepts(flows []Flow, p tracked) bool {
	var actions []action
	for _, f := range flows {
		if f.table == s.table && f.match.covers(p) {
			actions = append(actions, f.actions...)
		}
	}
	for _, f := range flows {
		if id := f.match.conjunction; f.table == s.table &&
			slices.Contains(actions, conjunction(id, memberClause)) && slices.Contains(actions, conjunction(id, ruleClause)) {
			actions = append(actions, f.actions...)
		}
	}
	return slices.Contains(actions, resubmit(s.accept))
}

func TestFlowsAgreeWithThePolicy(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		groups, sets := policytest.Groups(t), policytest.Sets(t)
		b := Integration{Firewall: model.OVSFirewall, Userspace: rapid.Bool().Draw(t, "userspace")}
		port, rules := vmPort(1, groups...), policy.OfGroups(groups)
		ids := NewConjunctionIDs(b.AddressSets(port))
		flows := b.portWithRules(port, ids)
		for set, id := range ids {
			flows = append(flows, b.AddressSet(id, sets[set])...)
		}
		for _, first := range policytest.Packets(t) {
			for _, s := range ruleStages {
				p := tracked{first, ctOriginal, first}
				if rules.Stateless {
					p.state = ""
				}
				want := rules.Rules(s.direction).Evaluate(first, sets).Action == policy.Allow
				if s.accepts(flows, p) != want {
					t.Fatalf("%s %+v: the policy says %t, unlike\n%s", s.direction, first, want, listing(flows))
				}
				if rules.Stateless {
					continue
				}
				reply := tracked{policytest.Reply(first), ctReply, first}
				if b.Userspace {
					// A first fragment shows no ports.
					reply.Source, reply.Destination = netip.AddrPortFrom(reply.Source.Addr(), 0), netip.AddrPortFrom(reply.Destination.Addr(), 0)
				}
				if want := policytest.AllowsReply(rules.Rules(s.direction), first, sets); s.opposite().accepts(flows, reply) != want {
					t.Fatalf("the reply to %s %+v: the policy says %t, unlike\n%s", s.direction, first, want, listing(flows))
				}
			}
		}
	})
}
