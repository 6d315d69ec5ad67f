// Package hybridfw compiles the iptables_hybrid firewall: the iptables rules and ipsets that filter the ports which
// are plugged through Linux bridges. It does no I/O; package applier writes its results.
package hybridfw

import (
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
)

// Firewall is the state of a node's hybrid firewall, as it is or as it should be.
type Firewall struct {
	Rules map[model.Family]ruleset.Ruleset
	Sets  Sets
	// Bridged says that Linux bridges pass their packets through iptables. It is never turned off.
	Bridged bool
}

// Written returns what a node has once f has been written to it. That includes the rules which outlast the agent.
func (f *Firewall) Written() *Firewall {
	held := *f
	held.Rules = map[model.Family]ruleset.Ruleset{}
	for family, rules := range f.Rules {
		held.Rules[family] = written(rules)
	}
	return &held
}

// Holds reports whether the firewall does all that want does, and no more.
func (f *Firewall) Holds(want *Firewall) bool {
	for family, rules := range want.Rules {
		if Diff(f.Rules[family], rules) != "" {
			return false
		}
	}
	for name, members := range want.Sets {
		have, exists := f.Sets[name]
		if added, removed := DiffMembers(have, members); !exists || len(added)+len(removed) > 0 {
			return false
		}
	}
	return f.Bridged || !want.Bridged
}

// Removal returns the input for iptables-restore that takes the firewall out of have, or "", and describes it.
func Removal(have ruleset.Ruleset) (script string, changes []model.Change) {
	return l2Agent.Removal(have)
}
