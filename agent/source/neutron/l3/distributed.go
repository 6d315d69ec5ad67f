package l3

import (
	"slices"
	"sync"
	"time"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
)

// distributedRouters remembers the node's distributed routers. Each port that comes or goes changes their neighbours
// on every node, and the server must not be asked for the whole router each time.
type distributedRouters struct {
	mu      sync.Mutex
	routers map[model.RouterID]*distributedRouter
	ports   cache.Neighbours
	// listed has the subnets whose ports have been asked for since the moment of the last full sync.
	listed   map[string]bool
	fullSync cache.Moment
}

type distributedRouter struct {
	// current lacks the neighbours. It is nil unless the server has told of no other change since it was asked for.
	current *model.Router
	// asked is when the one fetch began whose answer may be kept, or zero.
	asked cache.Moment
	// hosted says that the agent has been given the router, and attachments has the subnets that it may have with it.
	hosted      bool
	attachments []attachment
}

// routerFetch is one attempt to fetch routers, which need not turn out to be distributed.
type routerFetch struct {
	ids  []model.RouterID
	asOf cache.Moment
	// attachments are those of the answer.
	attachments map[model.RouterID][]attachment
}

// begin returns those of the routers that are known to be current, and a fetch for the others.
func (d *distributedRouters) begin(ids []model.RouterID) (known []*model.Router, fetch routerFetch) {
	d.mu.Lock()
	defer d.mu.Unlock()
	fetch = routerFetch{asOf: d.ports.Tick(), attachments: map[model.RouterID][]attachment{}}
	for _, id := range ids {
		if d.routers[id] == nil {
			d.routers[id] = new(distributedRouter)
		}
		if r := d.routers[id]; r.current != nil {
			known = append(known, d.withNeighbours(r.current, r.attachments))
		} else {
			r.asked, fetch.ids = fetch.asOf, append(fetch.ids, id)
		}
	}
	return known, fetch
}

// finish takes the answer to a fetch, and returns it with the neighbours.
func (d *distributedRouters) finish(fetch routerFetch, answer []*model.Router) (complete []*model.Router) {
	d.mu.Lock()
	defer d.mu.Unlock()
	found := map[model.RouterID]*model.Router{}
	for _, router := range answer {
		found[router.ID], complete = router, append(complete, d.withNeighbours(router, fetch.attachments[router.ID]))
	}
	for _, id := range fetch.ids {
		switch r, router := d.routers[id], found[id]; {
		case r == nil || r.current != nil:
		case r.asked != fetch.asOf:
			// Otherwise two related routers could go on outdating each other's fetches.
			r.hosted = r.hosted || router != nil
			r.attachments = slices.Concat(r.attachments, fetch.attachments[id])
		case router == nil || !router.Distributed && router.Invalid == nil:
			delete(d.routers, id)
		case router.Invalid != nil:
			r.hosted = true
		default:
			*r = distributedRouter{current: router, hosted: true, attachments: fetch.attachments[id]}
		}
	}
	return complete
}

// absent returns those of the routers that the agent has not been given.
func (d *distributedRouters) absent(ids []model.RouterID) []model.RouterID {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.DeleteFunc(ids, func(id model.RouterID) bool {
		r := d.routers[id]
		return r != nil && r.hosted
	})
}

// outdate must come before the agent gets the notice.
func (d *distributedRouters) outdate(notice model.RouterNotice) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, id := range notice.Removed {
		delete(d.routers, id)
	}
	subnets := map[string]bool{}
	for id, r := range d.routers {
		if notice.FullSync || len(notice.Networks) > 0 || slices.Contains(notice.Changed, id) {
			r.current, r.asked = nil, 0
		}
		for _, a := range r.attachments {
			subnets[a.subnet] = true
		}
	}
	if notice.FullSync {
		d.ports.Sweep(time.Now().Add(-cache.Retention), func(q cache.Query) bool { return subnets[q.ID] })
		d.listed, d.fullSync = map[string]bool{}, d.ports.Tick()
	}
}
