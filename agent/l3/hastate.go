package l3

import (
	"sync"
	"time"

	"shunt/agent/fastpath"
	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/agent/set"
)

// primaries knows the HA routers of which this node is primary. Its lock is held while the fast path is told of a
// router, so that a worker cannot put back one that has become backup since it began.
type primaries struct {
	sync.Mutex
	of set.Of[model.RouterID]
}

// haState is a router's HA state, as the loop knows it.
type haState struct {
	state, reported model.HAState
	// reportAt is when state is to be reported, if it differs from reported.
	reportAt time.Time
}

// hearHAState is called by a router's watch. It waits for no worker.
func (a *Agent) hearHAState(id model.RouterID, state model.HAState) {
	a.primaries.Lock()
	a.primaries.of.Put(id, state == model.HAPrimary)
	if state != model.HAPrimary {
		if err := a.fast.Suspend(id); err != nil {
			a.log.Warn("cannot withdraw a backup from the fast path; its flows end with their leases", "router", id, "error", err)
		}
	}
	a.primaries.Unlock()
	a.tasks.Do(func() {
		if state != model.HANone {
			a.log.Info("the router's HA state is "+string(state), "router", id)
		}
		if e := a.queue.Entries[id]; e != nil {
			e.setHAState(state, time.Now().Add(a.config.Settings.HA.AdvertInterval))
		}
	})
}

// setHAState notes a new state. A promotion is reported only if it lasts until confirmed: the server moves the router's
// ports to each node that claims it, and does not move them back when that node gives way again.
func (e *entry) setHAState(state model.HAState, confirmed time.Time) {
	e.ha.state, e.ha.reportAt = state, time.Time{}
	if state == model.HAPrimary && e.ha.reported == model.HABackup {
		e.ha.reportAt = confirmed
	}
	if state != model.HANone {
		e.Requeue()
	}
}

func (a *Agent) reportHAStates(now time.Time) {
	for _, e := range a.queue.Entries {
		if s := &e.ha; s.state != s.reported && !s.reportAt.After(now) {
			s.reported = s.state
			a.source.SetHAState(e.ID, s.state)
		}
	}
}

// resume hands a router whose namespaces have been seen to back to the fast path.
func (a *Agent) resume(done outcome) error {
	a.primaries.Lock()
	defer a.primaries.Unlock()
	if e := done.plan.HA(); e != nil {
		done.backup = e.State != model.HAPrimary || !a.primaries.of.Has(done.plan.Router.ID)
	}
	var inSNAT policy.Router
	if done.plan.SNAT != nil {
		inSNAT = done.plan.SNAT.Policy
	}
	return a.fast.Resume(fastpath.Router{
		Router: done.plan.Router, Verdict: verdictOn(done), Selective: done.plan.Selective, Changed: done.Changed,
		Meters: done.Meters, MetersInSNAT: done.MetersInSNAT, Policy: done.plan.Policy, PolicyInSNAT: inSNAT,
		SNAT: hasSNATNamespace(done.plan.Router) && slowSNATNamespace(done) == "",
	})
}
