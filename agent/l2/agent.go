// Package l2 is the L2 agent's reconcile loop: it makes the node's OVS bridges carry what a Source describes.
//
// One goroutine owns all state. Whatever happens, an update, a plugged port, a restart of OVS or a timer, only notes
// a change. A pass then observes, plans, suspends the fast path of the ports that change, and applies. A barrier
// follows, after which those ports resume and are reported.
package l2

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"shunt/agent/admin"
	"shunt/agent/backoff"
	"shunt/agent/fastpath"
	"shunt/agent/l2/apply"
	"shunt/agent/l2/drops"
	"shunt/agent/l2/events"
	"shunt/agent/l2/plan"
	"shunt/agent/l2/punt"
	"shunt/agent/l2/state"
	"shunt/agent/l2/zones"
	"shunt/agent/model"
	"shunt/agent/netlog"
)

// Source says what the node should carry.
type Source interface {
	// Run sends updates until ctx ends. An error stops the agent.
	Run(ctx context.Context, updates chan<- model.SwitchUpdate) error
	// Notify never blocks. Its first call comes before Run.
	Notify(model.SwitchEvent)
	// Status may be called from any goroutine at any time.
	Status() model.SourceStatus
}

// Options configures an Agent.
type Options struct {
	Switch   model.SwitchSettings
	FastPath model.FastPathSettings
	// Extensions are the features beyond switching. They keep state, so each list serves one agent.
	Extensions []plan.Extension
	// NetworkLog is needed with the extension log, unless the agent only makes a dry run.
	NetworkLog netlog.Output
	// Warnings are repeated in the status.
	Warnings []string
	Log      *slog.Logger
	// StallTimeout is how long the loop may be busy before Alive fails. Zero stands for the default.
	StallTimeout time.Duration
}

const (
	// driftInterval is how often the bridges are checked for flows that someone removed.
	driftInterval = 10 * time.Second
	minRetry      = 100 * time.Millisecond
	maxRetry      = 5 * time.Second
	// maxBatch is how many updates may queue up during one pass, to be applied together in the next.
	maxBatch = 256
)

// Agent is the L2 agent.
type Agent struct {
	options Options
	log     *slog.Logger
	source  Source

	state  *state.State
	plan   *plan.Plan
	node   *apply.Node
	fast   *fastpath.Switch
	guards zones.Guards
	drops  *drops.Counter
	// events plans what hub gets.
	events *events.Extension
	hub    *events.Hub
	// punts is nil unless an extension gets packets.
	punts    *punt.Channel
	barriers barriers
	reports  reports
	requests requestLog

	status   sharedStatus
	watchdog *admin.Watchdog
	metrics  *admin.SwitchMetrics
	// inquiries carries requests for the wiring to the loop.
	inquiries chan chan<- admin.Wiring
	// lastError is what the last pass failed with, and working says that the current one has something to write.
	lastError string
	working   bool
}

// New returns an agent that has not touched the node yet.
func New(options Options, source Source) *Agent { return newAgent(options, source, false) }

func newAgent(options Options, source Source, dry bool) *Agent {
	options.Switch.Hint = fastpath.HintFor(options.Switch, options.FastPath)
	punts := punt.NewChannel(options.Extensions, options.Log)
	if punts != nil {
		options.Extensions = slices.Concat([]plan.Extension{punts.Extension()}, options.Extensions)
	}
	counter, hub := drops.NewCounter(options.Log), events.NewHub(options.Switch.NetworkLog, options.NetworkLog, options.Log)
	reporting := events.NewExtension(hub)
	options.Extensions = slices.Concat(options.Extensions, []plan.Extension{drops.Extension{Counter: counter}, reporting})
	a := &Agent{
		drops: counter, events: reporting, hub: hub,
		punts: punts, options: options, log: options.Log, source: source, state: state.New(options.Switch), barriers: newBarriers(),
		watchdog: admin.NewWatchdog(options.StallTimeout), inquiries: make(chan chan<- admin.Wiring),
	}
	a.plan = plan.New(a.state, options.Extensions)
	a.node = apply.New(a.state, a.plan, options.Extensions, dry, a.log)
	a.guards = zones.NewGuards(options.Switch, a.node.DB, a.node.Switchd, a.log)
	a.fast = fastpath.NewSwitch(fastpath.SwitchConfig{
		Settings: options.Switch, FastPath: options.FastPath, DB: a.node.DB, Switchd: a.node.Switchd, Log: a.log, Dry: dry,
		Opened: hub.Opened,
	})
	a.drops.ReadFrom(a.node.Switchd, options.Switch.OVS.IntegrationBridge, a.dropSources())
	var fill func() []admin.MapFill
	if options.FastPath.Enabled {
		fill = a.mapFill
	}
	a.metrics = admin.NewSwitchMetrics(a.StatusWithDrops, fill)
	a.reports = reports{state: a.state, plan: a.plan, status: &a.status, metrics: a.metrics, log: a.log, ports: map[model.PortID]*portReport{}}
	a.status.setUnready(errStarting)
	return a
}

