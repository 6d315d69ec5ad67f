package opening

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"shunt/loader"
)

// KeepRouters does the L3 agent's part until ctx ends.
func KeepRouters(ctx context.Context, routers *loader.Routers, log *slog.Logger) {
	// warnOnce returns a function that logs the first of a run of failures.
	warnOnce := func(message string) func(error) {
		failing := false
		return func(err error) {
			if err != nil && !failing {
				log.Warn(message, "error", err)
			}
			failing = err != nil
		}
	}
	var running sync.WaitGroup
	running.Go(func() {
		report := warnOnce("cannot hand connections over to their routers; trying again")
		repeat(ctx, roundInterval, func(elapsed time.Duration) { report(routers.Round(elapsed)) })
	})
	report := warnOnce("cannot read a router's connections; none opens through it in the fast path")
	repeat(ctx, roundInterval, func(time.Duration) {
		for _, id := range routers.Untrusted() {
			began := time.Now()
			report(routers.Import(id))
			if !rest(ctx, began) {
				return
			}
		}
	})
	running.Wait()
}
