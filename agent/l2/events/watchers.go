package events

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"sync"
	"time"

	"shunt/agent/admin"
	"shunt/agent/fair"
	"shunt/agent/model"
	"shunt/agent/policy"
)

const (
	maxWatchers = 16
	// watcherRoom is how many events of one port and kind wait for a watcher that reads slowly.
	watcherRoom = 64
)

type watcher struct {
	filter admin.EventFilter
	// conditions are those of the filter on a packet.
	conditions []policy.Match
	queue      *fair.Queue[sender, admin.Event]
	joined     chan error
	// since is the hub's version that has brought the watcher. ready is closed when that is in force.
	since uint64
	ready chan struct{}

	mu sync.Mutex
	// leftOut has the events that the watcher has neither got nor been told of.
	leftOut map[model.PortID]uint64
}

// Watch returns once every event that the filter admits will be seen. The events go on until ctx ends.
func (h *Hub) Watch(ctx context.Context, filter admin.EventFilter) (iter.Seq[admin.Event], error) {
	if err := filter.Check(); err != nil {
		return nil, err
	}
	filter.Prefix = filter.Prefix.Masked()
	w := &watcher{
		filter: filter, conditions: dropsOf(filter), queue: fair.NewQueue[sender, admin.Event](watcherRoom),
		joined: make(chan error, 1), ready: make(chan struct{}), leftOut: map[model.PortID]uint64{},
	}
	select {
	case h.joining <- w:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if err := <-w.joined; err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { h.leave(w) })
	select {
	case <-w.ready:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	return func(yield func(admin.Event) bool) {
		for {
			if event, ok := w.queue.Take(ctx); !ok || !yield(event) {
				return
			}
		}
	}, nil
}

func (h *Hub) join(w *watcher) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.watchers) == maxWatchers {
		return fmt.Errorf("%d are watching already; end one of them", maxWatchers)
	}
	h.setWatchers(append(slices.Clone(h.watchers), w))
	w.since = h.version
	return nil
}

func (h *Hub) leave(w *watcher) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.setWatchers(slices.DeleteFunc(slices.Clone(h.watchers), func(other *watcher) bool { return other == w }))
}

func (h *Hub) setWatchers(watchers []*watcher) {
	h.watchers = watchers
	h.version++
	select {
	case h.changed <- struct{}{}:
	default:
	}
}

func (h *Hub) filters() (filters []admin.EventFilter, version uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, w := range h.watchers {
		filters = append(filters, w.filter)
	}
	return filters, h.version
}

func (h *Hub) inForce(version uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, w := range h.watchers {
		if w.since != 0 && w.since <= version {
			w.since = 0
			close(w.ready)
		}
	}
}

func (w *watcher) admits(event admin.Event, packet policy.Packet) bool {
	return wants(w.filter, event.Port, event.Verdict) &&
		slices.ContainsFunc(w.conditions, func(m policy.Match) bool { return m.Matches(packet, nil) })
}

func (w *watcher) add(from sender, event admin.Event) {
	if !w.queue.Add(from, event) {
		w.leaveOut(from.port, max(event.Packets, 1))
	}
}

func (w *watcher) leaveOut(port model.PortID, count uint64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if count > 0 {
		w.leftOut[port] += count
	}
}

// tellLeftOut keeps a count for which the queue has no room.
func (w *watcher) tellLeftOut(names model.Names) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for port, count := range w.leftOut {
		if w.queue.Add(sender{port: port, counts: true}, admin.Event{Time: time.Now(), Port: port, PortName: names.Ports[port], LeftOut: count}) {
			delete(w.leftOut, port)
		}
	}
}
