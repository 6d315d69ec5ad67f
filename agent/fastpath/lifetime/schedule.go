package lifetime

import (
	"time"

	"shunt/maps"
)

// strayDelay is how long a stray segment may take from the programs to conntrack, through a busy ovs-vswitchd.
const strayDelay = 5 * time.Second

// A watch is what a Keeper remembers of a connection, so that it asks conntrack only when there is news.
type watch struct {
	id, progress uint64
	strays       uint32
	// round is the last in which the connection was seen.
	round uint32
	// movedAt is when its progress last changed, by the keeper's clock.
	movedAt time.Duration
	// A stray segment calls for a look in each round, until one is made at strayUntil or later. That then becomes zero.
	strayUntil time.Duration
	// settled says that the entries have been corrected since the connection fell silent, and bulk since it became bulk.
	settled, bulk bool
}

// update takes in what the programs have seen by now.
func (w *watch) update(c maps.Connection, now time.Duration) {
	switch {
	case w.id != c.ID:
		*w = watch{id: c.ID, progress: c.Progress, movedAt: now - c.Idle}
	case w.progress != c.Progress:
		w.progress, w.movedAt, w.settled = c.Progress, now, false
	}
	if w.strays != c.Strays {
		w.strays, w.strayUntil = c.Strays, now+strayDelay
	}
}

// urgent reports whether an entry may have only seconds left, or is to have only those.
func (w *watch) urgent(c maps.Connection) bool {
	return w.strayUntil > 0 || c.Reset && !w.settled || c.Bulk && !w.bulk
}

// silent reports whether the connection has come to rest. Until then its own packets keep its entries alive.
func (w *watch) silent(now, pause time.Duration) bool { return now-w.movedAt >= pause }

// corrected follows a look at the connection's entries.
func (w *watch) corrected(c maps.Connection, now time.Duration, silent bool) {
	w.settled, w.bulk = silent || c.Reset, c.Bulk
	if now >= w.strayUntil {
		w.strayUntil = 0
	}
}
