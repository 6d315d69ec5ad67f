// Package l3 is the L3 agent's loop: it follows a source of routers, and has each built, changed and removed.
package l3

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"shunt/agent/admin"
	"shunt/agent/fastpath"
	"shunt/agent/l3/apply"
	"shunt/agent/l3/plan"
	"shunt/agent/model"
	"shunt/agent/netlog"
	"shunt/agent/ovs"
	"shunt/agent/reconcile"
)

// Source is where routers come from. model.RouterNotice documents the methods.
type Source interface {
	Run(ctx context.Context, notices chan<- model.RouterNotice) error
	RouterIDs(ctx context.Context) ([]model.RouterID, error)
	Routers(ctx context.Context, ids []model.RouterID) ([]*model.Router, error)
	ReportFloatingIPs(ctx context.Context, router model.RouterID, statuses map[model.FloatingIPID]model.FloatingIPStatus) error
	ReportVPN(ctx context.Context, router model.RouterID, states []model.VPNState) error
	SetHAState(model.RouterID, model.HAState)
	SetOutcome(model.RouterOutcome)
	ResetHAPorts(ctx context.Context) error
	SetCounts(model.RouterCounts)
	Status() model.SourceStatus
}

// Config is what an Agent is made from.
type Config struct {
	Settings model.RouterSettings
	FastPath model.FastPathSettings
	// Extensions are the features that routers have beyond routing and floating IPs.
	Extensions []plan.Extension
	// NetworkLog takes what the routers' rules log. It is needed if Settings has one, unless the agent only makes a dry run.
	NetworkLog *netlog.RouterLog
	// Warnings are repeated in status.
	Warnings []string
	Log      *slog.Logger
	// StallTimeout is how long the loop may be busy before Alive fails. Zero stands for the default.
	StallTimeout time.Duration
}

func (c *Config) compiler() plan.Compiler {
	return plan.Compiler{Settings: &c.Settings, Accelerated: c.FastPath.Enabled, Extensions: c.Extensions}
}

// Agent is the L3 agent.
type Agent struct {
	config   Config
	log      *slog.Logger
	source   Source
	node     *apply.Node
	fast     *fastpath.Routers
	watchdog *admin.Watchdog
	metrics  *admin.RoutingMetrics
	// remetered has the routers whose metering has changed since a worker last began to read it.
	remetered sync.Map
	// caughtUp says that each router of the first sync has been built, or has failed to be.
	caughtUp  atomic.Bool
	primaries primaries
	tasks     *reconcile.Loop

	// The rest belongs to the loop.
	queue   *queue
	fetcher reconcile.Fetcher[model.RouterID, model.Router, *entry]
	// revision is the newest that the source has named, and applied the newest that was wholly in force.
	revision, applied uint64
	listing, sweeping reconcile.Task
	// listedAt is when the last full sync began.
	listedAt reconcile.Tick
	// bare says that the node had no router when the agent started, and that the source is yet to be told.
	bare    bool
	workers int
	// vpnChecks counts the routers whose strongSwan is being asked.
	vpnChecks int
	counts    model.RouterCounts
	fatal     error
}

// Workers mostly wait, for iptables and for Open vSwitch, so there are more of them than processors.
var maxWorkers = min(32, 4*runtime.GOMAXPROCS(0))

// New returns an agent that has not touched the node yet.
func New(config Config, source Source) (*Agent, error) {
	node, err := apply.NewNode(config.compiler(), ovs.NewDB(config.Settings.OVS), config.Log)
	if err != nil {
		return nil, err
	}
	present, err := node.Routers()
	if err != nil {
		return nil, err
	}
	a := &Agent{
		config: config, log: config.Log, source: source, node: node, fast: fastpath.NewRouters(config.FastPath, config.Log),
		tasks: reconcile.NewLoop(), watchdog: admin.NewWatchdog(config.StallTimeout),
		queue: newQueue(), listing: reconcile.Task{Due: true}, bare: len(present) == 0,
	}
	a.fetcher.Queue, a.fetcher.Loop, a.fetcher.Fetch, a.fetcher.Max = a.queue.Queue, a.tasks, a.fetch, maxFetches
	node.OnHAState(a.hearHAState)
	if config.NetworkLog != nil {
		node.LogTo(config.NetworkLog)
	}
	if config.FastPath.Enabled {
		node.OnMetering(a.hearMetering)
	}
	a.metrics = admin.NewRoutingMetrics(a.Status)
	return a, nil
}

