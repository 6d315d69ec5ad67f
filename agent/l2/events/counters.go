package events

import (
	"context"
	"slices"
	"time"

	"shunt/agent/admin"
	"shunt/agent/l2/drops"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/flows"
)

const (
	// countInterval is how often watchers hear what they have missed. For logs alone, the counters are read at every
	// logOnlyFactor'th tick.
	countInterval = time.Second
	logOnlyFactor = 5
)

// Node is where packets and counts come from.
type Node struct {
	Switchd *ovs.Switchd
	Bridge  string
	Drops   *drops.Counter
	// Unreported counts the first packets of a port that the fast path has kept back for one of the two punts of openings.
	Unreported func(model.PortID, flows.Punt) uint64
}

// missed is what a limit has kept back, in OVS and in the fast path.
type missed struct{ slow, fast uint64 }

// readings are the last of the counters.
type readings struct {
	missed map[flows.MeterID]missed
	unseen map[model.PortID]model.Drops
}

// followCounters tells of the packets that do not reach the agent. It reads nothing while nobody wants them.
func (h *Hub) followCounters(ctx context.Context, node Node) {
	ticks := time.NewTicker(countInterval)
	defer ticks.Stop()
	last := readings{missed: h.inherited(ctx, node)}
	for tick := 0; ; tick++ {
		var newcomer *watcher
		select {
		case <-ctx.Done():
			return
		case <-ticks.C:
		case newcomer = <-h.joining:
		}
		h.mu.Lock()
		ports, names, watchers := h.ports, h.names, h.watchers
		h.mu.Unlock()
		watched := len(watchers) > 0 || newcomer != nil
		switch {
		case ports == nil: // The first pass has yet to say which meters stay.
		case len(ports) == 0:
			last.missed = nil
		case watched || tick%logOnlyFactor == 0:
			h.countMissed(ctx, node, ports, watchers, &last)
		}
		if !watched {
			continue
		}
		unseen := node.Drops.Read().Unseen
		for _, w := range watchers {
			w.tellUnseen(last.unseen, unseen, names)
			w.tellLeftOut(names)
		}
		last.unseen = unseen
		// It joins only now, so that it hears of nothing that was counted before.
		if newcomer != nil {
			newcomer.joined <- h.join(newcomer)
		}
	}
}

// inherited returns what the meters have counted under an earlier agent. The fast path's counts start anew.
func (h *Hub) inherited(ctx context.Context, node Node) map[flows.MeterID]missed {
	dropped, err := node.Switchd.MeterDrops(ctx, node.Bridge)
	if err != nil {
		h.log.Debug("cannot count the events that were left out before the start", "error", err)
	}
	counts := map[flows.MeterID]missed{}
	for meter, slow := range dropped {
		counts[meter] = missed{slow: slow}
	}
	return counts
}

func (h *Hub) countMissed(ctx context.Context, node Node, ports map[model.OFPort]*subject, watchers []*watcher, last *readings) {
	dropped, err := node.Switchd.MeterDrops(ctx, node.Bridge)
	if err != nil {
		h.log.Debug("cannot count the events that were left out", "error", err)
		return
	}
	now := map[flows.MeterID]missed{}
	for number, s := range ports {
		for _, punt := range flows.ReportPunts {
			meter := punt.Meter(number)
			slow, exists := dropped[meter]
			if !exists {
				continue
			}
			verdict, logged := admin.Allowed, punt == flows.PuntLogged
			if now[meter] = (missed{slow: slow}); punt == flows.PuntLogged || punt == flows.PuntWatched {
				now[meter] = missed{slow, node.Unreported(s.id, punt)}
			} else {
				verdict, logged = admin.Dropped, slices.ContainsFunc(s.logs(), func(log model.Log) bool { return log.Dropped })
			}
			count := drops.Growth(last.missed[meter].slow, slow) + drops.Growth(last.missed[meter].fast, now[meter].fast)
			if logged && h.writer != nil {
				h.writer.LeaveOut(count)
			}
			for _, w := range watchers {
				if wants(w.filter, s.id, verdict) {
					w.leaveOut(s.id, count)
				}
			}
		}
	}
	last.missed = now
}

// tellUnseen tells of the drops that only a counter shows. Their addresses and protocols are not known.
func (w *watcher) tellUnseen(before, now map[model.PortID]model.Drops, names model.Names) {
	for port, counts := range now {
		for reason, count := range counts {
			if count > before[port][reason] && wants(w.filter, port, admin.Dropped) && ignoresPackets(w.filter) {
				w.add(sender{port: port, counts: true}, admin.Event{
					Time: time.Now(), Port: port, PortName: names.Ports[port], Verdict: admin.Dropped, Reason: reason, Packets: count - before[port][reason],
				})
			}
		}
	}
}
