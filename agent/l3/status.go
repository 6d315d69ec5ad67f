package l3

import (
	"cmp"
	"fmt"
	"slices"

	"shunt/agent/admin"
	"shunt/agent/l3/plan"
	"shunt/agent/set"
)

// inSync leaves out reports: they change nothing on the node.
func (a *Agent) inSync() bool {
	for _, e := range a.queue.entries {
		if !e.settled() {
			return false
		}
	}
	return a.listing.idle() && a.sweeping.idle()
}

func (a *Agent) status() admin.RoutingStatus {
	status := admin.RoutingStatus{Routers: []admin.Router{}}
	status.Sync = admin.Sync{InSync: a.inSync(), Revision: a.applied}
	failure := cmp.Or(a.listing.err, a.sweeping.err)
	for _, id := range set.Sorted(a.queue.entries) {
		e := a.queue.entries[id]
		if err := cmp.Or(e.work.err, e.fetch.err, e.reports.err); err != nil && failure == nil {
			failure = fmt.Errorf("router %s: %w", id, err)
		}
		if router, present := a.routerStatus(e); present {
			status.Routers = append(status.Routers, router)
		}
	}
	if failure != nil {
		status.Sync.Error = failure.Error()
	}
	return status
}

func (a *Agent) routerStatus(e *entry) (status admin.Router, present bool) {
	status = admin.Router{ID: e.id, State: admin.RouterUp}
	switch built := e.built; {
	case built.refusal != nil:
		status.State, status.Error = admin.RouterRefused, built.refusal.Error()
	case built.err != nil:
		status.State, status.Error = admin.RouterFailed, built.err.Error()
	case built.plan != nil:
	case e.asOf == 0 || (e.want != nil && !e.settled()):
		status.State = admin.RouterWaiting
	default:
		return status, false
	}
	if e.built.plan != nil {
		describe(&status, e.built.plan)
	}
	status.Acceleration = a.fast.Status(e.id)
	return status, true
}

func describe(status *admin.Router, built *plan.Plan) {
	r := built.Router
	status.Interfaces, status.Gateway, status.FloatingIPs = len(r.Interfaces), r.Gateway != nil, len(built.FloatingIPs)
	status.Distributed, status.Central, status.Warnings = r.Distributed, built.SNAT != nil, built.Warnings
	if e := built.HA(); e != nil {
		status.HAState = e.State
		if e.Waiting() {
			status.Warnings = append(slices.Clone(built.Warnings), "keepalived is not started until the L2 agent has wired the HA port")
		}
	}
}
