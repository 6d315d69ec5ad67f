package plan

import (
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
)

var TableOf = tableOf

// RulesOf returns the rules of a namespace whose view is taken as it is.
func (c Compiler) RulesOf(view *model.Router, role Role, family model.Family, have ruleset.Ruleset) ruleset.Ruleset {
	ns := Namespace{Role: role, View: view}
	facts := Facts{IPv6: true, IPTables: map[string]Rulesets{"": {family: have}}}
	(&compiler{Compiler: c, vetter: vetter{plan: &Plan{}}, Facts: facts}).extend(&ns)
	return ns.IPTables[family]
}
