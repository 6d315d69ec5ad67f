package zones

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/set"
)

// How full a table is, in percent, when a Guard acts.
const (
	// From limitAt, the zones that hold the most are limited, until the table is down to liftAt.
	limitAt, liftAt = 80, 70
	// From evictAt, they lose connections until it is down to evictTo. A table gets that far if a flood has outrun the
	// Guard, or if the zone cannot be limited.
	evictAt, evictTo = 90, 75
)

const (
	// recountAfter is how long a count of the zones serves while the table does not grow.
	recountAfter = 30 * time.Second
	// failurePause keeps a table that cannot be read from being asked all the time.
	failurePause = time.Second
	// liftTimeout bounds the lifting of limits when the agent stops.
	liftTimeout = 2 * time.Second
)

// table is a connection table that zones share.
type table interface {
	// usage is cheap.
	usage(ctx context.Context) (count, capacity int, err error)
	// count returns how many connections the zones hold. Zone 0 stands for all that are not the firewall's.
	count(ctx context.Context, total int) (map[model.Zone]int, error)
	// evict deletes connections of a zone that holds so many, to bring it down to keep.
	evict(ctx context.Context, zone model.Zone, holds, keep int) error
}

// Guard keeps any one zone from filling a connection table, which would stop the new connections of all. While the table
// has room it only reads how full it is.
type Guard struct {
	table    table
	interval time.Duration
	// limiter is nil if the table is not that of OVS's datapath.
	limiter *limiter
	log     *slog.Logger

	// counted and countedAt say how many connections the table had when its zones were last counted.
	counted   int
	countedAt time.Time

	mu sync.Mutex
	// greedy has the zones that hold more than their share, with how many. It is replaced, never changed.
	greedy   map[model.Zone]int
	capacity int
	err      error
}

// Guards are the guards of a node's tables.
type Guards []*Guard

// NewGuards returns a Guard for each table in which the firewall has zones.
func NewGuards(settings model.SwitchSettings, db *ovs.DB, switchd *ovs.Switchd, log *slog.Logger) (guards Guards) {
	if !settings.HasFirewall() {
		return nil
	}
	datapath := switchd.Conntrack(settings.OVS.IntegrationBridge, settings.OVS.Datapath)
	limits := &limiter{switchd: switchd, datapath: datapath, configured: settings.MaxConnections}
	hybrid, inKernel := settings.Firewall == model.HybridFirewall, settings.OVS.Datapath == model.KernelDatapath
	if !inKernel {
		userspace := userspaceTable{datapath: datapath, db: db, bridge: settings.OVS.IntegrationBridge}
		guards = append(guards, &Guard{table: userspace, interval: time.Second, limiter: limits, log: log})
		limits = nil
	}
	if inKernel || hybrid {
		// The kernel's table is small, and fills fast.
		guards = append(guards, &Guard{table: kernelTable{vlans: inKernel, ports: hybrid}, interval: time.Second / 4, limiter: limits, log: log})
	}
	return guards
}

// Run guards the tables until ctx ends, and then lifts its limits, which no other agent would. It returns nil: a
// failure shows in the status.
func (guards Guards) Run(ctx context.Context) error {
	var running sync.WaitGroup
	for _, g := range guards {
		running.Go(func() { g.run(ctx) })
	}
	running.Wait()
	return nil
}

func (g *Guard) run(ctx context.Context) {
	for {
		pause, err := g.interval, g.check(ctx)
		if ctx.Err() == nil {
			g.setErr(err)
		}
		if err != nil && g.greedy == nil {
			pause = failurePause
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), liftTimeout)
			err := g.limiter.lift(ctx, nil)
			cancel()
			if err != nil {
				g.log.Warn("a network's connections stay limited; ovs-appctl dpctl/ct-del-limits ends that", "error", err)
			}
			return
		}
	}
}

func (g *Guard) check(ctx context.Context) error {
	count, capacity, err := g.table.usage(ctx)
	if err != nil {
		return err
	}
	share := func(percent int) int { return capacity * percent / 100 }
	greedy, evicting := g.greedy, count >= share(evictAt)
	var held map[model.Zone]int
	switch {
	case capacity == 0, count < share(liftAt), count < share(limitAt) && greedy == nil:
		greedy, g.counted = nil, 0
	case count > g.counted+share(1), time.Since(g.countedAt) > recountAfter:
		if held, err = g.table.count(ctx, count); err != nil {
			return err
		}
		g.counted, g.countedAt = count, time.Now()
		greedy, _ = overShare(held, share(liftAt))
	}
	g.counted = min(g.counted, count)
	err = g.limiter.apply(ctx, greedy, capacity)
	g.setGreedy(greedy, capacity)
	if held == nil || !evicting {
		return err
	}
	over, level := overShare(held, share(evictTo))
	for zone, holds := range over {
		err = errors.Join(err, g.table.evict(ctx, zone, holds, level))
		g.counted = 0 // The table may be as full again by the next check.
	}
	return err
}

// overShare finds the highest level such that the zones would fit into room if none held more. It returns that, and the
// zones above it but for zone 0.
func overShare(held map[model.Zone]int, room int) (over map[model.Zone]int, level int) {
	counts := slices.Sorted(maps.Values(held))
	for i, count := range counts {
		if level = room / (len(counts) - i); count > level {
			break
		}
		room -= count
	}
	for zone, count := range held {
		if zone == 0 || count <= level {
			continue
		}
		if over == nil {
			over = map[model.Zone]int{}
		}
		over[zone] = count
	}
	return over, level
}

func (g *Guard) setGreedy(greedy map[model.Zone]int, capacity int) {
	for zone, count := range greedy {
		if _, known := g.greedy[zone]; !known {
			g.log.Warn("the connection table is nearly full; limiting a zone", "zone", zone, "connections", count, "capacity", capacity)
		}
	}
	for zone := range g.greedy {
		if _, still := greedy[zone]; !still {
			g.log.Info("a zone's connections are not limited any more", "zone", zone)
		}
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.greedy, g.capacity = greedy, capacity
}

func (g *Guard) setErr(err error) {
	if errors.Is(err, ovs.ErrGone) || errors.Is(err, ovs.ErrHung) {
		err = nil // The agent reports an outage of OVS itself.
	}
	if err != nil {
		err = fmt.Errorf("cannot limit connections: %w", err)
	}
	if err != nil && (g.err == nil || g.err.Error() != err.Error()) {
		g.log.Warn("the connection table is not fully guarded", "error", err)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.err = err
}

// Status adds the limits that are in force to a status that has its ports. It may be called from any goroutine.
func (guards Guards) Status(status *admin.SwitchStatus) {
	status.Warnings = slices.Clone(status.Warnings)
	for _, g := range guards {
		g.mu.Lock()
		greedy, capacity, err := g.greedy, g.capacity, g.err
		g.mu.Unlock()
		if err != nil {
			status.Warnings = append(status.Warnings, err.Error())
		}
		for _, zone := range set.Sorted(greedy) {
			limited, name := admin.LimitedZone{Zone: zone, Connections: greedy[zone]}, fmt.Sprint("conntrack zone ", zone)
			if i := slices.IndexFunc(status.Ports, func(p admin.Port) bool { return model.Zone(p.LocalVLAN) == zone }); i >= 0 {
				limited.Network = status.Ports[i].Network
				name = fmt.Sprintf("network %s (%s)", limited.Network, name)
			}
			status.LimitedZones = append(status.LimitedZones, limited)
			status.Warnings = append(status.Warnings, fmt.Sprintf(
				"%s is limited: it holds %d connections of the %d that the table has room for", name, limited.Connections, capacity))
		}
	}
}
