// Package reconcile has the queue and the loop of an agent that keeps many independent objects, such as routers, as a
// source wants them.
//
// One goroutine, the loop, owns the queue. Whatever can block (a call to the source, work on a namespace) is a task on
// a goroutine of its own, which hands its outcome back to the loop.
package reconcile

import (
	"cmp"
	"slices"
	"time"

	"shunt/agent/model"
)

// Queue knows what is to be done for each object, and in which order. It does no I/O. W is what the source says of an
// object, and E is a pointer to the agent's own record of one, which embeds an Item.
type Queue[ID ~string, W any, E Entry[ID, W]] struct {
	Entries map[ID]E
	// SerialFetches has a notice wait for the end of a fetch of the same object, for a source that writes as it fetches.
	SerialFetches bool

	newEntry func() E
	// maxChunk is how many objects are fetched in one call.
	maxChunk int
	clock    Tick
}

// Entry is whatever embeds an Item.
type Entry[ID ~string, W any] interface{ item() *Item[ID, W] }

// Item is what the queue knows about one object.
type Item[ID ~string, W any] struct {
	ID ID
	// Want is the source's word as of AsOf, which is zero if there is none yet. Nil says that the object is not here.
	Want *W
	AsOf Tick
	// noticed is when the object was last said to have changed, and asked when the newest fetch of it began.
	noticed, asked Tick
	// Notified says that a notice is behind the pending work, which then goes ahead of a full sync.
	Notified bool
	fetches  int
	Fetch    Retry

	// Dirty says that Want has not been applied, and Recheck that the node is to be compared with it again.
	Dirty, Recheck bool
	// Working says that a worker has the object, and Applying that it was dirty then.
	Working, Applying bool
	// served is when a worker last took the object.
	served Tick
	Work   Retry

	// requests has those that the log is yet to name as applied.
	requests []heardRequest
}

func (e *Item[ID, W]) item() *Item[ID, W] { return e }

// NewQueue returns an empty queue that fetches up to maxChunk objects at a time.
func NewQueue[ID ~string, W any, E Entry[ID, W]](maxChunk int, newEntry func() E) *Queue[ID, W, E] {
	return &Queue[ID, W, E]{Entries: map[ID]E{}, newEntry: newEntry, maxChunk: maxChunk}
}

// Entry adds the object if it is new.
func (q *Queue[ID, W, E]) Entry(id ID) E {
	e, known := q.Entries[id]
	if !known {
		e = q.newEntry()
		e.item().ID, q.Entries[id] = id, e
	}
	return e
}

func (q *Queue[ID, W, E]) items(yield func(*Item[ID, W]) bool) {
	for _, e := range q.Entries {
		if !yield(e.item()) {
			return
		}
	}
}

// Changed has the object fetched again, ahead of any full sync.
func (q *Queue[ID, W, E]) Changed(id ID, request model.RequestID) {
	e := q.Entry(id).item()
	e.noticed, e.Notified, e.Fetch.At = q.Now(), true, time.Time{}
	e.hearRequest(request, e.noticed)
}

// Removed has the object torn down without asking.
func (q *Queue[ID, W, E]) Removed(id ID, request model.RequestID) {
	e := q.Entry(id).item()
	e.Learn(nil, q.Now())
	e.hearRequest(request, e.AsOf)
	e.Notified, e.Fetch = true, Retry{}
}

// Fetching reports whether the source is being asked for the object.
func (e *Item[ID, W]) Fetching() bool { return e.fetches > 0 }

// Requeue has the object compiled and applied again, ahead of any full sync.
func (e *Item[ID, W]) Requeue() { e.Dirty, e.Notified, e.Work.At = true, true, time.Time{} }

// A Tick orders events. Data is as old as the tick at which it was asked for.
type Tick uint64

// Now returns a moment later than all before it.
func (q *Queue[ID, W, E]) Now() Tick {
	q.clock++
	return q.clock
}

// Outdated reports whether the object has changed since its data was asked for.
func (e *Item[ID, W]) Outdated() bool { return e.noticed > e.AsOf }

// Settled reports whether the source's latest word is in force.
func (e *Item[ID, W]) Settled() bool { return !e.Outdated() && !e.Dirty && !e.Applying }

// Learn takes the source's word for the object, unless a newer one is known.
func (e *Item[ID, W]) Learn(want *W, asOf Tick) {
	if asOf > e.AsOf {
		e.Want, e.AsOf, e.Dirty = want, asOf, true
		e.Work.At = time.Time{}
	}
}

// Listed starts a full sync with the objects that the source listed at asOf. Those that it left out are fetched too:
// only the answer for an object itself removes it.
func (q *Queue[ID, W, E]) Listed(ids []ID, asOf Tick) {
	for _, id := range ids {
		q.Entry(id)
	}
	for e := range q.items {
		e.noticed = max(e.noticed, asOf)
		// The source answers again, so there is no need to wait. The count stays, and keeps a bad object apart.
		e.Fetch.At = time.Time{}
	}
}

