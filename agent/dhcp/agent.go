// Package dhcp is the DHCP agent's loop: it follows a source of networks, and has the servers of each built, changed and
// removed.
package dhcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"shunt/agent/admin"
	"shunt/agent/dhcp/apply"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/reconcile"
)

// Source is where networks come from. All methods but Run are called from several goroutines at once, and may be
// called as soon as Run is.
type Source interface {
	// Run sends notices until ctx ends. The agent takes each at once. It syncs in full at start without being told.
	Run(ctx context.Context, notices chan<- model.DHCPNotice) error
	// NetworkIDs lists the networks that are scheduled to this node.
	NetworkIDs(ctx context.Context) ([]model.NetworkID, error)
	// Network returns nil for one that is not to be served here, which the agent then removes. An error removes nothing.
	// One network is asked for only once at a time.
	Network(ctx context.Context, id model.NetworkID) (*model.DHCPNetwork, error)
	// SetReady is given all of a network's ports that would get their answers now, again and again. It does not block.
	SetReady(model.NetworkID, []model.DHCPPort)
	Status() model.SourceStatus
}

// Config is what an Agent is made from.
type Config struct {
	Settings model.DHCPSettings
	// Warnings are repeated in status.
	Warnings []string
	Log      *slog.Logger
	// StallTimeout is how long the loop may be busy before Alive fails. Zero stands for the default.
	StallTimeout time.Duration
}

// Agent is the DHCP agent.
type Agent struct {
	config   Config
	log      *slog.Logger
	source   Source
	node     *apply.Node
	watchdog *admin.Watchdog
	metrics  *admin.DHCPMetrics
	// caughtUp says that each network of the first sync has been built, or has failed to be.
	caughtUp atomic.Bool
	tasks    *reconcile.Loop

	// The rest belongs to the loop.
	queue   *reconcile.Queue[model.NetworkID, model.DHCPNetwork, *entry]
	fetcher reconcile.Fetcher[model.NetworkID, model.DHCPNetwork, *entry]
	listing reconcile.Task
	listed  bool
	// revision is the newest that the source has named, and applied the newest that was wholly in force.
	revision, applied uint64
	workers           int
}

// entry is all that is known about one network.
type entry struct {
	reconcile.Item[model.NetworkID, model.DHCPNetwork]
	network *apply.Network
	built   outcome
	// distrusted has the next job read the iptables rules too. With thousands of networks, that is too dear for each repair.
	distrusted bool
}

// maxFetches is generous because most fetches are answered from the source's cache, and must not wait for the others.
const maxFetches = 16

// New returns an agent that has not touched the node yet.
func New(config Config, source Source) (*Agent, error) {
	a := &Agent{
		config: config, log: config.Log, source: source, watchdog: admin.NewWatchdog(config.StallTimeout), tasks: reconcile.NewLoop(),
		queue: reconcile.NewQueue(1, func() *entry { return new(entry) }), listing: reconcile.Task{Due: true},
	}
	a.queue.SerialFetches = true
	a.fetcher.Queue, a.fetcher.Loop, a.fetcher.Fetch, a.fetcher.Max = a.queue, a.tasks, a.fetch, maxFetches
	a.metrics = admin.NewDHCPMetrics(a.Status)
	var err error
	a.node, err = apply.NewNode(&a.config.Settings, ovs.NewDB(config.Settings.OVS), config.Log)
	return a, err
}

// Run follows the source until ctx ends. The servers go on without it.
func (a *Agent) Run(ctx context.Context) error {
	defer a.node.DB.Close()
	notices := make(chan model.DHCPNotice)
	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() error { return a.source.Run(groupCtx, notices) })
	group.Go(func() error { return a.loop(groupCtx, notices) })
	err := group.Wait()
	a.tasks.Wait()
	if ctx.Err() != nil {
		return nil
	}
	return err
}

// Alive returns nil unless the agent's loop is stuck. It may be called from any goroutine, and never blocks.
func (a *Agent) Alive() error { return a.watchdog.Err() }

// Ready returns nil while the agent would serve a new network. One network that fails, or a change that is under way,
// does not count against it. It may be called from any goroutine, and never waits for the loop.
func (a *Agent) Ready() error {
	err := cmp.Or(a.Alive(), a.node.Hung(), a.source.Status().Err())
	if err == nil && !a.caughtUp.Load() {
		return errors.New("the first sync has not finished")
	}
	return err
}

