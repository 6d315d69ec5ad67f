package lifetime

import (
	"time"

	"shunt/maps"
)

// A watch is what a Keeper remembers of a connection, so that it asks conntrack only when there is news.
type watch struct {
	id, progress uint64
	strays       uint32
	// round is the last in which the connection was seen.
	round uint32
	// movedAt is when its progress last changed, by the keeper's clock.
	movedAt time.Duration
	// strayLooks counts the looks that a stray segment still calls for.
	strayLooks uint8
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
		// The programs see a segment before conntrack does, so the first look may come too early.
		w.strays, w.strayLooks = c.Strays, 2
	}
}

// urgent reports whether an entry may have only seconds left, or is to have only those.
func (w *watch) urgent(c maps.Connection) bool {
	return w.strayLooks > 0 || c.Reset && !w.settled || c.Bulk && !w.bulk
}

// silent reports whether the connection has come to rest. Until then its own packets keep its entries alive.
func (w *watch) silent(now, pause time.Duration) bool { return now-w.movedAt >= pause }

// corrected follows a look at the connection's entries.
func (w *watch) corrected(c maps.Connection, silent bool) {
	w.settled, w.bulk = silent || c.Reset, c.Bulk
	w.strayLooks -= min(w.strayLooks, 1)
}
