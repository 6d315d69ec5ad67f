package l2

import (
	"context"
	"iter"
	"sync"

	"shunt/agent/admin"
	"shunt/agent/l2/events"
)

// Watch returns the events that a filter admits, until ctx ends. It may be called from any goroutine, and waits until the
// node reports them.
func (a *Agent) Watch(ctx context.Context, filter admin.EventFilter) (iter.Seq[admin.Event], error) {
	return a.hub.Watch(ctx, filter)
}

// startEvents runs the hub until stop is called, which waits for its end.
func (a *Agent) startEvents() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		a.hub.Run(ctx, events.Node{Switchd: a.node.Switchd, Bridge: a.options.Switch.OVS.IntegrationBridge, Drops: a.drops, Unreported: a.fast.Unreported})
	})
	return func() {
		cancel()
		running.Wait()
	}
}
