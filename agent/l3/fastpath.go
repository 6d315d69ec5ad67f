package l3

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"strings"
	"sync"
	"time"

	"shunt/agent/admin"
	"shunt/agent/host"
	"shunt/agent/model"
	"shunt/loader"
	"shunt/maps"
)

// tickInterval is how often the agent shows a sign of life, looks for new maps and expires reset connections.
const tickInterval = time.Second

// accelerator lets the L2 agent's fast path stand in for routers. It is safe for concurrent use, as long as each
// router has one worker at a time.
type accelerator struct {
	settings model.FastPathSettings
	node     *host.Node
	log      *slog.Logger
	maps     *loader.Routers

	mu sync.Mutex
	// inCharge says that the maps hold this agent's entries. An earlier agent's serve until a router is first touched.
	inCharge bool
	// absence says why no router is accelerated, if none is.
	absence string
	routers map[model.RouterID]admin.Acceleration
}

func newAccelerator(settings model.FastPathSettings, node *host.Node, log *slog.Logger) *accelerator {
	f := &accelerator{
		settings: settings, node: node, log: log,
		maps: loader.NewRouters(settings.PinPath), routers: map[model.RouterID]admin.Acceleration{},
	}
	if !settings.Enabled {
		f.absence = "acceleration is not configured"
	}
	return f
}

func (f *accelerator) close() { f.maps.Close() }

func (f *accelerator) run(ctx context.Context) error {
	if !f.settings.Enabled {
		return nil
	}
	for ticks := time.Tick(tickInterval); ; {
		select {
		case <-ctx.Done():
			return nil
		case <-ticks:
		}
		f.mu.Lock()
		if f.inCharge {
			f.refresh()
		}
		f.mu.Unlock()
		f.expireResets()
	}
}

// refresh needs the lock.
func (f *accelerator) refresh() {
	mode, err := f.maps.Refresh()
	absence := mode.Reason()
	if errors.Is(err, loader.ErrNotLoaded) {
		absence = fmt.Sprintf("%v; that takes Shunt's L2 agent, with acceleration on", err)
	} else if err != nil {
		absence = err.Error()
	}
	if absence != f.absence && absence != "" {
		f.log.Warn("routed traffic stays in its namespaces", "reason", absence)
	}
	f.absence = absence
}

func (f *accelerator) expireResets() {
	byRouter, err := f.maps.Resets()
	for id, resets := range byRouter {
		connections := make([]host.TCPConnection, len(resets))
		for i, reset := range resets {
			connections[i] = host.TCPConnection{Source: reset.In.Source, Destination: reset.In.Destination}
		}
		if expireErr := f.node.ExpireConnections(id, connections); !errors.Is(expireErr, fs.ErrNotExist) {
			err = errors.Join(err, expireErr)
		}
	}
	if err != nil {
		f.log.Warn("reset connections stay in conntrack until they time out", "error", err)
	}
}

// suspend ends a router's leases. It comes before the router's namespace is changed.
func (f *accelerator) suspend(id model.RouterID) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.inCharge {
		f.takeCharge()
	}
	delete(f.routers, id)
	return f.maps.Suspend(id)
}

// takeCharge ends whatever an earlier agent has left running. It needs the lock.
func (f *accelerator) takeCharge() {
	f.inCharge = true
	err := loader.SuspendOtherBuild(f.settings.PinPath)
	if f.settings.Enabled {
		f.refresh()
	} else {
		err = errors.Join(err, loader.UnloadRouters(f.settings.PinPath))
	}
	if err != nil {
		f.log.Warn("cannot remove an earlier agent's routers from the fast path; they fall idle within a minute", "error", err)
	}
}

// remove comes before a router is taken off the node.
func (f *accelerator) remove(id model.RouterID) error {
	return errors.Join(f.suspend(id), f.maps.Remove(id))
}

// resume follows the work on a router's namespace. It accelerates the router unless the outcome forbids that.
func (f *accelerator) resume(done outcome) error {
	if !f.settings.Enabled {
		return nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	router, status := done.plan.Router, accelerationOf(done)
	if status == f.routers[router.ID] && !done.Changed {
		return nil
	}
	if !status.Accelerated {
		f.routers[router.ID] = status
		return f.maps.Remove(router.ID)
	}
	if err := f.maps.Add(router, done.Untuned == nil); err != nil {
		status = admin.Acceleration{Reason: err.Error()}
	}
	f.routers[router.ID] = status
	return nil
}

func accelerationOf(done outcome) admin.Acceleration {
	switch {
	case done.err != nil:
		return admin.Acceleration{Reason: "the router has failed"}
	// A distributed router's local part routes whichever node is primary, and the fast path stands in for no other.
	case done.backup && !done.plan.Router.Distributed:
		return admin.Acceleration{Reason: "this node is not its primary"}
	case done.Foreign != "":
		return admin.Acceleration{Reason: "its namespace has rules of another owner: " + done.Foreign}
	}
	var limits []string
	if done.Untuned != nil {
		limits = append(limits, fmt.Sprintf("TCP stays slow: %v", done.Untuned))
	}
	for _, floating := range done.plan.Router.FloatingIPs {
		if maps.RateLimited(floating.Limits) {
			limits = append(limits, fmt.Sprintf("floating IP %s stays slow: it has a rate limit", floating.Address))
		} else if floating.Placement == model.PlacedCentrally {
			limits = append(limits, fmt.Sprintf("floating IP %s stays slow: it is in the router's central part", floating.Address))
		}
	}
	if reason := maps.SlowSNAT(done.plan.Router); reason != "" {
		limits = append(limits, "SNAT and port forwarding stay slow: "+reason)
	}
	return admin.Acceleration{Accelerated: true, Reason: strings.Join(limits, "; ")}
}

func (f *accelerator) status(id model.RouterID) admin.Acceleration {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.absence != "" && f.inCharge && f.settings.Enabled {
		f.refresh() // The L2 agent may have loaded the programs since the last tick.
	}
	status := f.routers[id]
	if f.absence != "" {
		status = admin.Acceleration{Reason: f.absence}
	}
	tally := f.maps.Tally(id)
	status.Hits, status.Misses = tally.Hits, tally.Misses
	return status
}
