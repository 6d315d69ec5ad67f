package flows

import (
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"shunt/agent/model"
)

// anyFlow draws from few matches and actions, so that units often claim the same flow.
var anyFlow = rapid.Custom(func(t *rapid.T) Flow {
	m := match{port: model.OFPort(rapid.IntRange(1, 3).Draw(t, "port"))}
	n := rapid.IntRange(1, 3).Draw(t, "action")
	if rapid.Bool().Draw(t, "conjunctive") {
		return flow(tableIngressRules, priorityConjunction, m, conjunction(ConjunctionID(n), ruleClause))
	}
	return flow(tableIngressRules, priorityRule, m, output(model.OFPort(n)))
})

func TestTableDependsOnStateNotOnHistory(t *testing.T) {
	units := []Unit{"a", "b", "c", "d"}
	rapid.Check(t, func(t *rapid.T) {
		var table Table
		state, onSwitch := map[Unit][]Flow{}, map[Selector]string{}
		t.Repeat(map[string]func(*rapid.T){
			"set": func(t *rapid.T) {
				unit := rapid.SampledFrom(units).Draw(t, "unit")
				state[unit] = rapid.SliceOfN(anyFlow, 0, 4).Draw(t, "flows")
				table.Set(unit, state[unit])
			},
			"write": func(t *rapid.T) {
				diff := table.TakeDiff()
				for _, selector := range diff.Delete {
					if onSwitch[selector] == "" {
						t.Fatalf("deletes %s, which is not there", selector)
					}
					delete(onSwitch, selector)
				}
				for _, entry := range diff.Add {
					if onSwitch[entry.Selector] == entry.Actions {
						t.Fatalf("adds %s again", entry)
					}
					onSwitch[entry.Selector] = entry.Actions
				}

				var fresh Table
				for _, unit := range rapid.Permutation(units).Draw(t, "order") {
					fresh.Set(unit, state[unit])
				}
				want := map[Selector]string{}
				for _, entry := range fresh.Entries() {
					want[entry.Selector] = entry.Actions
				}
				if diff := cmp.Diff(want, onSwitch, cmpopts.EquateEmpty()); diff != "" || table.Len() != len(want) {
					t.Fatalf("%d flows, and the diffs do not add up to a fresh table (-want +got):\n%s", table.Len(), diff)
				}
			},
		})
	})
}

func TestSetReportsWithdrawnFlows(t *testing.T) {
	one, two := flow(0, 1, match{inPort: 1}, normal), flow(0, 1, match{inPort: 2}, normal)
	changed := flow(0, 1, match{inPort: 1})
	var table Table
	for _, step := range []struct {
		name  string
		flows []Flow
		want  bool
	}{
		{"new unit", []Flow{one}, false},
		{"addition", []Flow{two, one}, false},
		{"no change", []Flow{one, two}, false},
		{"changed actions", []Flow{changed, two}, true},
		{"removal", nil, true},
	} {
		if _, got := table.Set("unit", step.flows); got != step.want {
			t.Errorf("%s: withdrew = %t", step.name, got)
		}
	}
}

func TestEqualMatchesAreOneFlow(t *testing.T) {
	var table Table
	table.Set("unit", []Flow{
		flow(0, 1, match{ether: ipv4, protocol: model.TCP}),
		flow(0, 1, match{ether: ipv4, protocol: model.TCP, src: prefix("0.0.0.0/0")}),
		flow(0, 1, match{ether: ipv4, protocol: model.TCP, dstPort: portMasks(&model.PortRange{Max: 65535})[0]}),
		flow(0, 1, match{ether: ipv4, src: prefix("10.0.0.0/8")}),
		flow(0, 1, match{ether: ipv4, src: prefix("10.1.2.3/8")}),
	})
	if table.Len() != 2 {
		t.Errorf("want two flows, got %v", table.Entries())
	}
}
