package fastpath

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"shunt/agent/admin"
	"shunt/agent/fastpath/lifetime"
	"shunt/agent/fastpath/opening"
	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/loader"
)

// statusRefresh lets one look at the pins serve for all the routers of a status.
const statusRefresh = 10 * time.Millisecond

// Router is a router whose namespaces have been seen to.
type Router struct {
	*model.Router
	// Verdict is that of all the router's features.
	Verdict model.Verdict
	// SNAT says that the SNAT namespace of a distributed router is here, and may be accelerated too.
	SNAT bool
	// Selective says that its rules may treat the connections between two addresses differently.
	Selective bool
	// Meters are the metering labels in its own namespace, and MetersInSNAT those in the other.
	Meters, MetersInSNAT []model.Meter
	// Policy and PolicyInSNAT are what the programs have to respect of the rules there.
	Policy, PolicyInSNAT policy.Router
	// Changed says that the namespace has been written to, which ends the router's leases.
	Changed bool
}

// Routers lets the L2 agent's fast path stand in for routers. It is safe for concurrent use, as long as each
// router has one worker at a time.
type Routers struct {
	settings model.FastPathSettings
	log      *slog.Logger
	maps     *loader.Routers

	mu sync.Mutex
	// inCharge says that the maps hold this agent's entries. An earlier agent's serve until a router is first touched.
	inCharge bool
	// absence says why no router is accelerated, if none is.
	absence     string
	refreshedAt time.Time
	verdicts    map[model.RouterID]model.Verdict
}

// NewRouters returns a Routers that has not touched the maps yet.
func NewRouters(settings model.FastPathSettings, log *slog.Logger) *Routers {
	r := &Routers{
		settings: settings, log: log,
		maps: loader.NewRouters(settings.PinPath), verdicts: map[model.RouterID]model.Verdict{},
	}
	if !settings.Enabled {
		r.absence = "acceleration is not configured"
	}
	return r
}

// Close leaves the entries in force for a minute, which carries them through a restart.
func (r *Routers) Close() {
	if err := r.maps.Close(); err != nil {
		r.log.Error("some routed connections still depend on the fast path", "error", errors.Join(err, errHandOverByHand))
	}
}

// Run follows the pinned maps and serves the programs until ctx ends.
func (r *Routers) Run(ctx context.Context) error {
	if !r.settings.Enabled {
		return nil
	}
	var group errgroup.Group
	group.Go(func() error { return r.keepAlive(ctx) })
	group.Go(func() error { opening.KeepRouters(ctx, r.maps, r.log); return nil })
	lifetime.NewKeeper(lifetime.Routers, r.settings.PinPath, r.log).Run(ctx)
	return group.Wait()
}

func (r *Routers) keepAlive(ctx context.Context) error {
	for ticks := time.Tick(tickInterval); ; {
		select {
		case <-ctx.Done():
			return nil
		case <-ticks:
		}
		r.mu.Lock()
		if r.inCharge {
			r.refresh()
		}
		r.mu.Unlock()
	}
}

// refresh needs the lock.
func (r *Routers) refresh() {
	mode, err := r.maps.Refresh()
	r.refreshedAt = time.Now()
	for id, reason := range r.maps.Dropped() {
		r.verdicts[id] = model.StaySlow(reason.Error())
	}
	absence := mode.Reason()
	if errors.Is(err, loader.ErrNotLoaded) {
		absence = fmt.Sprintf("%v; that takes Shunt's L2 agent, with acceleration on", err)
	} else if err != nil {
		absence = err.Error()
	}
	if absence != r.absence && absence != "" {
		r.log.Warn("routed traffic stays in its namespaces", "reason", absence)
	}
	r.absence = absence
}

// Suspend ends a router's leases. It comes before the router's namespace is changed.
func (r *Routers) Suspend(id model.RouterID) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.inCharge {
		r.takeCharge()
	}
	delete(r.verdicts, id)
	return errors.Join(r.maps.Suspend(id), r.maps.Suspend(id.SNATPart()))
}