// NextFetch takes a chunk of outdated objects, either notified ones or the others.
func (q *Queue[ID, W, E]) NextFetch(notified bool, now time.Time) (ids []ID, asOf Tick) {
	var due []*Item[ID, W]
	for e := range q.items {
		if e.Outdated() && e.noticed > e.asked && e.Notified == notified && e.Fetch.Ready(now) && (!q.SerialFetches || !e.Fetching()) {
			due = append(due, e)
		}
	}
	if len(due) == 0 {
		return nil, 0
	}
	slices.SortFunc(due, func(a, b *Item[ID, W]) int {
		return cmp.Or(cmp.Compare(a.Fetch.failures, b.Fetch.failures), cmp.Compare(a.noticed, b.noticed), cmp.Compare(a.ID, b.ID))
	})
	// Each failure halves the chunk. That helps a server which times out, and isolates an object that it chokes on.
	failures := due[0].Fetch.failures
	asOf = q.Now()
	for _, e := range due[:min(len(due), max(1, q.maxChunk>>failures))] {
		if e.Fetch.failures == failures {
			e.asked = asOf
			e.fetches++
			ids = append(ids, e.ID)
		}
	}
	return ids, asOf
}

// Fetched takes the answer to a fetch. An error removes nothing.
func (q *Queue[ID, W, E]) Fetched(ids []ID, asOf Tick, found map[ID]*W, err error, now time.Time) {
	var next time.Time
	for _, id := range ids {
		e := q.Entries[id].item()
		e.fetches--
		switch {
		case err == nil:
			e.Learn(found[id], asOf)
			e.Fetch = Retry{}
		case e.asked == asOf && e.Outdated():
			e.asked = 0
			e.Fetch.Record(err, now)
			// One time for all lets them be asked for together again.
			next = cmp.Or(next, e.Fetch.At)
			e.Fetch.At = next
		}
	}
}

// NextWork takes the object that a worker should see to next: notified ones, then those of a full sync, then routine
// checks, and within each kind the one that has waited longest. It reports false if there is none.
func (q *Queue[ID, W, E]) NextWork(now time.Time) (_ E, due bool) {
	rank := func(e *Item[ID, W]) int {
		switch {
		case e.Dirty && e.Notified:
			return 0
		case e.Dirty:
			return 1
		}
		return 2
	}
	var next *Item[ID, W]
	for e := range q.items {
		if (e.Dirty || e.Recheck) && !e.Working && e.Work.Ready(now) &&
			(next == nil || cmp.Or(cmp.Compare(rank(e), rank(next)), cmp.Compare(e.served, next.served), cmp.Compare(e.ID, next.ID)) < 0) {
			next = e
		}
	}
	if next == nil {
		return *new(E), false
	}
	next.Working, next.Applying, next.served = true, next.Dirty, q.Now()
	next.Dirty, next.Recheck = false, false
	return q.Entries[next.ID], true
}

// PutOff has the worker's job repeated at due, if that is set.
func (e *Item[ID, W]) PutOff(due time.Time) {
	if !due.IsZero() && !e.Dirty {
		e.Dirty, e.Work.At = true, due
	}
}

// Worked notes that the worker is done with e.
func (e *Item[ID, W]) Worked(err error, now time.Time) {
	superseded := e.Dirty
	e.Working, e.Applying, e.Dirty = false, false, e.Dirty || err != nil
	e.Work.Record(err, now)
	if superseded {
		e.Work.At = time.Time{}
	}
	e.Notified = e.Notified && !e.Settled()
}

// Complete reports whether the source has answered for every object, at least once since the given tick.
func (q *Queue[ID, W, E]) Complete(since Tick) bool {
	for e := range q.items {
		if e.AsOf < since {
			return false
		}
	}
	return true
}

// Prune forgets objects that are gone, and of which the agent has nothing more to say. It must not be called during a
// full sync, when an older word on them may still arrive.
func (q *Queue[ID, W, E]) Prune(idle func(E) bool) {
	for id, entry := range q.Entries {
		if e := entry.item(); e.Want == nil && e.Settled() && !e.Working && !e.Fetching() && idle(entry) {
			delete(q.Entries, id)
		}
	}
}

// NextRetry returns when a fetch or a job that has failed or was put off is next due, or the zero time.
func (q *Queue[ID, W, E]) NextRetry(now time.Time) (next time.Time) {
	for e := range q.items {
		next = EarliestAfter(now, next, e.Fetch.At, e.Work.At)
	}
	return next
}

// Backlog counts the objects that are not settled, and those among them that have not failed yet.
func (q *Queue[ID, W, E]) Backlog() (behind, untried int) {
	for e := range q.items {
		if e.Settled() {
			continue
		}
		behind++
		if e.Work.Err == nil && e.Fetch.Err == nil {
			untried++
		}
	}
	return behind, untried
}
