package reconcile

import (
	"context"
	"time"
)

// Fetcher asks the source for a queue's outdated objects.
type Fetcher[ID ~string, W any, E Entry[ID, W]] struct {
	Queue *Queue[ID, W, E]
	Loop  *Loop
	// Fetch runs as a task. An object that its answer lacks is removed, and an error removes none.
	Fetch func(context.Context, []ID) (map[ID]*W, error)
	// Max is how many calls may be under way. A full sync takes at most half, so that a notice does not wait for it.
	Max int

	running, syncing int
}

// Start begins every fetch that is due and has room. It runs on the loop.
func (f *Fetcher[ID, W, E]) Start(ctx context.Context, now time.Time) {
	for started := true; started && f.running < f.Max; {
		started = f.start(ctx, now, true) || (f.syncing < f.Max/2 && f.start(ctx, now, false))
	}
}

func (f *Fetcher[ID, W, E]) start(ctx context.Context, now time.Time, notified bool) bool {
	ids, asOf := f.Queue.NextFetch(notified, now)
	if len(ids) == 0 {
		return false
	}
	count := func(n int) {
		f.running += n
		if !notified {
			f.syncing += n
		}
	}
	count(1)
	f.Loop.Spawn(ctx, func() func() {
		found, err := f.Fetch(ctx, ids)
		return func() {
			count(-1)
			f.Queue.Fetched(ids, asOf, found, err, time.Now())
		}
	})
	return true
}
