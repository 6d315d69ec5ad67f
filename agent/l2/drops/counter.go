// Package drops counts the packets that the node drops, for each port and reason.
//
// The counters themselves are in the flows, the meters, the qdiscs, iptables and the fast path, and cost the agent
// nothing until someone asks. They come and go with what they belong to, so a Counter adds up how much they grow.
package drops

import (
	"context"
	"log/slog"
	"maps"
	"sync"
	"time"

	"shunt/agent/l2/plan"
	"shunt/agent/model"
)

const (
	// A reading is used again for minAge, or for restFactor times as long as it took.
	minAge     = 200 * time.Millisecond
	restFactor = 10
	// patience is how long Read waits for a reading. The status must come also while OVS hangs.
	patience = time.Second
)

// Source is an extension that drops packets outside the flows.
type Source interface {
	// CountDrops reads its counters of the given ports. It is called beside the agent's loop.
	CountDrops(ctx context.Context, ports []model.PortID) ([]model.DropCount, error)
}

// Totals are the drops since the agent started.
type Totals struct {
	// Node includes the ports that have gone.
	Node  model.Drops
	Ports map[model.PortID]model.Drops
	// Unseen is the part of Ports that was dropped outside the flows, which therefore cannot show the packets.
	Unseen map[model.PortID]model.Drops
}

// Counter is safe for concurrent use.
type Counter struct {
	log     *slog.Logger
	sources []*source
	// wanted asks Run for a reading.
	wanted chan struct{}

	mu    sync.Mutex
	ports map[model.PortID]plan.Port
	// totals is replaced, and never changed.
	totals Totals
	// written says that the ports have their flows, before which nothing is read.
	written bool
	// A reading is due from freshUntil on. read is closed when the next has been taken, and is awaited until giveUp.
	freshUntil, giveUp time.Time
	read               chan struct{}
}

type source struct {
	count func(context.Context, map[model.PortID]plan.Port) ([]model.DropCount, error)
	// inFlows says that the packets pass flows.TableDropped.
	inFlows bool
	// last is nil before the first reading, from which on the counters' growth counts.
	last map[string]uint64
}

// Run takes readings until ctx ends.
func (c *Counter) Run(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-c.wanted:
		}
		start := time.Now()
		c.mu.Lock()
		ports, totals := maps.Clone(c.ports), c.totals
		c.mu.Unlock()

		totals = totals.kept(ports)
		for _, s := range c.sources {
			if counts, err := s.count(ctx, ports); err != nil {
				c.log.Debug("cannot count drops", "error", err)
			} else {
				s.add(counts, totals)
			}
		}

		c.mu.Lock()
		c.totals, c.freshUntil, c.giveUp = totals, time.Now().Add(max(minAge, restFactor*time.Since(start))), time.Time{}
		close(c.read)
		c.read = make(chan struct{})
		c.mu.Unlock()
	}
}

// kept returns a copy without the ports that have gone.
func (t Totals) kept(ports map[model.PortID]plan.Port) Totals {
	kept := Totals{model.Drops{}, map[model.PortID]model.Drops{}, map[model.PortID]model.Drops{}}
	maps.Copy(kept.Node, t.Node)
	for id := range ports {
		kept.Ports[id], kept.Unseen[id] = model.Drops{}, model.Drops{}
		maps.Copy(kept.Ports[id], t.Ports[id])
		maps.Copy(kept.Unseen[id], t.Unseen[id])
	}
	return kept
}

func (s *source) add(counts []model.DropCount, to Totals) {
	now := make(map[string]uint64, len(counts))
	for _, count := range counts {
		now[count.Counter] = count.Packets
		grown := Growth(s.last[count.Counter], count.Packets)
		if s.last == nil || grown == 0 || to.Ports[count.Port] == nil {
			continue
		}
		to.Node[count.Reason] += grown
		to.Ports[count.Port][count.Reason] += grown
		if !s.inFlows {
			to.Unseen[count.Port][count.Reason] += grown
		}
	}
	s.last = now
}

// Growth returns what a counter has counted between two readings, if it may have begun again from zero.
func Growth(before, now uint64) uint64 {
	if now < before {
		return now
	}
	return now - before
}

// Read returns the totals, which must not be changed. It waits for a new reading if the last is stale, but not long.
func (c *Counter) Read() Totals {
	if read, giveUp := c.ask(); read != nil {
		select {
		case <-read:
		case <-time.After(time.Until(giveUp)):
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.totals
}

// ask returns nil if no reading is due.
func (c *Counter) ask() (read <-chan struct{}, giveUp time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.written || time.Now().Before(c.freshUntil) {
		return nil, time.Time{}
	}
	if c.giveUp.IsZero() {
		c.giveUp = time.Now().Add(patience)
		c.wanted <- struct{}{} // Run has taken the last request, since it has cleared giveUp.
	}
	return c.read, c.giveUp
}