// Run follows the source until ctx ends. The routers and their daemons stay, unless cleanup_on_shutdown is set.
func (a *Agent) Run(ctx context.Context) error {
	defer a.node.Close()
	defer a.fast.Close()
	notices := make(chan model.RouterNotice)
	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() error { return a.source.Run(groupCtx, notices) })
	group.Go(func() error { return a.loop(groupCtx, notices) })
	group.Go(func() error { return a.fast.Run(groupCtx) })
	group.Go(func() error { return a.runNetworkLog(groupCtx) })
	err := group.Wait()
	a.tasks.Wait()
	if ctx.Err() == nil {
		return err
	}
	if a.config.Settings.CleanupOnShutdown {
		return a.removeAll(context.WithoutCancel(ctx))
	}
	return nil
}

// Alive returns nil unless the agent's loop is stuck. An outage of Open vSwitch or of the source does not count: a
// restart would not mend it. It may be called from any goroutine, and never blocks.
func (a *Agent) Alive() error { return a.watchdog.Err() }

func (a *Agent) loop(ctx context.Context, notices <-chan model.RouterNotice) error {
	defer a.tasks.Stop()
	// time.Tick of zero never fires.
	repairs := time.Tick(a.config.Settings.SyncInterval)
	daemonChecks := time.Tick(a.config.Settings.Daemons.CheckInterval)
	for a.fatal == nil {
		now := time.Now()
		a.dispatch(ctx, now)
		var due <-chan time.Time
		if at := reconcile.EarliestAfter(now, a.queue.nextRetry(now), a.listing.At, a.sweeping.At); !at.IsZero() {
			due = time.After(time.Until(at))
		}
		select {
		case <-ctx.Done():
			return nil
		case notice := <-notices:
			a.hear(notice)
		case call := <-a.tasks.Calls():
			call()
		case <-repairs:
			if daemonChecks != nil {
				a.checkDaemons() // A repair would start a dead daemon again before anyone had seen it dead.
			}
			a.queue.recheckAll()
		case <-a.node.PortsChanged():
			a.queue.recheckDevices(a.node.ChangedDevices())
		case <-daemonChecks:
			a.checkDaemons()
		case <-due:
		case <-a.watchdog.Feed():
		}
	}
	return a.fatal
}

func (a *Agent) hear(notice model.RouterNotice) {
	a.revision = max(a.revision, notice.Revision)
	a.queue.hear(notice)
	if notice.FullSync {
		a.listing.Due, a.listing.Retry = true, reconcile.Retry{}
	}
}

// dispatch starts every task that is due and has room.
func (a *Agent) dispatch(ctx context.Context, now time.Time) {
	a.startListing(ctx, now)
	a.startFetches(ctx, now)
	a.startSweep(ctx, now)
	a.startWorkers(ctx, now)
	a.startReports(ctx, now)
	a.reportHAStates(now)
	a.watchVPNs(ctx, now)
	if !a.listing.Running && a.sweeping.Idle() {
		a.queue.Prune(func(e *entry) bool { return e.vpn.report.Idle() && e.reports.Idle() })
	}
	a.recordProgress()
	if a.inSync() {
		a.applied = a.revision
	}
	if counts := a.queue.counts(); counts != a.counts {
		a.counts = counts
		a.source.SetCounts(counts)
	}
}

// Status may be called from any goroutine.
func (a *Agent) Status() admin.RoutingStatus {
	answer := make(chan admin.RoutingStatus, 1)
	var status admin.RoutingStatus
	if a.tasks.Do(func() { answer <- a.status() }) {
		status = <-answer
	}
	if err := a.node.Hung(); err != nil {
		status.Sync.InSync, status.Sync.Error = false, err.Error()
	}
	status.NetworkLog = a.networkLogStatus(status.Routers)
	status.Host, status.Source, status.Warnings = a.config.Settings.Host, a.source.Status(), a.config.Warnings
	return status
}

func (a *Agent) checkDaemons() {
	for _, e := range a.queue.Entries {
		if e.Working || e.Dirty || !e.checkable() {
			continue
		}
		// check_child_processes_action does not apply to strongSwan, which the stock agent does not watch.
		if a.node.DeadIPsec(e.built.plan) {
			a.log.Error("strongSwan has died; starting it again", "router", e.ID)
			e.Recheck = true
		}
		for _, service := range apply.DeadDaemons(e.built.plan) {
			if a.config.Settings.Daemons.ExitOnDeath {
				a.fatal = fmt.Errorf("%s of router %s has died, and check_child_processes_action is exit", service, e.ID)
				return
			}
			a.log.Error("a daemon has died; starting it again", "router", e.ID, "daemon", service)
			e.Recheck = true
		}
	}
}

func (a *Agent) removeAll(ctx context.Context) error {
	var errs []error
	for id, e := range a.queue.Entries {
		if e.built.refusal == nil && e.namespace != nil {
			if outcome := a.work(ctx, job{id: id, namespace: e.namespace, previous: e.built.plan}); outcome.err != nil {
				errs = append(errs, fmt.Errorf("remove router %s: %w", id, outcome.err))
			}
		}
	}
	return errors.Join(errs...)
}
