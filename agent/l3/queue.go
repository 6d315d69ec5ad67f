package l3

import (
	"cmp"
	"slices"
	"time"

	"shunt/agent/l3/apply"
	"shunt/agent/l3/plan"
	"shunt/agent/model"
)

// maxChunk is how many routers are fetched in one call. The first are being built while the rest are fetched.
const maxChunk = 16

// A tick orders events. Data is as old as the tick at which it was asked for.
type tick uint64

// queue knows what is to be done for each router, and in which order. It does no I/O.
type queue struct {
	entries map[model.RouterID]*entry
	clock   tick
}

// entry is all that is known about one router.
type entry struct {
	id model.RouterID
	// want is the source's word as of asOf, which is zero if there is none yet. Nil says that the router is not here.
	want *model.Router
	asOf tick
	// noticed is when the router was last said to have changed, and asked when the newest fetch of it began.
	noticed, asked tick
	// notified says that a notice is behind the pending work, which then goes ahead of a full sync.
	notified bool
	fetches  int
	fetch    retry

	// dirty says that want has not been applied, and recheck that the node is to be compared with it again.
	dirty, recheck bool
	// working says that a worker has the router, and applying that it was dirty then.
	working, applying bool
	// served is when a worker last took the router.
	served    tick
	work      retry
	namespace *apply.Router
	built     outcome

	reports reports
	ha      haState
	// requests has those that the log is yet to name as applied.
	requests []heardRequest
}

func newQueue() *queue { return &queue{entries: map[model.RouterID]*entry{}} }

func (q *queue) now() tick {
	q.clock++
	return q.clock
}

func (q *queue) entry(id model.RouterID) *entry {
	if q.entries[id] == nil {
		q.entries[id] = &entry{id: id}
	}
	return q.entries[id]
}

// outdated reports whether the router has changed since its data was asked for.
func (e *entry) outdated() bool { return e.noticed > e.asOf }

func (e *entry) settled() bool { return !e.outdated() && !e.dirty && !e.applying }

// learn takes the source's word for the router, unless a newer one is known.
func (e *entry) learn(want *model.Router, asOf tick) {
	if asOf > e.asOf {
		e.want, e.asOf, e.dirty = want, asOf, true
		e.work.at = time.Time{}
	}
}

func (e *entry) uses(networks []model.NetworkID) bool {
	if e.want == nil {
		// A router that is being fetched may turn out to, and its data may predate the change.
		return e.fetches > 0
	}
	return (e.want.Gateway != nil && slices.Contains(networks, e.want.Gateway.Network)) ||
		slices.ContainsFunc(e.want.Interfaces, func(p model.RouterPort) bool { return slices.Contains(networks, p.Network) })
}

func (q *queue) hear(notice model.RouterNotice) {
	for _, id := range notice.Removed {
		e := q.entry(id)
		e.learn(nil, q.now())
		e.hearRequest(notice.Request, e.asOf)
		e.notified, e.fetch = true, retry{}
	}
	changed := func(e *entry) {
		e.noticed, e.notified, e.fetch.at = q.now(), true, time.Time{}
		e.hearRequest(notice.Request, e.noticed)
	}
	for _, id := range notice.Changed {
		changed(q.entry(id))
	}
	for _, e := range q.entries {
		if len(notice.Networks) > 0 && e.uses(notice.Networks) {
			changed(e)
		}
	}
}

// listed starts a full sync with the routers that the source listed at asOf. Those that it left out are fetched too:
// only the answer for a router itself removes it.
func (q *queue) listed(ids []model.RouterID, asOf tick) {
	for _, id := range ids {
		q.entry(id)
	}
	for _, e := range q.entries {
		e.noticed = max(e.noticed, asOf)
		// The source answers again, so there is no need to wait. The count stays, and keeps a bad router apart.
		e.fetch.at = time.Time{}
	}
}

// nextFetch takes a chunk of outdated routers, either notified ones or the others.
func (q *queue) nextFetch(notified bool, now time.Time) (ids []model.RouterID, asOf tick) {
	var due []*entry
	for _, e := range q.entries {
		if e.outdated() && e.noticed > e.asked && e.notified == notified && e.fetch.ready(now) {
			due = append(due, e)
		}
	}
	if len(due) == 0 {
		return nil, 0
	}
	slices.SortFunc(due, func(a, b *entry) int {
		return cmp.Or(cmp.Compare(a.fetch.failures, b.fetch.failures), cmp.Compare(a.noticed, b.noticed), cmp.Compare(a.id, b.id))
	})
	// Each failure halves the chunk. That helps a server which times out, and isolates a router that it chokes on.
	failures := due[0].fetch.failures
	asOf = q.now()
	for _, e := range due[:min(len(due), max(1, maxChunk>>failures))] {
		if e.fetch.failures == failures {
			e.asked = asOf
			e.fetches++
			ids = append(ids, e.id)
		}
	}
	return ids, asOf
}

