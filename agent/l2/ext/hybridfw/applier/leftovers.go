package applier

import (
	"context"
	"fmt"

	"shunt/agent/l2/apply"
	"shunt/agent/l2/ext/hybridfw"
	"shunt/agent/l2/plan"
	"shunt/agent/linux/iptables"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

// Leftovers is the extension of a node that may have had the hybrid firewall, and now has the one in OpenFlow. It removes
// the old rules, which would go on filtering the VMs that are still plugged through Linux bridges.
type Leftovers struct {
	looked bool
	// found is nil if there is nothing to remove.
	found *hybridfw.Firewall
}

// Port has nothing to add.
func (*Leftovers) Port(*plan.Pass, plan.Port) plan.Share {
	return plan.Share{Verdict: model.Accelerate()}
}

// Observe looks once, and only if a VM is plugged that way. Other nodes need no iptables.
func (l *Leftovers) Observe(ctx context.Context, sw apply.Switch, _ bool) error {
	if l.looked {
		return nil
	}
	l.looked = true
	for name, iface := range sw.State.Interfaces {
		if name != iface.PortID().SwitchVeth() {
			continue
		}
		found, err := new(Dumper).Dump(ctx, false)
		if err != nil {
			sw.Log.Warn("cannot look for rules that the iptables_hybrid firewall has left", "error", err)
			return nil
		}
		found.Sets, _ = dumpSets() // A kernel without ipset has none.
		l.found = found
		break
	}
	return nil
}

// Diff removes the rules once flows filter in their place.
func (l *Leftovers) Diff(sw apply.Switch, stage apply.Stage) apply.Diff {
	if l.found == nil || stage != apply.AfterFlows {
		return apply.Diff{}
	}
	scripts, changes := map[model.Family]string{}, hybridfw.SetChanges(l.found.Sets, nil)
	for i := range changes {
		changes[i].Place = "ipset"
	}
	for _, family := range Families() {
		script, removed := hybridfw.Removal(l.found.Rules[family])
		for _, change := range removed {
			change.Place = iptables.Program(family)
			changes = append(changes, change)
		}
		scripts[family] = script
	}
	if changes == nil {
		l.found = nil
		return apply.Diff{}
	}
	return apply.Diff{Changes: apply.Known(changes), Optional: true, Commit: func(ctx context.Context) error {
		err := remove(ctx, sw, scripts, l.found.Sets)
		l.found, l.looked = nil, err == nil
		if err != nil {
			return fmt.Errorf("remove the rules of the iptables_hybrid firewall: %w", err)
		}
		return nil
	}}
}

func remove(ctx context.Context, sw apply.Switch, scripts map[model.Family]string, sets hybridfw.Sets) error {
	// Until then, cached flows pass what only the old rules refuse.
	if err := sw.Switchd.AwaitRevalidation(ctx); err != nil {
		return err
	}
	for family, script := range scripts {
		if err := iptables.Restore(ctx, netns.Current, family, script); err != nil {
			return err
		}
	}
	return shrinkSets(sets, nil)
}
