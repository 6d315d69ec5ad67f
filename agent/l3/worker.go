package l3

import (
	"context"
	"errors"
	"reflect"
	"time"

	"shunt/agent/l3/apply"
	"shunt/agent/l3/plan"
	"shunt/agent/model"
	"shunt/agent/reconcile"
)

// job is what a worker needs to see to one router. No two workers have the same router at once.
type job struct {
	id        model.RouterID
	namespace *apply.Router
	// want is nil if the router is to be removed.
	want *model.Router
	// previous is the plan that was last applied in this run of the agent, whole or in part, if any.
	previous *plan.Plan
}

// outcome is what became of a job.
type outcome struct {
	// plan is nil if the router was removed, or has never been built.
	plan *plan.Plan
	apply.Result
	// backup says that another node is the HA router's primary, or may be. It is set only for the fast path.
	backup bool
	// refusal says why the router was left as it is. Trying again would not help.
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
		if e.namespace == nil {
			e.namespace = a.node.Router(e.ID)
		}
		job := job{id: e.ID, namespace: e.namespace, want: e.Want, previous: e.built.plan}
		asOf := e.AsOf
		a.workers++
		a.tasks.Spawn(ctx, func() func() {
			start := time.Now()
			outcome := a.work(ctx, job)
			a.metrics.Reconciled(time.Since(start), outcome.err != nil)
			return func() {
				a.workers--
				a.logOutcome(e, outcome, e.RequestsUpTo(asOf))
				if outcome.err == nil {
					e.ForgetRequestsUpTo(asOf)
				}
				e.noteFloatingIPs(job.want, outcome)
				a.source.SetOutcome(outcome.forSource(job))
				e.built = outcome
				e.Worked(outcome.err, time.Now())
				e.PutOff(outcome.Due)
			}
		})
	}
}

// work runs on a worker's goroutine. Floating IP statuses are reported only after it has returned.
func (a *Agent) work(ctx context.Context, job job) outcome {
	a.remetered.Delete(job.id)
	next, refusal, err := a.config.compile(ctx, job.namespace, job.want)
	if refusal != nil || err != nil {
		return outcome{plan: job.previous, refusal: refusal, err: err}
	}
	return a.enforce(ctx, job, next)
}

// compile returns a nil plan for a router that is not to be on the node.
func (c *Config) compile(ctx context.Context, namespace *apply.Router, want *model.Router) (next *plan.Plan, refusal, err error) {
	switch {
	case want != nil && want.Invalid != nil:
		return nil, want.Invalid, nil
	case want == nil || !want.AdminUp || (want.Gateway == nil && !c.Settings.InternalOnlyRouters):
		return nil, nil, nil
	}
	facts, err := namespace.Facts(ctx, want)
	if err != nil {
		return nil, nil, err
	}
	if want.VPNOutdated && len(want.VPNConnections) == 0 && namespace.HasVPN(facts) {
		return nil, errors.New("it has a VPN on this node, and the source cannot tell its connections"), nil
	}
	// With the name in it, the plan would change at a renaming, which would suspend the fast path.
	unnamed := *want
	unnamed.Name = ""
	next, refusal = c.compiler().Compile(&unnamed, facts)
	return next, refusal, nil
}

// enforce is the one place where a router's namespaces are changed. A nil plan removes the router.
func (a *Agent) enforce(ctx context.Context, job job, next *plan.Plan) outcome {
	if next == nil {
		removeErr := a.fast.Remove(job.id)
		_, err := job.namespace.Diff(ctx, nil).Commit()
		return outcome{err: errors.Join(removeErr, err, a.fast.Forget(job.id))}
	}
	// Only a check that finds the plan the same, and in force, leaves the router's flows fast.
	var suspendErr error
	changed := !reflect.DeepEqual(job.previous, next)
	if changed {
		suspendErr = a.fast.Suspend(job.id)
	}
	diff := job.namespace.Diff(ctx, next)
	if !changed && len(diff.Changes()) > 0 {
		suspendErr = a.fast.Suspend(job.id)
	}
	result, err := diff.Commit()
	done := outcome{plan: next, Result: result, err: errors.Join(suspendErr, err)}
	done.err = errors.Join(done.err, a.resume(done))
	if _, stale := a.remetered.Load(job.id); stale {
		done.err = errors.Join(done.err, a.fast.Suspend(job.id))
	}
	return done
}

func (a *Agent) logOutcome(e *entry, outcome outcome, requests model.Requests) {
	var name model.Name
	if e.Want != nil {
		name = e.Want.Name
	}
	logged := reconcile.Outcome{
		Noun: "router", Refusal: outcome.refusal, Err: outcome.err, Changed: outcome.Changed, Due: e.Applying, Requested: len(requests) > 0,
		Removed: outcome.plan == nil && (e.built.plan != nil || !e.Notified),
	}
	if outcome.plan != nil {
		logged.Warnings = outcome.plan.Warnings
	}
	if e.built.plan != nil {
		logged.Known = e.built.plan.Warnings
	}
	logged.Log(a.log.With("router", e.ID, name.Attr(), requests.Attr()))
}
