package drops

import (
	"context"

	"shunt/agent/l2/apply"
	"shunt/agent/l2/plan"
	"shunt/agent/model"
	"shunt/agent/set"
	"shunt/flows"
)

// Extension gives each plugged port the flows that count its drops. It belongs to the agent's loop.
type Extension struct{ Counter *Counter }

// Port returns nothing, since a port has its counters also while it is not wired.
func (Extension) Port(*plan.Pass, plan.Port) plan.Share {
	return plan.Share{Verdict: model.Accelerate()}
}

// Shared returns the counters of the ports that have changed. They decide nothing, so they suspend no port.
func (e Extension) Shared(pass *plan.Pass) (shared plan.Shared) {
	e.Counter.mu.Lock()
	defer e.Counter.mu.Unlock()
	for _, p := range pass.Ports {
		set.Store(e.Counter.ports, p.ID, p, p.Plugged())
		grant := plan.Grant{Bridge: pass.Integration, Unit: flows.Unit("drops of port " + p.ID)}
		if p.Device.OFPort != 0 {
			grant.Flows = pass.Compiler.DropCounters(p.Device.OFPort, p.Wired)
		}
		shared.Grants = append(shared.Grants, grant)
	}
	return shared
}

// Observe reads nothing.
func (Extension) Observe(context.Context, apply.Switch, bool) error { return nil }

// Diff has the first reading taken once the flows are written. What an earlier agent's counters hold does not count.
func (e Extension) Diff(_ apply.Switch, stage apply.Stage) apply.Diff {
	return apply.Diff{Commit: func(context.Context) error {
		if c := e.Counter; stage == apply.AfterFlows && !c.written {
			c.mu.Lock()
			c.written = true
			c.mu.Unlock()
			c.ask()
		}
		return nil
	}}
}
