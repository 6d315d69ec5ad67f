package l2

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"shunt/agent/model"
	"shunt/agent/ovs"
)

// revocations tracks the ports that have lost a permission which may still be in force. OVS's datapath goes on
// serving cached flows for seconds after the OpenFlow tables have changed, until its revalidators have been round.
//
// A port is staged when its flows are compiled, queued when they are written, and running while the barrier that
// covers it is awaited. One barrier runs at a time, off the main loop, for all that was queued when it began.
type revocations struct {
	staged, queued, running set[model.PortID]
	// A write that only allows more holds up no port. It gets a barrier too, because cached flows go on dropping what
	// it allows, and the agent is not in sync until they have stopped.
	due, busy bool
	done      chan error
	// finished counts the barriers that have succeeded.
	finished uint64
}

// barrierRetry keeps a barrier that fails at once from spinning.
const barrierRetry = time.Second

func newRevocations() revocations { return revocations{done: make(chan error, 1)} }

func (r *revocations) has(id model.PortID) bool {
	return r.staged.has(id) || r.queued.has(id) || r.running.has(id)
}

func (r *revocations) idle() bool { return len(r.staged) == 0 && !r.due && !r.busy }

func (r *revocations) all() (ids set[model.PortID]) {
	ids.addAll(r.staged)
	ids.addAll(r.queued)
	ids.addAll(r.running)
	return ids
}

// horizon returns what finished will be once all that has been written is covered.
func (r *revocations) horizon() uint64 {
	horizon := r.finished
	if r.busy {
		horizon++
	}
	if r.due {
		horizon++
	}
	return horizon
}

// flowsChanged is called after a write that changed a bridge.
func (r *revocations) flowsChanged() { r.due = true }

func (r *revocations) written() {
	r.queued.addAll(r.staged)
	r.staged, r.due = nil, r.due || len(r.queued) > 0
}

// begin reports whether a barrier is to start now.
func (r *revocations) begin() bool {
	if r.busy || !r.due {
		return false
	}
	r.running, r.queued = r.queued, nil
	r.busy, r.due = true, false
	return true
}

func (r *revocations) start(ctx context.Context, group *errgroup.Group, switchd *ovs.Switchd) {
	if !r.begin() {
		return
	}
	group.Go(func() error {
		err := switchd.AwaitRevalidation(ctx)
		if err != nil {
			select {
			case <-time.After(barrierRetry):
			case <-ctx.Done():
			}
		}
		r.done <- err
		return nil
	})
}

// revoke is called before OVS is changed, for each port that the change may take a permission from.
func (a *Agent) revoke(p *port) {
	a.revocations.staged.add(p.id)
	a.dirty.unreported.add(p)
}

// finishRevocation is called when a barrier has ended. A port that was revoked again meanwhile is still revoking.
func (a *Agent) finishRevocation(err error) {
	r := &a.revocations
	covered := r.running
	r.running, r.busy = nil, false
	if err != nil {
		a.log.Warn("cannot wait for revalidation; trying again", "error", err)
		r.queued.addAll(covered)
		r.due = true
		return
	}
	r.finished++
	for id := range covered {
		if p := a.ports[id]; p != nil {
			a.dirty.unreported.add(p)
		}
	}
}
