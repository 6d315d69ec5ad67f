package hybridfw

import (
	"net/netip"
	"testing"

	"pgregory.net/rapid"

	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/agent/policy/policytest"
)

// The rules are walked as text, as they would be read from a node.
func TestRulesAgreeWithThePolicy(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		port := webPort()
		port.Policy, port.Sets, port.NoIPSets = policy.OfGroups(policytest.Groups(t)), policytest.Sets(t), rapid.Bool().Draw(t, "no ipsets")
		for _, first := range policytest.Packets(t) {
			// The port may send it, but the addresses leave its direction open.
			everywhere := netip.PrefixFrom(first.Source.Addr(), 0).Masked()
			port.Port.IPs, port.Port.AddressPairs = nil, []model.AddressPair{{MAC: first.SourceMAC, Prefix: everywhere}}
			sets := Sets{}
			for id, members := range port.Sets {
				sets[SetName(id, first.Family())] = SetMembers(members, first.Family())
			}
			direction := policytest.Directions.Draw(t, "direction")
			rules, evaluator := Assemble([]PortRules{port.Compile(first.Family())}), port.Evaluator()
			decision, err := Walk(rules, port.ID, direction, first, sets)
			verdict := evaluator.Evaluate(direction, first)
			want := port.Policy.Rules(direction).Evaluate(first, port.Sets).Action == policy.Allow ||
				direction == model.Egress && first.Protocol == model.ICMPv6
			if err != nil || decision.Drops() == want || (verdict.Action == policy.Allow) != want {
				t.Fatalf("%s %+v: the policy says %t, the evaluator %+v, and the rules %q, %v", direction, first, want, verdict, decision, err)
			}
			if !port.Tracked() {
				continue
			}

			// Conntrack has no MACs. What the mark leaves to them, the chains for members decide.
			connection := first
			connection.SourceMAC, connection.DestinationMAC = model.MAC{}, model.MAC{}
			mark := evaluator.Mark(connection)
			passes := func(chain string, p policy.Packet) bool {
				return mark&(markRevoked|markRevokedIf[direction]) == 0 &&
					(mark&markByMAC[direction] == 0 || evaluator.walk(port.chainName(chain), p).Action == policy.Allow)
			}
			if passes(membersChain[direction], first) != want {
				t.Fatalf("%s %+v: the policy says %t, but the connection has the mark %#x", direction, first, want, mark)
			}
			if reply := passes(repliesChain[direction], policytest.Reply(first)); want && !reply ||
				reply && !want && !policytest.AllowsReply(port.Policy.Rules(direction), first, port.Sets) {
				t.Fatalf("%s %+v: the policy says %t, but with the mark %#x the reply's verdict is %t", direction, first, want, mark, reply)
			}
		}
	})
}