// fetched takes the answer to a fetch. An error removes nothing.
func (q *queue) fetched(ids []model.RouterID, asOf tick, routers []*model.Router, err error, now time.Time) {
	found := map[model.RouterID]*model.Router{}
	for _, r := range routers {
		found[r.ID] = r
	}
	var next time.Time
	for _, id := range ids {
		e := q.entries[id]
		e.fetches--
		switch {
		case err == nil:
			e.learn(found[id], asOf)
			e.fetch = retry{}
		case e.asked == asOf && e.outdated():
			e.asked = 0
			e.fetch.record(err, now)
			// One time for all lets them be asked for together again.
			next = cmp.Or(next, e.fetch.at)
			e.fetch.at = next
		}
	}
}

// nextWork takes the router that a worker should see to next: notified ones, then those of a full sync, then routine
// checks, and within each kind the one that has waited longest. It returns nil if there is none.
func (q *queue) nextWork(now time.Time) *entry {
	rank := func(e *entry) int {
		switch {
		case e.dirty && e.notified:
			return 0
		case e.dirty:
			return 1
		}
		return 2
	}
	var next *entry
	for _, e := range q.entries {
		if (e.dirty || e.recheck) && !e.working && e.work.ready(now) &&
			(next == nil || cmp.Or(cmp.Compare(rank(e), rank(next)), cmp.Compare(e.served, next.served), cmp.Compare(e.id, next.id)) < 0) {
			next = e
		}
	}
	if next != nil {
		next.working, next.applying, next.served = true, next.dirty, q.now()
		next.dirty, next.recheck = false, false
	}
	return next
}

// putOff has the worker's job repeated at due, if that is set.
func (e *entry) putOff(due time.Time) {
	if !due.IsZero() && !e.dirty {
		e.dirty, e.work.at = true, due
	}
}

// worked notes that the worker is done with e.
func (e *entry) worked(err error, now time.Time) {
	superseded := e.dirty
	e.working, e.applying, e.dirty = false, false, e.dirty || err != nil
	e.work.record(err, now)
	if superseded {
		e.work.at = time.Time{}
	}
	e.notified = e.notified && !e.settled()
}

func (q *queue) recheckAll() {
	for _, e := range q.entries {
		e.recheck = e.checkable()
	}
}

// recheckDevices has the routers checked that have lost one of the named devices, or wait for it to be wired.
func (q *queue) recheckDevices(lost map[string]bool) {
	isLost := func(ns *plan.Namespace) bool {
		return slices.ContainsFunc(ns.Devices, func(d plan.Device) bool { return lost[d.Name] })
	}
	for _, e := range q.entries {
		if e.checkable() && slices.ContainsFunc(e.built.plan.Namespaces(), isLost) {
			e.recheck = true
		}
		// A worker may have looked at the port just before it changed.
		if e.want != nil && e.want.VRRP != nil && (e.working || e.waitsForHAPort()) {
			if _, changed := lost[e.want.VRRP.Device()]; changed {
				e.requeue()
			}
		}
	}
}

func (e *entry) waitsForHAPort() bool {
	return e.checkable() && e.built.plan.HA() != nil && e.built.plan.HA().Waiting()
}

// checkable reports whether the router has been built, and is the agent's to repair.
func (e *entry) checkable() bool { return e.built.plan != nil && e.built.refusal == nil }

// complete reports whether the source has answered for every router, at least once since the given tick.
func (q *queue) complete(since tick) bool {
	for _, e := range q.entries {
		if e.asOf < since {
			return false
		}
	}
	return true
}

// prune forgets routers that are gone, unless an older word on them may still arrive.
func (q *queue) prune(syncing bool) {
	for id, e := range q.entries {
		if !syncing && e.want == nil && e.settled() && !e.working && e.fetches == 0 && e.reports.idle() {
			delete(q.entries, id)
		}
	}
}

func (q *queue) nextRetry(now time.Time) time.Time {
	var next time.Time
	for _, e := range q.entries {
		next = earliestAfter(now, next, e.fetch.at, e.work.at, e.reports.at, e.ha.reportAt)
	}
	return next
}

func (q *queue) counts() model.RouterCounts {
	var counts model.RouterCounts
	for _, e := range q.entries {
		if built := e.built.plan; built != nil {
			counts.Routers++
			counts.Interfaces += len(built.Router.Interfaces)
			counts.FloatingIPs += len(built.FloatingIPs)
			if built.Router.Gateway != nil {
				counts.Gateways++
			}
		}
	}
	return counts
}
