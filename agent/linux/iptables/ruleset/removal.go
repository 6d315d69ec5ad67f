package ruleset

import (
	"maps"

	"shunt/agent/model"
	"shunt/agent/set"
)

// Removal returns the input for "iptables-restore --noflush" that takes the owner's jumps and chains out of have, or "",
// and describes it.
func (o Owner) Removal(have Ruleset) (script string, changes []model.Change) {
	// A chain can be deleted only once nothing jumps to it, so the jumps go first.
	unhooking, unhooked := Ruleset{}, Ruleset{}
	for name, table := range have {
		unhooking[name], unhooked[name] = maps.Clone(table), maps.Clone(table)
		for chain := range table {
			if rules := table.Rules(chain); !o.Owns(chain) {
				unhooking[name][chain], unhooked[name][chain] = &Chain{}, &Chain{Rules: set.Without(rules, o.hooks(rules))}
			}
		}
	}
	return o.Diff(have, unhooking) + o.Diff(unhooked, nil), append(o.Changes(have, unhooking), o.Changes(unhooked, nil)...)
}
