package ruleset

import (
	"slices"
	"strings"
)

// Bridges are the Linux bridges whose packets one owner filters.
type Bridges struct {
	// Prefix begins their names.
	Prefix string
	// Owners are the programs, or the parts of one, whose chains are known.
	Owners []Owner
}

// Foreign returns a rule or policy of someone else's that may drop, change or log a packet which crosses one of the
// bridges, as "-t TABLE -A CHAIN RULE", or "". In the filter and nat tables, the owners' chains settle every such packet.
func (b Bridges) Foreign(r Ruleset) string {
	for _, table := range []string{"raw", "mangle", "nat", "filter", "security"} {
		for _, chain := range []string{"PREROUTING", "FORWARD", "POSTROUTING"} {
			found, settled := b.foreignIn(r, table, chain)
			if builtIn := r[table][chain]; found == "" && !settled && builtIn != nil && builtIn.Policy == "DROP" {
				found = Decision{Target: builtIn.Policy, Chain: chain}.String()
			}
			if found != "" {
				return "-t " + table + " " + found
			}
		}
	}
	return ""
}

func (b Bridges) foreignIn(r Ruleset, table, chain string) (found string, settled bool) {
	for _, text := range r[table].Rules(chain) {
		conditions, target, _ := parseRule(text)
		switch {
		case slices.ContainsFunc(conditions, b.isExcludedBy):
		case slices.ContainsFunc(b.Owners, func(o Owner) bool { return o.Owns(target) }):
			if isBuiltIn(chain) && len(conditions) == 0 && (table == "filter" || table == "nat") {
				return "", true
			}
		case r[table][target] != nil:
			if found, _ := b.foreignIn(r, table, target); found != "" {
				return found, false
			}
		// In the raw table, these two would keep a packet from its zone.
		case target == "ACCEPT" && table != "raw", target == "RETURN" && !isBuiltIn(chain):
		default:
			return Decision{Target: target, Chain: chain, Rule: text}.String(), false
		}
	}
	return "", false
}

// isExcludedBy reports whether a condition names a device that is none of the bridges.
func (b Bridges) isExcludedBy(o option) bool {
	start, wildcard := strings.CutSuffix(o.value, "+")
	return (o.name == "-i" || o.name == "-o") && !o.negated &&
		!strings.HasPrefix(start, b.Prefix) && (!wildcard || !strings.HasPrefix(b.Prefix, start))
}
