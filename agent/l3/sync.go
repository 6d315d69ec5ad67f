package l3

import (
	"context"
	"errors"
	"fmt"
	"time"

	"shunt/agent/model"
)

const maxFetches = 4

// startListing begins a full sync.
func (a *Agent) startListing(ctx context.Context, now time.Time) {
	if !a.listing.Start(now) {
		return
	}
	asOf, bare := a.queue.Now(), a.bare
	a.tasks.Spawn(ctx, func() func() {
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
				a.listing.Finish(fmt.Errorf("list routers: %w", err))
				return
			}
			a.listing.Finish(nil)
			a.queue.Listed(ids, asOf)
			a.listedAt, a.sweeping.Due = asOf, true
		}
	})
}

func (a *Agent) startFetches(ctx context.Context, now time.Time) {
	if a.bare {
		return // The source would call an HA port wired that was so before the reboot.
	}
	a.fetcher.Start(ctx, now)
}

func (a *Agent) fetch(ctx context.Context, ids []model.RouterID) (map[model.RouterID]*model.Router, error) {
	routers, err := a.source.Routers(ctx, ids)
	if err != nil && ctx.Err() == nil {
		a.log.Warn("cannot fetch routers; they stay as they are", "routers", ids, "error", err)
	}
	found := map[model.RouterID]*model.Router{}
	for _, r := range routers {
		found[r.ID] = r
	}
	return found, err
}

// startSweep ends a full sync by removing what belongs to no router, once the source has answered for all of them.
func (a *Agent) startSweep(ctx context.Context, now time.Time) {
	if !a.sweeping.Due || !a.listing.Idle() || !a.queue.Complete(a.listedAt) || !a.sweeping.Start(now) {
		return
	}
	present, listErr := a.node.Routers()
	for _, id := range append(present, a.node.RoutersWithKeys()...) {
		if a.queue.Entries[id] == nil {
			a.queue.Entry(id).Learn(nil, a.listedAt)
		}
	}
	a.tasks.Spawn(ctx, func() func() {
		err := errors.Join(listErr, a.node.TidyFloatingNamespaces(ctx), a.node.RemoveStrayPorts(ctx))
		return func() {
			if err != nil {
				err = fmt.Errorf("remove what belongs to no router: %w", err)
				a.log.Warn("the sweep failed, and will be repeated", "error", err)
			}
			a.sweeping.Finish(err)
		}
	})
}