// Metrics returns the agent's metrics, to be registered once.
func (a *Agent) Metrics() *admin.DHCPMetrics { return a.metrics }

func (a *Agent) loop(ctx context.Context, notices <-chan model.DHCPNotice) (err error) {
	defer a.tasks.Stop()
	repairs := time.Tick(model.MaxRepairInterval)
	// time.Tick of zero never fires.
	daemonChecks := time.Tick(a.config.Settings.Daemons.CheckInterval)
	for err == nil {
		now := time.Now()
		a.dispatch(ctx, now)
		var due <-chan time.Time
		if at := reconcile.EarliestAfter(now, a.queue.NextRetry(now), a.listing.At); !at.IsZero() {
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
				err = a.checkDaemons() // A repair would start a dead daemon again before anyone had seen it dead.
			}
			for _, e := range a.queue.Entries {
				e.Recheck = e.checkable()
			}
		case <-a.node.DB.Changed():
			a.checkDevices(a.node.ChangedDevices())
		case <-daemonChecks:
			err = a.checkDaemons()
		case <-due:
		case <-a.watchdog.Feed():
		}
	}
	return err
}

func (a *Agent) hear(notice model.DHCPNotice) {
	a.revision = max(a.revision, notice.Revision)
	for _, id := range notice.Changed {
		a.queue.Changed(id, notice.Request)
	}
	if notice.FullSync {
		a.listing.Due, a.listing.Retry = true, reconcile.Retry{}
	}
}

// dispatch starts every task that is due and has room.
func (a *Agent) dispatch(ctx context.Context, now time.Time) {
	a.startListing(ctx, now)
	if a.listed {
		a.fetcher.Start(ctx, now)
	}
	a.startWorkers(ctx, now)
	if !a.listing.Running {
		a.queue.Prune(func(*entry) bool { return true })
	}
	behind, untried := a.queue.Backlog()
	a.metrics.SetQueueDepth(behind)
	if a.listed && untried == 0 {
		a.caughtUp.Store(true)
	}
	if behind == 0 && a.listing.Idle() {
		a.applied = a.revision
	}
}

// startListing begins a full sync. The source is also asked about each network that the node has and that it has not
// listed, and only that answer removes one.
func (a *Agent) startListing(ctx context.Context, now time.Time) {
	if !a.listing.Start(now) {
		return
	}
	a.tasks.Spawn(ctx, func() func() {
		ids, err := a.source.NetworkIDs(ctx)
		present, errPresent := a.node.Networks()
		return func() {
			if err = errors.Join(err, errPresent); err != nil {
				a.log.Warn("cannot list this node's networks; they stay as they are", "error", err)
				a.listing.Finish(fmt.Errorf("list networks: %w", err))
				return
			}
			a.listing.Finish(nil)
			// What was fetched while the source was listing may be older than what that has taught it.
			a.queue.Listed(append(ids, present...), a.queue.Now())
			a.listed = true
			for _, e := range a.queue.Entries {
				e.distrusted = true
			}
		}
	})
}

func (a *Agent) fetch(ctx context.Context, ids []model.NetworkID) (map[model.NetworkID]*model.DHCPNetwork, error) {
	network, err := a.source.Network(ctx, ids[0])
	if err != nil && ctx.Err() == nil {
		a.log.Warn("cannot fetch a network; it stays as it is", "network", ids[0], "error", err)
	}
	return map[model.NetworkID]*model.DHCPNetwork{ids[0]: network}, err
}

// checkable reports whether the network has been built, and is the agent's to repair.
func (e *entry) checkable() bool { return e.built.plan != nil && e.built.refusal == nil }

func (a *Agent) checkDevices(changed map[string]bool) {
	for _, e := range a.queue.Entries {
		if !e.checkable() {
			continue
		}
		for _, server := range e.built.plan.Servers {
			if lost, ok := changed[server.Device]; lost {
				e.Recheck = true
			} else if ok && !e.Working {
				a.reportReady(e)
			}
		}
	}
}

func (a *Agent) checkDaemons() error {
	for _, e := range a.queue.Entries {
		if e.Working || e.Dirty || !e.checkable() {
			continue
		}
		for _, service := range apply.DeadDaemons(e.built.plan) {
			if a.config.Settings.Daemons.ExitOnDeath {
				return fmt.Errorf("%s of network %s has died, and check_child_processes_action is exit", service, e.ID)
			}
			a.log.Error("a daemon has died; starting it again", "network", e.ID, "daemon", service)
			e.Recheck = true
		}
	}
	return nil
}
