package hybridfw

import (
	"shunt/agent/model"
	"shunt/agent/policy"
)

// Verdict is what a port's chains do with the first packet of a connection.
type Verdict struct {
	// Rule is the rule that has decided. It has no Group if it is a fixed one, or if no rule allows the packet.
	policy.Rule
	// Purpose is empty unless a fixed rule has decided.
	Purpose Purpose
	// ByMAC says that the packet is allowed only for the MAC of its far end.
	ByMAC bool
}

// Evaluator evaluates a filtered port's chains: its policy, and the fixed rules around it.
type Evaluator struct {
	port   *Port
	chains map[model.Family]chains
}

// Evaluator returns the port's evaluator. The port must be filtered.
func (p *Port) Evaluator() Evaluator {
	return Evaluator{p, map[model.Family]chains{model.IPv4: p.chains(model.IPv4), model.IPv6: p.chains(model.IPv6)}}
}

// Evaluate takes a first packet through the port's chain for a direction. Where the packet has no MAC, any will do.
func (e Evaluator) Evaluate(direction model.Direction, first policy.Packet) Verdict {
	rule := e.walk(e.port.chainName(rulesChain[direction]), first)
	return Verdict{rule.Rule, rule.purpose, rule.byMAC()}
}

func (e Evaluator) walk(chain string, first policy.Packet) chainRule {
	for _, rule := range e.chains[first.Family()][chain] {
		if !rule.matches(first, e.port.Sets) {
			continue
		}
		if rule.jump == "" {
			return rule
		}
		if inner := e.walk(rule.jump, first); inner.Action != policy.Allow || inner.byMAC() {
			return inner
		}
	}
	return chainRule{}
}