// Run keeps the bridges in step with the source until ctx ends. It leaves them forwarding.
func (a *Agent) Run(ctx context.Context) error {
	defer a.node.DB.Close()
	// The fast path has last reports to make when it is closed.
	defer a.startEvents()()
	defer a.fast.Close()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return a.drops.Run(ctx) })
	group.Go(func() error { return a.loop(ctx, group) })
	return group.Wait()
}

func (a *Agent) loop(ctx context.Context, group *errgroup.Group) error {
	updates := make(chan model.SwitchUpdate, maxBatch)
	drift := time.NewTicker(driftInterval)
	defer drift.Stop()
	delays := backoff.Backoff{Min: minRetry, Max: maxRetry}
	var retry <-chan time.Time
	defer a.node.LeaveShields(ctx)
	for {
		start := time.Now()
		written, err := a.pass(ctx)
		if ctx.Err() != nil {
			return nil
		}
		if !a.reports.started && errors.Is(err, apply.ErrNoBridge) {
			return err
		}
		// The source may reach its server over a physical bridge, so it starts only once they have all been tried.
		first := !a.reports.started && written
		a.describePorts()
		if first || a.reports.started {
			a.report(written, first)
		}
		if first {
			group.Go(func() error { return a.runSource(ctx, updates) })
			group.Go(func() error { return a.guards.Run(ctx) })
			group.Go(func() error { return a.runPunts(ctx) })
		}
		var unfinished <-chan time.Time
		if written {
			a.barriers.start(ctx, group, a.node.Switchd)
			a.fast.SetCookies(a.node.Cookies())
			a.events.TakeInterests(a.fast.SetInterest)
			a.fast.Commit(ctx, a.state.Synced, fastpath.Barriers{Finished: a.barriers.finished, Horizon: a.barriers.horizon()})
			a.events.Written(a.barriers.finished, a.barriers.horizon())
			if a.fast.Unfinished() || len(a.state.Untaken()) > 0 {
				unfinished = time.After(0)
			}
		}
		a.publish(time.Since(start), written, err)

		switch {
		case err == nil && len(a.plan.Failed()) == 0:
			retry = nil
			delays.Reset()
		case retry == nil:
			retry = time.After(delays.Next())
		}
		select {
		case <-ctx.Done():
			return nil
		case update := <-updates:
			a.status.markBusy()
			a.accept(update)
			for range len(updates) {
				a.accept(<-updates)
			}
		case <-a.watchdog.Feed():
		case answer := <-a.inquiries:
			answer <- a.wiring()
		case <-a.node.DB.Changed():
		case <-a.hub.Changed():
		case <-a.node.Gone():
			a.log.Warn("ovs-vswitchd has gone; its flows will be written again when it is back")
			a.status.markBusy()
			a.node.LostSwitchd()
		case err := <-a.barriers.done:
			if err != nil {
				a.log.Warn("cannot wait for revalidation; trying again", "error", err)
			}
			a.reports.recheck(a.barriers.finish(err))
		case <-drift.C:
			a.node.CheckDrift(ctx)
			a.fast.CheckDrift()
		case <-a.fast.Ticks():
			a.fast.Tick(ctx)
		case <-unfinished:
		case <-retry:
			retry = nil
			a.plan.Retry()
		}
	}
}

// accept takes in an update from the source.
func (a *Agent) accept(update model.SwitchUpdate) {
	if update.Synced && !a.state.Synced {
		a.log.Info("the source has answered for every port", "ports", len(a.state.Ports))
	}
	a.state.Accept(update)
	a.status.setNames(a.state.Names)
	a.hub.SetNames(a.state.Names)
	a.requests.unwritten.Add(update.Requests...)
	for id := range update.Ports {
		a.reports.repeat(id)
	}
}

// report tells the source what the pass has made of its ports.
func (a *Agent) report(written, first bool) {
	event := a.reports.event(written, func(p plan.Outcome) (revoking, held bool) { return a.barriers.has(p.ID), a.node.Holds(p) })
	if first {
		event.Capabilities = new(a.state.System.Capabilities)
	}
	if first || len(event.Ports)+len(event.Replugged)+len(event.Trunks) > 0 {
		a.source.Notify(event)
	}
}

func (a *Agent) runPunts(ctx context.Context) error {
	if a.punts != nil {
		a.punts.Run(ctx, a.node.Switchd, a.options.Switch.OVS.IntegrationBridge)
	}
	return nil
}

func (a *Agent) runSource(ctx context.Context, updates chan<- model.SwitchUpdate) error {
	if err := a.source.Run(ctx, updates); err != nil && ctx.Err() == nil {
		return fmt.Errorf("%s source: %w", a.source.Status().Kind, err)
	}
	return nil
}
