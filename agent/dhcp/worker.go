package dhcp

import (
	"cmp"
	"context"
	"runtime"
	"slices"
	"time"

	"shunt/agent/dhcp/apply"
	"shunt/agent/dhcp/plan"
	"shunt/agent/model"
	"shunt/agent/reconcile"
)

// Workers mostly wait, for daemons and for Open vSwitch, so there are more of them than processors.
var maxWorkers = min(32, 4*runtime.GOMAXPROCS(0))

// outcome is what became of a job.
type outcome struct {
	// plan is nil if the network has never been built. It has no servers if the network was removed.
	plan *plan.Plan
	// changed says that something was written, and serving that the servers answer as planned.
	changed, serving bool
	// refusal says why the network was left as it is. Trying again would not help.
	refusal error
	// err says what failed, and is tried again.
	err error
}

func (a *Agent) startWorkers(ctx context.Context, now time.Time) {
	for a.workers < maxWorkers {
		e, due := a.queue.NextWork(now)
		if !due {
			return
		}
		if e.network == nil {
			e.network = a.node.Network(e.ID)
		}
		if e.distrusted {
			e.network.Distrust()
		}
		id, network, want, asOf := e.ID, e.network, e.Want, e.AsOf
		e.distrusted = false
		a.workers++
		a.tasks.Spawn(ctx, func() func() {
			start := time.Now()
			diff, done := a.config.diff(ctx, id, network, want)
			if diff != nil {
				done.changed, done.err = diff.Commit()
				done.serving = diff.Serving()
			}
			a.metrics.Reconciled(time.Since(start), done.err != nil)
			return func() {
				a.workers--
				a.logOutcome(e, done, e.RequestsUpTo(asOf))
				if done.err == nil {
					e.ForgetRequestsUpTo(asOf)
				}
				done.plan = cmp.Or(done.plan, e.built.plan)
				e.built = done
				e.Worked(done.err, time.Now())
				a.reportReady(e)
			}
		})
	}
}

// diff compiles a network, which is nil if it is to be removed. It returns no Diff if the network must be left as it is.
func (c *Config) diff(ctx context.Context, id model.NetworkID, network *apply.Network, want *model.DHCPNetwork) (*apply.Diff, outcome) {
	switch {
	case want == nil && plan.CheckID(id) != nil:
		return nil, outcome{} // It was never built, and its ID must not reach a path.
	case want == nil:
		want = &model.DHCPNetwork{ID: id}
	}
	if refusal := cmp.Or(want.Invalid, plan.CheckID(id)); refusal != nil {
		return nil, outcome{refusal: refusal}
	}
	facts, err := network.Facts()
	if err != nil {
		return nil, outcome{err: err}
	}
	next, refusal := plan.Compile(want, &c.Settings, facts)
	if refusal != nil {
		return nil, outcome{refusal: refusal}
	}
	return network.Diff(ctx, next), outcome{plan: next}
}

// unwired reports whether a server's port still passes nothing, because the L2 agent has not put it on its network.
func (a *Agent) unwired(built *plan.Plan) bool {
	return slices.ContainsFunc(built.Servers, func(s plan.Server) bool { return a.node.Unwired(s.Device) })
}

func (a *Agent) reportReady(e *entry) {
	if e.built.serving && !a.unwired(e.built.plan) {
		a.source.SetReady(e.ID, e.built.plan.Ready)
	}
}

func (a *Agent) logOutcome(e *entry, done outcome, requests model.Requests) {
	logged := reconcile.Outcome{
		Noun: "network", Refusal: done.refusal, Err: done.err, Changed: done.changed, Due: e.Applying, Requested: len(requests) > 0,
		Removed: done.changed && len(done.plan.Servers) == 0,
	}
	if done.plan != nil {
		logged.Warnings = done.plan.Warnings
	}
	if e.built.plan != nil {
		logged.Known = e.built.plan.Warnings
	}
	logged.Log(a.log.With("network", e.ID, requests.Attr()))
}
