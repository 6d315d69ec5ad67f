package metering

import (
	"context"
	"fmt"

	"shunt/agent/admin"
	"shunt/agent/metering/plan"
	"shunt/agent/model"
	"shunt/agent/set"
)

// DryRun works out what the agent would make of the node, given the answer that read gets from its source. It changes
// nothing. A counter that would be new is shown as zero.
func DryRun(ctx context.Context, config Config, read func(ctx context.Context, distributed bool) ([]model.MeteredRouter, error)) (outcome admin.MeteringDryRun, err error) {
	var n node
	defer n.close()
	if n.scan(); n.unlisted != nil {
		return outcome, n.unlisted
	}
	routers, err := read(ctx, n.distributed)
	if err != nil {
		return outcome, err
	}
	wanted := config.wanted(routers)
	for _, name := range set.Sorted(n.namespaces) {
		v, want := visit{namespace: n.namespaces[name]}, wanted[name]
		v.read(ctx)
		v.close()
		if v.err != nil {
			return outcome, fmt.Errorf("namespace %s: %w", name, v.err)
		}
		_, changes := want.plan(func(label model.MeteringLabel) model.CounterID { return plan.CounterOf(v.filter, plan.KeyOf(label.ID)) }).Diff(v.filter)
		for _, change := range changes {
			change.Place, change.Text = name, "iptables "+change.Text
			outcome.Changes = append(outcome.Changes, change)
		}
		if want.router != nil && name == want.router.ID.Namespace() {
			outcome.Routers = append(outcome.Routers, *want.router)
		}
	}
	return outcome, nil
}
