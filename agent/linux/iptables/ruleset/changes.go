package ruleset

import (
	"slices"
	"strings"

	"shunt/agent/model"
	"shunt/agent/set"
)

// Changes describes the effect of Diff's script. Of a chain that is rewritten, it names only the rules that differ.
func (o Owner) Changes(have, want Ruleset) []model.Change {
	var changes []model.Change
	for _, table := range TableOrder {
		note := func(action model.Action, kind, text string) {
			changes = append(changes, model.Change{Action: action, Kind: kind, Text: "-t " + table + " " + text})
		}
		for _, line := range o.DiffTable(have[table], want[table]) {
			command, rest, _ := strings.Cut(line, " ")
			switch command {
			case "-A": // It refills a chain that was declared.
			case "-I":
				note(model.Add, "rule", line)
			case "-D":
				note(model.Remove, "rule", "-A "+rest)
			case "-X":
				note(model.Remove, "chain", rest)
			default:
				chain := strings.TrimPrefix(command, ":")
				o.describeChain(chain, have[table], want[table], note)
			}
		}
	}
	return changes
}

func (o Owner) describeChain(chain string, have, want Table, note func(action model.Action, kind, text string)) {
	if have[chain] == nil {
		note(model.Add, "chain", chain)
	}
	if !o.Owns(chain) {
		return
	}
	removed, added := set.Without(have.Rules(chain), want.Rules(chain)), set.Without(want.Rules(chain), have.Rules(chain))
	for _, rule := range removed {
		note(model.Remove, "rule", "-A "+chain+" "+rule)
	}
	for _, rule := range added {
		note(model.Add, "rule", "-A "+chain+" "+rule)
	}
	if !slices.Equal(set.Without(have.Rules(chain), removed), set.Without(want.Rules(chain), added)) {
		note(model.Alter, "chain", chain+": the order of its rules")
	}
}
