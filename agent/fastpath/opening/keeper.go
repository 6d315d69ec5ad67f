// Package opening is the agents' part in the connections that open in the fast path. It says for how long they may,
// hands them over to conntrack, and imports what conntrack has, so that no answer is taken for a first datagram.
package opening

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"sync"
	"time"

	"shunt/agent/linux/conntrack"
	"shunt/agent/linux/sysctl"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/loader"
)

const (
	roundInterval = time.Second / 4
	// silenceLimit is how long after a round connections still open.
	silenceLimit = time.Second
	// settingsInterval is how often the kernel's settings are read.
	settingsInterval = 2 * time.Second
	// roomPercent is how much of conntrack's table opened connections may fill. Beyond it they go to OVS, where the
	// limits on zones apply.
	roomPercent = 70
)

// Keeper looks after the table of one set of programs. Its methods may be called from any goroutine.
type Keeper struct {
	programs *loader.FastPath
	log      *slog.Logger
	flows    flowWatch
	// findings has that of flows, and under the hybrid firewall that of netfilter.
	findings []*finding
	stop     func()

	// work is held while connections are written, into conntrack or into the table.
	work     sync.Mutex
	handOver loader.HandOver
	terms    loader.Terms
	capacity int
	readAt   time.Time

	mu sync.Mutex
	// settled has the zones whose inputs all have their hooks. zones has all.
	settled map[model.Zone]Tracked
	zones   map[model.Zone]bool
	// veto is the caller's reason why nothing may open. failure and importFailure are those of the last attempts.
	veto                   string
	failure, importFailure error
	// released says that conntrack has been given every connection since opening was stopped for a reason.
	released bool
}

// Tracked has the addresses of a network's stateful ports, by the zones in which conntrack has their connections.
type Tracked map[model.Zone][]netip.Prefix

// Start begins to look after the table, and fills in the terms that the kernel decides. Nothing opens in a zone until it
// is Settled.
func Start(programs *loader.FastPath, terms loader.Terms, switchd *ovs.Switchd, log *slog.Logger) (*Keeper, error) {
	table, err := programs.Connections()
	if err != nil {
		return nil, err
	}
	k := &Keeper{
		programs: programs, log: log, flows: flowWatch{switchd: switchd},
		handOver: loader.HandOver{Connections: table}, terms: terms,
		settled: map[model.Zone]Tracked{}, zones: map[model.Zone]bool{},
	}
	if err := k.setTerms(0); err != nil {
		table.Close()
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	k.findings = []*finding{&k.flows.finding}
	if terms.Hybrid {
		rules := &netfilterWatch{}
		k.findings = append(k.findings, &rules.finding)
		running.Go(func() { repeat(ctx, watchInterval, func(time.Duration) { rules.check(ctx) }) })
	}
	running.Go(func() { repeat(ctx, roundInterval, k.round) })
	running.Go(func() { repeat(ctx, roundInterval, func(time.Duration) { k.importZones(ctx) }) })
	running.Go(func() { repeat(ctx, watchInterval, func(time.Duration) { k.flows.check(ctx) }) })
	k.stop = func() {
		cancel()
		running.Wait()
	}
	return k, nil
}

// repeat calls step at once and then at intervals, with the time since it last did.
func repeat(ctx context.Context, interval time.Duration, step func(elapsed time.Duration)) {
	for ticks, last := time.Tick(interval), time.Now(); ctx.Err() == nil; {
		now := time.Now()
		step(now.Sub(last))
		last = now
		select {
		case <-ctx.Done():
		case <-ticks:
		}
	}
}

// Close stops connections from opening, and gives conntrack those that are open.
func (k *Keeper) Close() error {
	k.stop()
	defer k.handOver.Close()
	k.handOver.OpenFor(0)
	return k.ReleaseAll()
}

// Table returns the table, for reading.
func (k *Keeper) Table() *loader.Connections { return k.handOver.Connections }

// Settle says that all inputs of a zone have their hooks. own has the stateful ports among them.
func (k *Keeper) Settle(zone model.Zone, own Tracked) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.settled[zone], k.zones[zone] = own, true
}

