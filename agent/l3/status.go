package l3

import (
	"cmp"
	"fmt"
	"slices"

	"shunt/agent/admin"
	"shunt/agent/l3/plan"
	"shunt/agent/model"
	"shunt/agent/set"
)

// inSync leaves out reports: they change nothing on the node.
func (a *Agent) inSync() bool {
	behind, _ := a.queue.Backlog()
	return behind == 0 && a.listing.Idle() && a.sweeping.Idle()
}

func (a *Agent) status() admin.RoutingStatus {
	status := admin.RoutingStatus{Routers: []admin.Router{}}
	status.Sync = admin.Sync{InSync: a.inSync(), Revision: a.applied}
	a.noteWaiting(&status.Sync)
	failure := cmp.Or(a.listing.Err, a.sweeping.Err)
	for _, id := range set.Sorted(a.queue.Entries) {
		e := a.queue.Entries[id]
		if err := cmp.Or(e.Work.Err, e.Fetch.Err, e.reports.Err); err != nil && failure == nil {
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

func (a *Agent) noteWaiting(sync *admin.Sync) {
	label := func(id model.RouterID) string {
		if want := a.queue.Entries[id].Want; want != nil {
			return model.Label(id, want.Name)
		}
		return string(id)
	}
	outdated, unbuilt := a.queue.Unsettled()
	sync.Await(!a.listing.Idle(), "the source to list the node's routers")
	admin.AwaitEach(sync, "the source to answer for router %s", outdated, label)
	admin.AwaitEach(sync, "router %s to be brought up to date", unbuilt, label)
	sync.Await(!a.sweeping.Idle(), "the removal of what no router needs")
}

// Acceleration sums up all routers. It may be called from any goroutine.
func (a *Agent) Acceleration() admin.Acceleration { return a.fast.Total() }

func (a *Agent) routerStatus(e *entry) (status admin.Router, present bool) {
	status = admin.Router{ID: e.ID, State: admin.RouterUp}
	switch built := e.built; {
	case built.refusal != nil:
		status.State, status.Error = admin.RouterRefused, built.refusal.Error()
	case built.err != nil:
		status.State, status.Error = admin.RouterFailed, built.err.Error()
	case built.plan != nil:
	case e.AsOf == 0 || (e.Want != nil && !e.Settled()):
		status.State = admin.RouterWaiting
	default:
		return status, false
	}
	if e.Want != nil {
		status.Name = e.Want.Name
	}
	if e.built.plan != nil {
		describe(&status, e.built.plan)
	}
	status.VPNConnections = e.vpnConnections()
	status.Acceleration = a.fast.Status(e.ID)
	return status, true
}

func describe(status *admin.Router, built *plan.Plan) {
	r := built.Router
	status.Interfaces, status.Gateway, status.FloatingIPs = len(r.Interfaces), r.Gateway != nil, len(built.FloatingIPs)
	status.Distributed, status.Central, status.Warnings = r.Distributed, built.SNAT != nil, built.Warnings
	status.FirewallGroups = describeFirewalls(r, status.State)
	status.RouterServices = describeServices(built)
	if e := built.HA(); e != nil {
		status.HAState = e.State
		if e.Waiting() {
			status.Warnings = append(slices.Clone(built.Warnings), "keepalived is not started until the L2 agent has wired the HA port")
		}
	}
}
