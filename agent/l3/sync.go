package l3

import (
	"context"
	"errors"
	"fmt"
	"time"

	"shunt/agent/model"
)

// A full sync never takes every fetch, so that a notice does not wait for it.
const (
	maxFetches     = 4
	maxSyncFetches = 2
)

// startListing begins a full sync.
func (a *Agent) startListing(ctx context.Context, now time.Time) {
	if !a.listing.start(now) {
		return
	}
	asOf, bare := a.queue.now(), a.bare
	a.spawn(ctx, func() func() {
		var ids []model.RouterID
		var err error
		if bare {
			err = a.source.ResetHAPorts(ctx)
		}
		if bare = err != nil; !bare {
			ids, err = a.source.RouterIDs(ctx)
		}
		return func() {
			a.bare = bare
			if err != nil {
				a.log.Warn("cannot list this node's routers; they stay as they are", "error", err)
				a.listing.finish(fmt.Errorf("list routers: %w", err))
				return
			}
			a.listing.finish(nil)
			a.queue.listed(ids, asOf)
			a.listedAt, a.sweeping.due = asOf, true
		}
	})
}

func (a *Agent) startFetches(ctx context.Context, now time.Time) {
	if a.bare {
		return // The source would call an HA port wired that was so before the reboot.
	}
	for started := true; started && a.fetches < maxFetches; {
		started = a.startFetch(ctx, now, true) || (a.syncFetches < maxSyncFetches && a.startFetch(ctx, now, false))
	}
}

func (a *Agent) startFetch(ctx context.Context, now time.Time, notified bool) bool {
	ids, asOf := a.queue.nextFetch(notified, now)
	if len(ids) == 0 {
		return false
	}
	count := func(n int) {
		a.fetches += n
		if !notified {
			a.syncFetches += n
		}
	}
	count(1)
	a.spawn(ctx, func() func() {
		routers, err := a.source.Routers(ctx, ids)
		return func() {
			count(-1)
			if err != nil {
				a.log.Warn("cannot fetch routers; they stay as they are", "routers", ids, "error", err)
			}
			a.queue.fetched(ids, asOf, routers, err, time.Now())
		}
	})
	return true
}

// startSweep ends a full sync by removing what belongs to no router, once the source has answered for all of them.
func (a *Agent) startSweep(ctx context.Context, now time.Time) {
	if !a.sweeping.due || !a.listing.idle() || !a.queue.complete(a.listedAt) || !a.sweeping.start(now) {
		return
	}
	present, listErr := a.node.Routers()
	for _, id := range present {
		if a.queue.entries[id] == nil {
			a.queue.entry(id).learn(nil, a.listedAt)
		}
	}
	a.spawn(ctx, func() func() {
		err := errors.Join(listErr, a.node.TidyFloatingNamespaces(ctx), a.node.RemoveStrayPorts(ctx))
		return func() {
			if err != nil {
				err = fmt.Errorf("remove what belongs to no router: %w", err)
				a.log.Warn("the sweep failed, and will be repeated", "error", err)
			}
			a.sweeping.finish(err)
		}
	})
}
