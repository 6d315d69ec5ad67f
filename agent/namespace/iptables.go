package namespace

import (
	"context"

	"shunt/agent/linux/iptables"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
)

// CompareRules adds the step that turns the owner's rules in have into those of want, and reports whether they differ.
func (p *Pass) CompareRules(ctx context.Context, owner ruleset.Owner, family model.Family, have, want ruleset.Ruleset) (differ bool) {
	script := owner.Diff(have, want)
	if script == "" {
		return false
	}
	changes := owner.Changes(have, want)
	for i := range changes {
		changes[i].Text = iptables.Program(family) + " " + changes[i].Text
	}
	p.Step(func() error { return iptables.Restore(ctx, p.NS, family, script) }, changes...)
	return true
}
