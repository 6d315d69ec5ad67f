package ruleset

import (
	"fmt"
	"slices"
	"strings"

	"shunt/agent/set"
)

// TableOrder is the order of writing. Each table is committed by itself. In this order a packet is marked before a
// filter asks for the mark.
var TableOrder = []string{"raw", "mangle", "filter", "nat"}

// Diff returns the input with which "iptables-restore --noflush" turns have into want, or "" if they agree.
// It rewrites those of the owner's own chains that differ, and touches no rule of another owner.
func (o Owner) Diff(have, want Ruleset) string {
	var script strings.Builder
	for _, name := range TableOrder {
		if lines := o.DiffTable(have[name], want[name]); len(lines) > 0 {
			fmt.Fprintf(&script, "*%s\n%s\nCOMMIT\n", name, strings.Join(lines, "\n"))
		}
	}
	return script.String()
}

// DiffTable returns Diff's lines for one table: declarations, then edits, then deletions of chains.
func (o Owner) DiffTable(have, want Table) []string {
	// Declaring a chain creates it or empties it.
	var declarations, edits, deletions []string
	declare := func(chain string) { declarations = append(declarations, ":"+chain+" - [0:0]") }
	for _, chain := range set.Sorted(want) {
		switch {
		case !o.Owns(chain):
			if have[chain] == nil && !isBuiltIn(chain) {
				declare(chain)
			}
			edits = append(edits, o.rehook(chain, have.Rules(chain), want.Rules(chain))...)
		case have[chain] == nil || !slices.Equal(have.Rules(chain), want.Rules(chain)):
			declare(chain)
			for _, rule := range want.Rules(chain) {
				edits = append(edits, "-A "+chain+" "+rule)
			}
		}
	}
	for _, chain := range set.Sorted(have) {
		if !o.Owns(chain) || want[chain] != nil {
			continue
		}
		// The kernel refuses to delete a chain that a rule still jumps to.
		kept := o.usedByOthers(have, chain)
		if !kept || len(have.Rules(chain)) > 0 {
			declare(chain)
		}
		if !kept {
			deletions = append(deletions, "-X "+chain)
		}
	}
	return slices.Concat(declarations, edits, deletions)
}

// rehook puts the owner's jumps at the top of a shared chain, unless they are already in it and in order.
func (o Owner) rehook(chain string, have, want []string) []string {
	have = o.hooks(have)
	if slices.EqualFunc(have, want, func(a, b string) bool { return Uncommented(a) == Uncommented(b) }) {
		return nil
	}
	var edits []string
	for _, rule := range have {
		edits = append(edits, "-D "+chain+" "+rule)
	}
	for _, rule := range slices.Backward(want) {
		edits = append(edits, "-I "+chain+" 1 "+rule)
	}
	return edits
}

func (o Owner) usedByOthers(table Table, target string) bool {
	for name, chain := range table {
		if !o.Owns(name) && slices.ContainsFunc(chain.Rules, func(rule string) bool { return strings.HasSuffix(rule, " "+target) }) {
			return true
		}
	}
	return false
}
