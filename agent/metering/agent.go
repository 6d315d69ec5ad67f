// Package metering is the metering agent's loop: it gives routers their labels' rules, reads what those have counted,
// and has that reported.
package metering

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"shunt/agent/admin"
	"shunt/agent/linux/iptables"
	"shunt/agent/metering/ledger"
	"shunt/agent/model"
	"shunt/agent/reconcile"
	"shunt/loader"
)

// Source is where labels come from.
type Source interface {
	// Run calls changed whenever Routers may have another answer, until ctx ends. changed does not block.
	Run(ctx context.Context, changed func()) error
	// Routers returns at least the node's routers that have labels, and the revision of that answer. Distributed routers
	// that are on the node only for its guests may be left out unless distributed is set.
	Routers(ctx context.Context, distributed bool) (routers []model.MeteredRouter, revision uint64, err error)
	Status() model.SourceStatus
}

// Notifier is where reports go.
type Notifier interface {
	// Run keeps its connection until ctx ends.
	Run(ctx context.Context)
	// Notify returns once the report is safe with its receiver. After a failure it is given the same report again.
	Notify(ctx context.Context, usage model.Usage) error
}

// Config is what an Agent is made from.
type Config struct {
	Settings model.MeteringSettings
	// PinPath is where the fast path has its counters, if the node has one.
	PinPath string
	// Warnings are repeated in status.
	Warnings []string
	Log      *slog.Logger
	// StallTimeout is how long the loop may be busy before Alive fails. Zero stands for the default.
	StallTimeout time.Duration
}

const (
	// tickInterval is how often the agent looks for namespaces that have come or gone.
	tickInterval = time.Second
	// arrivalPause spaces the calls that new namespaces cause. Each has the server read all labels of the cloud.
	arrivalPause = 5 * time.Second
	// stopTimeout bounds the last reading and the last report.
	stopTimeout = 10 * time.Second
)

// Agent is the metering agent.
type Agent struct {
	config   Config
	log      *slog.Logger
	source   Source
	notifier Notifier
	watchdog *admin.Watchdog
	metrics  *admin.MeteringMetrics
	tasks    *reconcile.Loop
	status   atomic.Pointer[admin.MeteringStatus]
	caughtUp atomic.Bool
	// sent is how many reports of the outbox have been delivered, and are yet to be taken out of it.
	sent atomic.Int64

	// The rest belongs to the loop.
	node   node
	ledger *ledger.Ledger
	// unsaved says why the ledger's file is out of date. Nothing is reported meanwhile, or a restart would repeat it.
	unsaved error
	// fast is nil until there is a fast path, and fastErr says why its counters cannot be used.
	fast    *loader.MeterCounts
	fastErr error
	// known says that the source has answered. No rule is changed before.
	known             bool
	revision          uint64
	fetching, sending reconcile.Task
	fetchedAt         time.Time
	// arrived says that a namespace has appeared since the last call to the source began.
	arrived bool
}

// New returns an agent that has not touched the node yet.
func New(config Config, source Source, notifier Notifier) (*Agent, error) {
	if err := iptables.Probe([]model.Family{model.IPv4}); err != nil {
		return nil, err
	}
	book, err := loadLedger(config.Settings.LedgerPath)
	if errors.Is(err, errDamaged) {
		config.Log.Error("what was counted and not yet reported is lost", "error", err)
	} else if err != nil {
		return nil, err
	}
	a := &Agent{
		config: config, log: config.Log, source: source, notifier: notifier, ledger: book, tasks: reconcile.NewLoop(),
		watchdog: admin.NewWatchdog(config.StallTimeout), node: node{namespaces: map[string]*namespace{}},
	}
	a.fetching.Due, a.sending.Due = true, len(book.Outbox) > 0
	a.metrics = admin.NewMeteringMetrics(a.Status)
	a.publish()
	return a, nil
}

// Run follows the source until ctx ends, and then reports what has been counted. The rules stay, and go on counting.
func (a *Agent) Run(ctx context.Context) error {
	defer a.node.close()
	defer a.closeFastPath()
	// The notifier outlasts the loop.
	lasting, stop := context.WithCancel(context.WithoutCancel(ctx))
	var notifying errgroup.Group
	notifying.Go(func() error { a.notifier.Run(lasting); return nil })

	changes := make(chan struct{}, 1)
	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() error {
		return a.source.Run(groupCtx, func() {
			select {
			case changes <- struct{}{}:
			default:
			}
		})
	})
	group.Go(func() error { a.loop(groupCtx, changes); return nil })
	err := group.Wait()
	a.tasks.Wait()
	a.finish(lasting)
	stop()
	return errors.Join(err, notifying.Wait())
}

func (a *Agent) loop(ctx context.Context, changes <-chan struct{}) {
	defer a.tasks.Stop()
	settings := a.config.Settings
	ticks, measures, syncs := time.Tick(tickInterval), time.Tick(settings.MeasureInterval), time.Tick(settings.SyncInterval)
	for measuring := true; ; {
		a.work(ctx, measuring)
		measuring = false
		select {
		case <-ctx.Done():
			return
		case <-changes:
			a.fetching.Due, a.fetching.Retry = true, reconcile.Retry{}
		case <-syncs:
			a.fetching.Due = true
		case call := <-a.tasks.Calls():
			call()
		case <-measures:
			measuring = true
		case <-ticks:
		case <-a.watchdog.Feed():
		}
	}
}

// work does all that is due.
func (a *Agent) work(ctx context.Context, measuring bool) {
	now := time.Now()
	a.arrived = a.node.scan() || a.arrived
	if a.arrived && now.Sub(a.fetchedAt) >= arrivalPause {
		a.fetching.Due = true
	}
	a.startFetch(ctx, now)
	opened := a.followFastPath()
	a.pass(ctx, measuring || opened, a.known)
	// Reports are closed at a measurement: the one that is nearest to their time. They grow while the last ones wait.
	settings := a.config.Settings
	if measuring && len(a.ledger.Outbox) == 0 && now.Sub(a.ledger.ClosedAt) >= settings.ReportInterval-settings.MeasureInterval/2 {
		a.closeReports()
	}
	a.startSending(ctx, now)
	a.publish()
}

func (a *Agent) startFetch(ctx context.Context, now time.Time) {
	if !a.fetching.Start(now) {
		return
	}
	distributed := a.node.distributed
	a.arrived, a.fetchedAt = false, now
	a.tasks.Spawn(ctx, func() func() {
		routers, revision, err := a.source.Routers(ctx, distributed)
		return func() {
			if err != nil {
				// The source logs that it has no connection.
				if a.source.Status().Connected {
					a.log.Warn("cannot fetch the labels; they stay as they are", "error", err)
				}
				a.fetching.Finish(fmt.Errorf("fetch the labels: %w", err))
				return
			}
			a.fetching.Finish(nil)
			a.known, a.revision = true, revision
			a.node.want(a.config.wanted(routers))
		}
	})
}

// Alive returns nil unless the agent's loop is stuck. It may be called from any goroutine, and never blocks.
func (a *Agent) Alive() error { return a.watchdog.Err() }
