package fastpath

import (
	"context"
	"errors"
	"io/fs"
	"time"

	"shunt/agent/model"
	"shunt/loader"
)

// Together these bound what guests can make the agent do. A result holds for 10 s, and the programs have room for
// all that are given in that time.
const (
	lookupsAtOnce = 128
	lookupPause   = 20 * time.Millisecond
)

// lookupWait is how long the agent can take to notice that it is to stop.
const lookupWait = 250 * time.Millisecond

// serveNATLookups tells the fast path, as it asks, how the routers translate connections for SNAT and port forwarding.
func (r *Routers) serveNATLookups(ctx context.Context) error {
	failing := false
	for ctx.Err() == nil {
		err := r.maps.Answer(time.Now().Add(lookupWait), lookupsAtOnce, r.translations)
		if errors.Is(err, loader.ErrNotLoaded) {
			time.Sleep(lookupWait)
			continue
		}
		if err != nil && !failing {
			r.log.Warn("connections with SNAT or port forwarding stay in their namespace", "error", err)
		}
		failing = err != nil
		time.Sleep(lookupPause)
	}
	return nil
}

func (r *Routers) translations(id model.RouterID, tuples []model.Tuple) (map[model.Tuple]model.Translation, error) {
	found, err := r.node.Translations(id, tuples)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil // The router has just been removed.
	}
	return found, err
}
