package l3

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"shunt/agent/model"
)

var (
	start   = time.Unix(1e9, 0)
	later   = start.Add(lastRetry)
	errAway = errors.New("the server is away")
)

type ids = []model.RouterID

func routersNamed(names ids) []*model.Router {
	var routers []*model.Router
	for _, id := range names {
		routers = append(routers, &model.Router{ID: id, AdminUp: true})
	}
	return routers
}

// synced returns a queue whose routers have been fetched and built.
func synced(names ...model.RouterID) *queue {
	q := newQueue()
	q.listed(names, q.now())
	for chunk, asOf := q.nextFetch(false, start); len(chunk) > 0; chunk, asOf = q.nextFetch(false, start) {
		q.fetched(chunk, asOf, routersNamed(chunk), nil, start)
	}
	drain(q, start)
	return q
}

// drain does all work that is due, and returns its order.
func drain(q *queue, now time.Time) (order ids) {
	for e := q.nextWork(now); e != nil; e = q.nextWork(now) {
		order = append(order, e.id)
		e.worked(nil, now)
	}
	return order
}

func expect(t *testing.T, what string, got ids, want ...model.RouterID) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Fatalf("%s: got %q, want %q", what, got, want)
	}
}

func TestANoticeGoesAheadOfAFullSync(t *testing.T) {
	q := synced("a", "b", "c")
	q.listed(ids{"a", "b", "c"}, q.now())
	q.hear(model.RouterNotice{Changed: ids{"c"}})
	rest, restAsOf := q.nextFetch(false, start)
	urgent, urgentAsOf := q.nextFetch(true, start)
	expect(t, "the sync's fetch", rest, "a", "b")
	expect(t, "the notice's fetch", urgent, "c")
	q.fetched(rest, restAsOf, routersNamed(rest), nil, start)
	q.fetched(urgent, urgentAsOf, routersNamed(urgent), nil, start)
	expect(t, "work", drain(q, start), "c", "a", "b")
}

func TestOlderDataIsDropped(t *testing.T) {
	q := synced("a")
	q.listed(ids{"a"}, q.now())
	slow, slowAsOf := q.nextFetch(false, start)
	q.hear(model.RouterNotice{Changed: ids{"a"}})
	quick, quickAsOf := q.nextFetch(true, start)
	newer := routersNamed(quick)
	q.fetched(quick, quickAsOf, newer, nil, start)
	expect(t, "work", drain(q, start), "a")
	q.fetched(slow, slowAsOf, routersNamed(slow), nil, start)
	if q.entries["a"].want != newer[0] {
		t.Error("the older answer has replaced the newer")
	}
	expect(t, "further work", drain(q, start))
}

func TestASyncSkipsWhatWasFetchedSinceItBegan(t *testing.T) {
	q := synced("a", "b")
	listedAt := q.now()
	q.hear(model.RouterNotice{Changed: ids{"a"}})
	chunk, asOf := q.nextFetch(true, start)
	q.fetched(chunk, asOf, routersNamed(chunk), nil, start)
	drain(q, start)
	q.listed(ids{"a", "b"}, listedAt)
	chunk, _ = q.nextFetch(false, start)
	expect(t, "fetch", chunk, "b")
}

func TestANoticeDuringAFetchIsNotLost(t *testing.T) {
	for name, notice := range map[string]model.RouterNotice{"router": {Changed: ids{"a"}}, "network": {Networks: []model.NetworkID{"n"}}} {
		q := newQueue()
		q.hear(model.RouterNotice{Changed: ids{"a"}})
		chunk, asOf := q.nextFetch(true, start)
		q.hear(notice)
		q.fetched(chunk, asOf, routersNamed(chunk), nil, start)
		drain(q, start)
		chunk, _ = q.nextFetch(true, start)
		expect(t, name, chunk, "a")
	}
}

func TestARemovedRouterIsNotRevivedByALateAnswer(t *testing.T) {
	q := synced("a")
	q.hear(model.RouterNotice{Changed: ids{"a"}})
	chunk, asOf := q.nextFetch(true, start)
	q.hear(model.RouterNotice{Removed: ids{"a"}})
	expect(t, "work", drain(q, start), "a")
	q.prune(false)
	q.fetched(chunk, asOf, routersNamed(chunk), nil, start)
	expect(t, "further work", drain(q, start))
	if q.prune(false); len(q.entries) != 0 {
		t.Errorf("the router is still known: %+v", q.entries["a"])
	}
}

func TestANetworkNoticeFetchesOnlyItsRouters(t *testing.T) {
	q := synced("a", "b", "c")
	q.entries["a"].want.Interfaces = []model.RouterPort{{Network: "n"}}
	q.entries["c"].want.Gateway = &model.Gateway{RouterPort: model.RouterPort{Network: "n"}}
	q.hear(model.RouterNotice{Networks: []model.NetworkID{"n"}})
	chunk, _ := q.nextFetch(true, start)
	slices.Sort(chunk)
	expect(t, "fetch", chunk, "a", "c")
}

func TestAFailedFetchRemovesNothingAndShrinks(t *testing.T) {
	var names ids
	for i := range 2 * maxChunk {
		names = append(names, model.RouterID(fmt.Sprintf("r%02d", i)))
	}
	q := synced(names...)
	listedAt := q.now()
	q.listed(names, listedAt)
	// The server fails whenever it is asked about one router.
	now := start
	for range 10 {
		for chunk, asOf := q.nextFetch(false, now); len(chunk) > 0; chunk, asOf = q.nextFetch(false, now) {
			if slices.Contains(chunk, "r03") {
				q.fetched(chunk, asOf, nil, errAway, now)
			} else {
				q.fetched(chunk, asOf, routersNamed(chunk), nil, now)
			}
		}
		now = q.nextRetry(now)
	}
	if worked := drain(q, now); len(worked) != len(names)-1 || slices.Contains(worked, "r03") {
		t.Errorf("worked on %q, want all but r03", worked)
	}
	if q.entries["r03"].want == nil || q.complete(listedAt) {
		t.Error("the router that could not be fetched counts as answered")
	}
}

func TestOneWorkerHasARouterAtATime(t *testing.T) {
	q := synced("a", "b")
	q.hear(model.RouterNotice{Removed: ids{"a"}})
	first := q.nextWork(start)
	q.hear(model.RouterNotice{Removed: ids{"a", "b"}})
	expect(t, "work beside a's", drain(q, start), "b")
	first.worked(nil, start)
	expect(t, "work after it", drain(q, start), "a")
}

func TestAFailingRouterBacksOffUntilThereIsNews(t *testing.T) {
	q := synced("a", "b")
	q.hear(model.RouterNotice{Removed: ids{"a", "b"}})
	q.nextWork(start).worked(errAway, start)
	expect(t, "at once", drain(q, start), "b")
	if q.entries["a"].settled() {
		t.Error("the failed router counts as settled")
	}
	q.nextWork(later).worked(errAway, later)
	expect(t, "after the second failure", drain(q, later))
	q.hear(model.RouterNotice{Removed: ids{"a"}})
	expect(t, "after news", drain(q, later), "a")
}
