package l3

import (
	"context"
	"maps"
	"slices"
	"time"

	"shunt/agent/l3/plan"
	"shunt/agent/model"
	"shunt/agent/reconcile"
)

type statuses = map[model.FloatingIPID]model.FloatingIPStatus

// reports holds what the source is to be told about one router's floating IPs. It is kept apart from the work on the
// router, so that a source that is away holds up no worker.
type reports struct {
	reconcile.Task
	// current is the status of each floating IP that the router has.
	current statuses
	pending statuses
	// basis is the source's data whose statuses have been compared with current.
	basis *model.Router
}

func (r *reports) add(id model.FloatingIPID, status model.FloatingIPStatus) {
	if r.pending == nil {
		r.pending = statuses{}
	}
	r.pending[id], r.Due = status, true
}

// lose notes that a floating IP has left the router. Where other nodes have the router too, one of them may serve it
// now. A report without it then lets the source mark it as down only if it is no longer in use.
func (r *reports) lose(id model.FloatingIPID, built *plan.Plan) {
	if built != nil && (built.Router.HA || built.Router.Distributed) {
		delete(r.pending, id)
		r.Due = true
		return
	}
	r.add(id, model.FloatingIPDown)
}

// noteFloatingIPs queues the statuses that are news after the outcome of a job for want. e.built is still the
// outcome before it.
func (e *entry) noteFloatingIPs(want *model.Router, outcome outcome) {
	if outcome.refusal != nil || (outcome.plan == nil && outcome.err != nil) {
		return
	}
	before, now := e.reports.current, statuses{}
	e.reports.current = now
	if outcome.plan == nil {
		// A router that a full sync finds gone has long been elsewhere, and its new node has said what is true.
		for id := range before {
			if e.Notified {
				e.reports.lose(id, e.built.plan)
			}
		}
		return
	}
	for id, status := range outcome.plan.FloatingIPs {
		if !outcome.Translating {
			status = model.FloatingIPError
		}
		now[id] = status
	}
	for id := range before {
		switch {
		case now[id] != "":
		case outcome.Translating:
			e.reports.lose(id, outcome.plan)
		default:
			now[id] = before[id] // Its connections may still be there.
		}
	}
	e.reports.Due = e.reports.Due || len(outcome.Retired) > 0

	previous := map[model.FloatingIPID]model.FloatingIP{}
	if e.built.plan != nil {
		for _, floating := range e.built.plan.Router.FloatingIPs {
			previous[floating.ID] = floating
		}
	}
	// What the source has on record is of use only once: our own reports outdate it.
	fresh := want != e.reports.basis
	e.reports.basis = want
	for _, floating := range want.FloatingIPs {
		old, known := previous[floating.ID]
		status := now[floating.ID]
		if (fresh && status != floating.Status) || (before[floating.ID] != "" && status != before[floating.ID]) ||
			(known && old.FixedIP != floating.FixedIP) || slices.Contains(outcome.Added, floating.Address) {
			e.reports.add(floating.ID, status)
		}
	}
}

func (a *Agent) startReports(ctx context.Context, now time.Time) {
	for _, e := range a.queue.Entries {
		if !e.reports.Start(now) {
			continue
		}
		sent := statuses{}
		maps.Copy(sent, e.reports.pending)
		e.reports.pending = nil
		a.tasks.Spawn(ctx, func() func() {
			err := a.source.ReportFloatingIPs(ctx, e.ID, sent)
			return func() {
				if err != nil {
					a.log.Warn("cannot report the status of floating IPs; trying again", "router", e.ID, "error", err)
				}
				a.queue.reported(e, sent, err)
			}
		})
	}
}

func (q *queue) reported(e *entry, sent statuses, err error) {
	e.reports.Finish(err)
	for id, status := range sent {
		if err != nil && e.reports.pending[id] == "" {
			e.reports.add(id, status)
		}
		if err != nil || status != model.FloatingIPDown {
			continue
		}
		// A floating IP that has moved between two routers here must not be left with the old one's word.
		for _, other := range q.Entries {
			if current := other.reports.current[id]; current != "" {
				other.reports.add(id, current)
			}
		}
	}
}