// Unsettle comes before a zone gets another input. Nothing opens there until it is settled again.
func (k *Keeper) Unsettle(zone model.Zone) {
	k.mu.Lock()
	defer k.mu.Unlock()
	delete(k.settled, zone)
	k.handOver.Distrust(zone)
}

// Release comes before a zone loses an input, whose packets would get no hints. It unsettles the zone, and gives
// conntrack its connections.
func (k *Keeper) Release(zone model.Zone) error {
	k.Unsettle(zone)
	return k.release(func(z model.Zone) bool { return z == zone })
}

// ReleaseAll is Release for every zone.
func (k *Keeper) ReleaseAll() error {
	k.mu.Lock()
	clear(k.settled)
	k.mu.Unlock()
	return k.release(func(model.Zone) bool { return true })
}

func (k *Keeper) release(picked func(model.Zone) bool) error {
	k.work.Lock()
	defer k.work.Unlock()
	if err := k.handOver.Release(picked); err != nil {
		return fmt.Errorf("hand open connections over to conntrack: %w", err)
	}
	return nil
}

// Veto gives the reason why no connection may open, or takes it back if that is empty.
func (k *Keeper) Veto(reason string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.veto = reason
}

// Reason says why no connection opens, if none does.
func (k *Keeper) Reason() string {
	k.mu.Lock()
	defer k.mu.Unlock()
	if err := cmp.Or(k.failure, k.importFailure); err != nil {
		return err.Error()
	}
	return k.obstruction()
}

// obstruction is a reason that does not pass by itself.
func (k *Keeper) obstruction() string {
	reason := k.veto
	for _, f := range k.findings {
		reason = cmp.Or(reason, f.reason())
	}
	return reason
}

// Opening reports whether connections open now, in every zone that is settled.
func (k *Keeper) Opening() bool { return k.handOver.IsOpening() && len(k.untrusted()) == 0 }

func (k *Keeper) round(elapsed time.Duration) {
	k.mu.Lock()
	obstructed, untracked := k.obstruction() != "", k.handOver.Untracked(maps.Keys(k.zones))
	// Connections that cannot take their paths are better off with leases of their own.
	release, dormant := obstructed && !k.released, obstructed && k.released
	k.mu.Unlock()

	k.work.Lock()
	k.handOver.SetDormant(dormant)
	err := k.setTerms(untracked)
	if err == nil && !obstructed {
		limit := silenceLimit
		for _, f := range k.findings {
			limit = min(limit, f.cleanFor())
		}
		k.handOver.OpenFor(limit)
	} else {
		k.handOver.OpenFor(0)
	}
	if err == nil && release {
		err = k.handOver.Release(func(model.Zone) bool { return true })
	} else if err == nil {
		err = k.handOver.Round(elapsed)
	}
	k.work.Unlock()

	k.mu.Lock()
	defer k.mu.Unlock()
	if err != nil && k.failure == nil {
		k.log.Warn("cannot hand connections over to conntrack; trying again", "error", err)
	}
	k.failure, k.released = err, obstructed && (k.released || err == nil)
}

// setTerms lets each zone have as many connections that conntrack lacks as there is room left. One that is greedy
// thus gets half of it.
func (k *Keeper) setTerms(untracked int) error {
	if time.Since(k.readAt) > settingsInterval {
		timeouts, timeoutsErr := conntrack.ReadTimeouts()
		capacity, capacityErr := conntrack.Capacity()
		ports, portsErr := sysctl.Get("net/ipv4/ip_local_port_range")
		if portsErr == nil {
			_, portsErr = fmt.Sscan(ports, &k.terms.FirstPort, &k.terms.LastPort)
		}
		if err := errors.Join(timeoutsErr, capacityErr, portsErr); err != nil {
			return fmt.Errorf("read conntrack's settings: %w", err)
		}
		k.terms.Timeouts, k.handOver.Timeouts, k.capacity, k.readAt = timeouts, timeouts, capacity, time.Now()
	}
	count, err := conntrack.Count()
	if err != nil {
		return err
	}
	k.terms.Quota = min(k.capacity*roomPercent/100, k.handOver.Capacity()*roomPercent/100) - count - untracked
	k.handOver.SetTerms(k.terms)
	return nil
}
