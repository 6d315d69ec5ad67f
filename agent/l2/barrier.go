package l2

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"shunt/agent/backoff"
	"shunt/agent/l2/apply"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/set"
)

// barriers tracks the ports that have lost a permission which may still be in force. OVS's datapath goes on
// serving cached flows for seconds after the OpenFlow tables have changed, until its revalidators have been round.
//
// A port is staged when its flows are compiled, queued when they are written, and running while the barrier that
// covers it is awaited. One barrier runs at a time, off the main loop, for all that was queued when it began.
type barriers struct {
	staged, queued, running set.Of[model.PortID]
	// A write that only allows more holds up no port. It gets a barrier too, because cached flows go on dropping what
	// it allows, and the agent is not in sync until they have stopped.
	due, busy bool
	done      chan error
	// finished counts the barriers that have succeeded.
	finished uint64
}

// barrierRetry keeps a barrier that fails at once from spinning.
const barrierRetry = time.Second

func newBarriers() barriers { return barriers{done: make(chan error, 1)} }

func (r *barriers) has(id model.PortID) bool {
	return r.staged.Has(id) || r.queued.Has(id) || r.running.Has(id)
}

func (r *barriers) idle() bool { return len(r.staged) == 0 && !r.due && !r.busy }

func (r *barriers) all() (ids set.Of[model.PortID]) {
	ids.AddAll(r.staged)
	ids.AddAll(r.queued)
	ids.AddAll(r.running)
	return ids
}

// horizon returns what finished will be once all that has been written is covered.
func (r *barriers) horizon() uint64 {
	horizon := r.finished
	if r.busy {
		horizon++
	}
	if r.due {
		horizon++
	}
	return horizon
}

// wrote follows each attempt to write the flows. A port stays staged while held says that part of its plan is missing.
func (r *barriers) wrote(result apply.Result, held func(model.PortID) bool) {
	for id := range r.staged {
		if result.Written && !held(id) {
			r.queued.Add(id)
			delete(r.staged, id)
		}
	}
	r.due = r.due || result.FlowsChanged || len(r.queued) > 0
}

// begin reports whether a barrier is to start now.
func (r *barriers) begin() bool {
	if r.busy || !r.due {
		return false
	}
	r.running, r.queued = r.queued, nil
	r.busy, r.due = true, false
	return true
}

func (r *barriers) start(ctx context.Context, group *errgroup.Group, switchd *ovs.Switchd) {
	if !r.begin() {
		return
	}
	group.Go(func() error {
		err := switchd.AwaitRevalidation(ctx)
		if err != nil {
			backoff.Sleep(ctx, barrierRetry)
		}
		r.done <- err
		return nil
	})
}

// finish follows the end of a barrier, and returns the ports that it has covered. One that was staged again meanwhile
// is still revoking.
func (r *barriers) finish(err error) (covered set.Of[model.PortID]) {
	covered, r.running, r.busy = r.running, nil, false
	if err != nil {
		r.queued.AddAll(covered)
		r.due = true
		return nil
	}
	r.finished++
	return covered
}
