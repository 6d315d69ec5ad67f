// Package l2 is the L2 agent's reconcile loop: it makes the node's OVS bridges carry what a Source describes.
//
// One goroutine owns all state. Whatever happens, an update, a plugged port, a restart of OVS or a timer, only marks
// things dirty; reconcile then writes the difference.
package l2

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"golang.org/x/sync/errgroup"

	"shunt/agent/admin"
	"shunt/agent/fastpath"
	"shunt/agent/l2/zones"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/ovs/vswitch"
	"shunt/flows"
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
	options  Options
	settings model.SwitchSettings
	log      *slog.Logger
	source   Source
	board    statusBoard
	// inquiries carries requests for the wiring to the loop.
	inquiries chan chan<- admin.Wiring
	watchdog  *admin.Watchdog
	metrics   *admin.SwitchMetrics

	db      *ovs.DB
	switchd *ovs.Switchd
	// switchdGone is closed when ovs-vswitchd exits, and nil while there is none to watch.
	switchdGone <-chan struct{}

	desired desiredState
	dirty   dirtyState
	// started says that the source has had its first event.
	started bool
	// lastError is what the last pass failed with.
	lastError string
	// working says that the current pass has found something to write.
	working  bool
	requests requestLog

	compiler    flows.Integration
	integration *bridge
	// tunnel is nil on a node without tunnels.
	tunnel   *bridge
	physical map[string]*bridge
	// outer lists the tunnel bridge and the physical ones.
	outer []*bridge

	// devices has the integration bridge's interfaces by name.
	devices      map[string]vswitch.Interface
	ports        map[model.PortID]*port
	groupUsers   index[model.GroupID, *port]
	setUsers     index[model.AddressSetID, *port]
	conjunctions flows.ConjunctionIDs
	// failed has the ports that could not be wired, and awaited those that lack an answer or a port number.
	failed, awaited set[*port]

	networks     map[networkKey]*network
	networksByID index[model.NetworkID, *network]
	segmentOwner map[model.Segment]*network
	vlans        vlanPool
	tunnels      tunnelState

	qos    qosExtension
	trunks trunks

	hybrid      hybridFirewall
	revocations revocations
	fast        *fastpath.Switch
	guards      zones.Guards
	// flusher is nil without a firewall.
	flusher *zones.Flusher
}

// New returns an agent that has not touched the node yet.
func New(options Options, source Source) *Agent {
	a := &Agent{
		options:      options,
		settings:     options.Switch,
		log:          options.Log,
		source:       source,
		inquiries:    make(chan chan<- admin.Wiring),
		watchdog:     admin.NewWatchdog(options.StallTimeout),
		db:           ovs.NewDB(options.Switch.OVS),
		switchd:      ovs.NewSwitchd(options.Switch.OVS),
		desired:      newDesiredState(),
		compiler:     integrationCompiler(options.Switch),
		devices:      map[string]vswitch.Interface{},
		ports:        map[model.PortID]*port{},
		networks:     map[networkKey]*network{},
		segmentOwner: map[model.Segment]*network{},
		tunnels:      newTunnelState(),
		revocations:  newRevocations(),
	}
	a.qos.agent, a.trunks.agent = a, a
	a.declareBridges()
	a.guards = zones.NewGuards(a.settings, a.db, a.switchd, a.log)
	if a.settings.Firewall != model.NoFirewall {
		a.flusher = zones.NewFlusher(a.switchd.Conntrack(a.integration.name, a.settings.OVS.Datapath))
	}
	a.fast = a.newFastPath()
	var fill func() []admin.MapFill
	if options.FastPath.Enabled {
		fill = a.mapFill
	}
	a.metrics = admin.NewSwitchMetrics(a.Status, fill)
	a.board.setObstacle(errStarting)
	return a
}

// Run keeps the bridges in step with the source until ctx ends. It leaves them forwarding.
func (a *Agent) Run(ctx context.Context) error {
	defer a.db.Close()
	defer a.fast.Close()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return a.loop(ctx, group) })
	return group.Wait()
}

// Alive returns nil unless the agent's loop is stuck. An outage of Open vSwitch or of the source does not count: a
// restart would not mend it. It may be called from any goroutine, and never blocks.
func (a *Agent) Alive() error { return a.watchdog.Err() }

// Health returns nil unless the loop is stuck, or a daemon of Open vSwitch is dead or hung. While it fails, no port
// should be bound to the node. It may be called from any goroutine, and never blocks.
func (a *Agent) Health() error { return cmp.Or(a.Alive(), a.switchd.Err(), a.db.Err()) }

func (a *Agent) loop(ctx context.Context, group *errgroup.Group) error {
	updates := make(chan model.SwitchUpdate, maxBatch)
	drift := time.NewTicker(driftInterval)
	defer drift.Stop()
	backOff := minRetry
	var retry <-chan time.Time
	for {
		start := time.Now()
		written, err := a.reconcile(ctx)
		if ctx.Err() != nil {
			return nil
		}
		if !a.started && errors.Is(err, errNoBridge) {
			return err
		}
		// The source may reach its server over a physical bridge, so it starts only once they have all been tried.
		first := !a.started && written
		a.describePorts()
		a.report(written, first)
		if first {
			group.Go(func() error { return a.runSource(ctx, updates) })
			group.Go(func() error { return a.guards.Run(ctx) })
		}
		if written {
			a.revocations.start(ctx, group, a.switchd)
			a.commitFastPath(ctx)
		}
		a.recordPass(time.Since(start), written, err)
		a.publish(err)

		switch {
		case err == nil && len(a.failed) == 0:
			retry, backOff = nil, minRetry
		case retry == nil:
			retry, backOff = time.After(backOff), min(2*backOff, maxRetry)
		}
		select {
		case <-ctx.Done():
			return nil
		case update := <-updates:
			a.board.markBusy()
			a.accept(update)
			for range len(updates) {
				a.accept(<-updates)
			}
		case <-a.watchdog.Feed():
		case answer := <-a.inquiries:
			answer <- a.wiring()
		case <-a.db.Changed():
		case <-a.switchdGone:
			a.log.Warn("ovs-vswitchd has gone; its flows will be written again when it is back")
			a.switchdGone = nil
			a.invalidateBridges()
		case err := <-a.revocations.done:
			a.finishRevocation(err)
		case <-drift.C:
			a.checkDrift(ctx)
			a.pruneHolders(ctx)
			a.hybrid.surveyDue = true
			a.qos.checkDrift()
			a.fast.CheckDrift()
		case <-a.fast.Ticks():
			a.fast.Tick()
		case <-a.fastPathUnfinished(written):
		case <-retry:
			retry = nil
			a.dirty.ports.addAll(a.failed)
		}
	}
}

func (a *Agent) runSource(ctx context.Context, updates chan<- model.SwitchUpdate) error {
	if err := a.source.Run(ctx, updates); err != nil && ctx.Err() == nil {
		return fmt.Errorf("%s source: %w", a.source.Status().Kind, err)
	}
	return nil
}
