package l3

import (
	"cmp"
	"errors"

	"shunt/agent/admin"
)

// Metrics returns the agent's metrics, to be registered once.
func (a *Agent) Metrics() *admin.RoutingMetrics { return a.metrics }

// Ready returns nil while the agent would build a new router. One router that fails, or a change that is under way,
// does not count against it. It may be called from any goroutine, and never waits for the loop.
func (a *Agent) Ready() error {
	err := cmp.Or(a.Alive(), a.node.Hung(), a.source.Status().Err())
	if err == nil && !a.caughtUp.Load() {
		return errors.New("the first sync has not finished")
	}
	return err
}

func (a *Agent) recordProgress() {
	behind, untried := a.queue.Backlog()
	a.metrics.SetQueueDepth(behind)
	if a.listedAt != 0 && untried == 0 {
		a.caughtUp.Store(true)
	}
}