// takeCharge ends whatever an earlier agent has left running. It needs the lock.
func (r *Routers) takeCharge() {
	r.inCharge = true
	if !r.settings.Enabled {
		defer lifetime.NewKeeper(lifetime.Routers, r.settings.PinPath, r.log).Finish()
	}
	err := loader.SuspendOtherBuild(r.settings.PinPath)
	if r.settings.Enabled {
		r.refresh()
	} else {
		err = errors.Join(err, loader.UnloadRouters(r.settings.PinPath))
	}
	if err != nil {
		r.log.Warn("cannot remove an earlier agent's routers from the fast path; they fall idle within a minute", "error", err)
	}
}

// Remove comes before a router is taken off the node.
func (r *Routers) Remove(id model.RouterID) error {
	return errors.Join(r.Suspend(id), r.withdraw(id))
}

func (r *Routers) withdraw(id model.RouterID) error {
	return errors.Join(r.maps.Remove(id), r.maps.Remove(id.SNATPart()))
}

// Forget follows that.
func (r *Routers) Forget(id model.RouterID) error { return r.maps.Forget(id) }

// Resume follows the work on a router's namespace. It accelerates the router if its verdict grants that.
func (r *Routers) Resume(router Router) error {
	if !r.settings.Enabled {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	sameMeters := r.maps.HasMeters(router.ID, router.Meters) && (!router.SNAT || r.maps.HasMeters(router.ID.SNATPart(), router.MetersInSNAT))
	if known, ok := r.verdicts[router.ID]; ok && known == router.Verdict && !router.Changed && sameMeters {
		return errors.Join(r.maps.CheckHooks(router.ID), r.maps.CheckHooks(router.ID.SNATPart()))
	}
	r.verdicts[router.ID] = router.Verdict
	if !router.Verdict.Granted() {
		return r.withdraw(router.ID)
	}
	if err := r.maps.Add(loader.Router{Router: router.Router, Meters: router.Meters, Policy: router.Policy, Selective: router.Selective}); err != nil {
		r.verdicts[router.ID] = model.StaySlow(err.Error())
	}
	if !router.SNAT {
		return r.maps.Remove(router.ID.SNATPart())
	}
	// Nothing opens through it, since a local port's way there leads through a second router.
	if err := r.maps.Add(loader.Router{Router: router.SNATPart(), Meters: router.MetersInSNAT, Policy: router.PolicyInSNAT, Selective: true}); err != nil {
		r.verdicts[router.ID] = model.Unanimous(r.verdicts[router.ID], model.AccelerateExcept("its SNAT namespace stays slow: "+err.Error()))
	}
	return nil
}

// Status returns what status shows of a router's acceleration.
func (r *Routers) Status(id model.RouterID) admin.Acceleration {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.absence != "" && r.inCharge && r.settings.Enabled && time.Since(r.refreshedAt) > statusRefresh {
		r.refresh() // The L2 agent may have loaded the programs since the last tick.
	}
	status := admin.Acceleration{Reason: r.absence}
	if verdict, known := r.verdicts[id]; known && r.absence == "" {
		if reason := r.maps.NotOpening(id); reason != nil {
			verdict = model.Unanimous(verdict, model.AccelerateExcept(fmt.Sprintf("new connections stay slow: %v", reason)))
		}
		if reason := cmp.Or(r.maps.NotWatched(id), r.maps.NotWatched(id.SNATPart())); reason != nil {
			verdict = model.Unanimous(verdict, model.AccelerateExcept(fmt.Sprintf("SNAT and port forwarding stay slow: %v", reason)))
		}
		if reason := cmp.Or(r.maps.NotLimited(id), r.maps.NotLimited(id.SNATPart())); reason != nil {
			verdict = model.Unanimous(verdict, model.AccelerateExcept(fmt.Sprintf("addresses with a rate limit stay slow: %v", reason)))
		}
		status = Acceleration(verdict)
	}
	own, snat := r.maps.Tally(id), r.maps.Tally(id.SNATPart())
	status.Hits, status.Misses = own.Hits+snat.Hits, own.Misses+snat.Misses
	return status
}
