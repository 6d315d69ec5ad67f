package l3

import (
	"slices"
	"time"

	"shunt/agent/l3/apply"
	"shunt/agent/l3/plan"
	"shunt/agent/model"
	"shunt/agent/reconcile"
)

// maxChunk is how many routers are fetched in one call. The first are being built while the rest are fetched.
const maxChunk = 16

// queue knows what is to be done for each router, and in which order.
type queue struct {
	*reconcile.Queue[model.RouterID, model.Router, *entry]
}

// entry is all that is known about one router.
type entry struct {
	reconcile.Item[model.RouterID, model.Router]
	namespace *apply.Router
	built     outcome
	reports   reports
	ha        haState
	vpn       vpnWatch
}

func newQueue() *queue {
	return &queue{reconcile.NewQueue(maxChunk, func() *entry { return new(entry) })}
}

func (e *entry) uses(networks []model.NetworkID) bool {
	if e.Want == nil {
		// A router that is being fetched may turn out to, and its data may predate the change.
		return e.Fetching()
	}
	return (e.Want.Gateway != nil && slices.Contains(networks, e.Want.Gateway.Network)) ||
		slices.ContainsFunc(e.Want.Interfaces, func(p model.RouterPort) bool { return slices.Contains(networks, p.Network) })
}

func (q *queue) hear(notice model.RouterNotice) {
	for _, id := range notice.Removed {
		q.Removed(id, notice.Request)
	}
	for _, id := range notice.Changed {
		q.Changed(id, notice.Request)
	}
	for id, e := range q.Entries {
		if len(notice.Networks) > 0 && e.uses(notice.Networks) {
			q.Changed(id, notice.Request)
		}
	}
}

func (q *queue) recheckAll() {
	for _, e := range q.Entries {
		e.Recheck = e.checkable()
	}
}

// recheckDevices has the routers checked that have lost one of the named devices, or wait for it to be wired.
func (q *queue) recheckDevices(lost map[string]bool) {
	isLost := func(ns *plan.Namespace) bool {
		return slices.ContainsFunc(ns.Devices, func(d plan.Device) bool { return lost[d.Name] })
	}
	for _, e := range q.Entries {
		if e.checkable() && slices.ContainsFunc(e.built.plan.Namespaces(), isLost) {
			e.Recheck = true
		}
		// A worker may have looked at the port just before it changed.
		if e.Want != nil && e.Want.VRRP != nil && (e.Working || e.waitsForHAPort()) {
			if _, changed := lost[e.Want.VRRP.Device()]; changed {
				e.Requeue()
			}
		}
	}
}

func (e *entry) waitsForHAPort() bool {
	return e.checkable() && e.built.plan.HA() != nil && e.built.plan.HA().Waiting()
}

// checkable reports whether the router has been built, and is the agent's to repair.
func (e *entry) checkable() bool { return e.built.plan != nil && e.built.refusal == nil }

func (q *queue) counts() model.RouterCounts {
	var counts model.RouterCounts
	for _, e := range q.Entries {
		if built := e.built.plan; built != nil {
			counts.Routers++
			counts.Interfaces += len(built.Router.Interfaces)
			counts.FloatingIPs += len(built.FloatingIPs)
			if built.Router.Gateway != nil {
				counts.Gateways++
			}
		}
	}
	return counts
}

func (q *queue) nextRetry(now time.Time) time.Time {
	next := q.NextRetry(now)
	for _, e := range q.Entries {
		next = reconcile.EarliestAfter(now, next, e.reports.At, e.ha.reportAt, e.vpn.at, e.vpn.report.At)
	}
	return next
}
