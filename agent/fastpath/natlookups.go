package fastpath

import (
	"context"
	"errors"
	"time"

	"shunt/agent/linux/conntrack"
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
		err := r.maps.ServeNATLookups(time.Now().Add(lookupWait), lookupsAtOnce, translations)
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

// translations returns what a router's conntrack does to each of these tuples. It leaves out those that conntrack does
// not have, and those with a helper, which has to read every packet.
func translations(id model.RouterID, tuples []model.Tuple) (map[model.Tuple]model.Translation, error) {
	translated := map[model.Tuple]model.Translation{}
	err := loader.InRouter(id, func() error {
		var table conntrack.Table
		defer table.Close()
		for _, tuple := range tuples {
			entry, found, err := table.Get(0, tuple)
			if err != nil {
				return err
			}
			if found && !entry.Helped {
				translated[tuple] = entry.Translation(tuple)
			}
		}
		return nil
	})
	return translated, err
}
