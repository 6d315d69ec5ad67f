package reconcile

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"
)

var (
	start   = time.Unix(1e9, 0)
	later   = start.Add(lastRetry)
	errAway = errors.New("the server is away")
)

const maxChunk = 16

type (
	ids    = []string
	object struct{ name string }
	entry  = Item[string, object]
	queue  = Queue[string, object, *entry]
)

func newQueue() *queue { return NewQueue(maxChunk, func() *entry { return new(entry) }) }

func named(names ids) map[string]*object {
	found := map[string]*object{}
	for _, id := range names {
		found[id] = &object{id}
	}
	return found
}

func take(q *queue, now time.Time) *entry {
	e, _ := q.NextWork(now)
	return e
}

// synced returns a queue whose objects have been fetched and built.
func synced(names ...string) *queue {
	q := newQueue()
	q.Listed(names, q.Now())
	for chunk, asOf := q.NextFetch(false, start); len(chunk) > 0; chunk, asOf = q.NextFetch(false, start) {
		q.Fetched(chunk, asOf, named(chunk), nil, start)
	}
	drain(q, start)
	return q
}

// drain does all work that is due, and returns its order.
func drain(q *queue, now time.Time) (order ids) {
	for e := take(q, now); e != nil; e = take(q, now) {
		order = append(order, e.ID)
		e.Worked(nil, now)
	}
	return order
}

func expect(t *testing.T, what string, got ids, want ...string) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Fatalf("%s: got %q, want %q", what, got, want)
	}
}

func TestANoticeGoesAheadOfAFullSync(t *testing.T) {
	q := synced("a", "b", "c")
	q.Listed(ids{"a", "b", "c"}, q.Now())
	q.Changed("c", "")
	rest, restAsOf := q.NextFetch(false, start)
	urgent, urgentAsOf := q.NextFetch(true, start)
	expect(t, "the sync's fetch", rest, "a", "b")
	expect(t, "the notice's fetch", urgent, "c")
	q.Fetched(rest, restAsOf, named(rest), nil, start)
	q.Fetched(urgent, urgentAsOf, named(urgent), nil, start)
	expect(t, "work", drain(q, start), "c", "a", "b")
}

func TestOlderDataIsDropped(t *testing.T) {
	q := synced("a")
	q.Listed(ids{"a"}, q.Now())
	slow, slowAsOf := q.NextFetch(false, start)
	q.Changed("a", "")
	quick, quickAsOf := q.NextFetch(true, start)
	newer := named(quick)
	q.Fetched(quick, quickAsOf, newer, nil, start)
	expect(t, "work", drain(q, start), "a")
	q.Fetched(slow, slowAsOf, named(slow), nil, start)
	if q.Entries["a"].Want != newer["a"] {
		t.Error("the older answer has replaced the newer")
	}
	expect(t, "further work", drain(q, start))
}

func TestASyncSkipsWhatWasFetchedSinceItBegan(t *testing.T) {
	q := synced("a", "b")
	listedAt := q.Now()
	q.Changed("a", "")
	chunk, asOf := q.NextFetch(true, start)
	q.Fetched(chunk, asOf, named(chunk), nil, start)
	drain(q, start)
	q.Listed(ids{"a", "b"}, listedAt)
	chunk, _ = q.NextFetch(false, start)
	expect(t, "fetch", chunk, "b")
}

func TestARemovedObjectIsNotRevivedByALateAnswer(t *testing.T) {
	q := synced("a")
	q.Changed("a", "")
	chunk, asOf := q.NextFetch(true, start)
	q.Removed("a", "")
	expect(t, "work", drain(q, start), "a")
	q.Prune(func(*entry) bool { return true })
	q.Fetched(chunk, asOf, named(chunk), nil, start)
	expect(t, "further work", drain(q, start))
	q.Prune(func(*entry) bool { return true })
	if len(q.Entries) != 0 {
		t.Errorf("the object is still known: %+v", q.Entries["a"])
	}
}

func TestAFailedFetchRemovesNothingAndShrinks(t *testing.T) {
	var names ids
	for i := range 2 * maxChunk {
		names = append(names, fmt.Sprintf("r%02d", i))
	}
	q := synced(names...)
	listedAt := q.Now()
	q.Listed(names, listedAt)
	// The server fails whenever it is asked about one object.
	now := start
	for range 10 {
		for chunk, asOf := q.NextFetch(false, now); len(chunk) > 0; chunk, asOf = q.NextFetch(false, now) {
			if slices.Contains(chunk, "r03") {
				q.Fetched(chunk, asOf, nil, errAway, now)
			} else {
				q.Fetched(chunk, asOf, named(chunk), nil, now)
			}
		}
		now = q.NextRetry(now)
	}
	if worked := drain(q, now); len(worked) != len(names)-1 || slices.Contains(worked, "r03") {
		t.Errorf("worked on %q, want all but r03", worked)
	}
	if q.Entries["r03"].Want == nil || q.Complete(listedAt) {
		t.Error("the object that could not be fetched counts as answered")
	}
}

func TestOneWorkerHasAnObjectAtATime(t *testing.T) {
	q := synced("a", "b")
	q.Removed("a", "")
	first := take(q, start)
	q.Removed("a", "")
	q.Removed("b", "")
	expect(t, "work beside a's", drain(q, start), "b")
	first.Worked(nil, start)
	expect(t, "work after it", drain(q, start), "a")
}

func TestAFailingObjectBacksOffUntilThereIsNews(t *testing.T) {
	q := synced("a", "b")
	q.Removed("a", "")
	q.Removed("b", "")
	take(q, start).Worked(errAway, start)
	expect(t, "at once", drain(q, start), "b")
	if q.Entries["a"].Settled() {
		t.Error("the failed object counts as settled")
	}
	take(q, later).Worked(errAway, later)
	expect(t, "after the second failure", drain(q, later))
	q.Removed("a", "")
	expect(t, "after news", drain(q, later), "a")
}

func TestANoticeDuringAFetchIsNotLost(t *testing.T) {
	q := newQueue()
	q.Changed("a", "")
	chunk, asOf := q.NextFetch(true, start)
	q.Changed("a", "")
	q.Fetched(chunk, asOf, named(chunk), nil, start)
	drain(q, start)
	chunk, _ = q.NextFetch(true, start)
	expect(t, "fetch", chunk, "a")
}
