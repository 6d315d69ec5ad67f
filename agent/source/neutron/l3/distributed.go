package l3

import (
	"maps"
	"net/netip"
	"slices"
	"sync"

	"shunt/agent/model"
)

// distributedRouters remembers the node's distributed routers. Each port that comes or goes changes their neighbours
// on every node, and the server must not be asked for the whole router each time. The zero value is ready for use.
type distributedRouters struct {
	mu      sync.Mutex
	routers map[model.RouterID]*distributedRouter
}

type distributedRouter struct {
	// current lacks the neighbours. It is nil unless the server has told of no other change since it was asked for.
	current *model.Router
	// latest is the one fetch whose answer may be kept, if any.
	latest *routerFetch
	// hosted says that the agent has been given the router.
	hosted bool
	tables map[tableKey]*neighbourTable
}

// tableKey has the port, because nothing is heard of a subnet between its removal from a router and its return.
type tableKey struct {
	port   model.PortID
	subnet string
	prefix netip.Prefix
}

// routerFetch is one attempt to fetch one router, which need not turn out to be distributed.
type routerFetch struct {
	router *distributedRouter
	// tables are those that the answer needs.
	tables map[tableKey]*neighbourTable
}

// begin returns those of the routers that are known to be current, and a fetch for each of the others.
func (d *distributedRouters) begin(ids []model.RouterID) (known []*model.Router, fetches map[model.RouterID]*routerFetch) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.routers == nil {
		d.routers = map[model.RouterID]*distributedRouter{}
	}
	fetches = map[model.RouterID]*routerFetch{}
	for _, id := range ids {
		r := d.routers[id]
		if r == nil {
			r = &distributedRouter{tables: map[tableKey]*neighbourTable{}}
			d.routers[id] = r
		}
		if r.current != nil {
			known = append(known, withNeighbours(r.current, r.tables))
			continue
		}
		r.latest = &routerFetch{r, map[tableKey]*neighbourTable{}}
		fetches[id] = r.latest
	}
	return known, fetches
}

// table must come before the call that loads it, or a change between the two would be missed.
func (d *distributedRouters) table(fetch *routerFetch, key tableKey) (table *neighbourTable, loaded bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if table = fetch.router.tables[key]; table == nil {
		table = new(neighbourTable)
		fetch.router.tables[key] = table
	}
	fetch.tables[key] = table
	return table, table.entries != nil
}

func (d *distributedRouters) load(table *neighbourTable, entries map[netip.Addr]neighbourEntry) {
	d.mu.Lock()
	defer d.mu.Unlock()
	table.load(entries)
}

// finish takes the answer to the fetches, and returns it with the neighbours.
func (d *distributedRouters) finish(fetches map[model.RouterID]*routerFetch, answer []*model.Router) []*model.Router {
	d.mu.Lock()
	defer d.mu.Unlock()
	found := map[model.RouterID]*model.Router{}
	complete := make([]*model.Router, len(answer))
	for i, router := range answer {
		found[router.ID], complete[i] = router, withNeighbours(router, fetches[router.ID].tables)
	}
	for id, fetch := range fetches {
		switch r, router := d.routers[id], found[id]; {
		case r == nil:
		case r.latest != fetch:
			// Otherwise two related routers could go on outdating each other's fetches.
			r.hosted = r.hosted || router != nil
		case router == nil || !router.Distributed && router.Invalid == nil:
			delete(d.routers, id)
		case router.Invalid != nil:
			r.hosted = true
		default:
			*r = distributedRouter{current: router, hosted: true, tables: fetch.tables}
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
	if notice.FullSync {
		clear(d.routers)
	}
	for _, id := range notice.Removed {
		delete(d.routers, id)
	}
	changed := notice.Changed
	if len(notice.Networks) > 0 {
		changed = slices.Collect(maps.Keys(d.routers))
	}
	for _, id := range changed {
		if r := d.routers[id]; r != nil {
			r.current, r.latest = nil, nil
		}
	}
}

// hear reports whether the change alters a router that the agent may have.
func (d *distributedRouters) hear(id model.RouterID, subnet string, change arpChange) (altered bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if r := d.routers[id]; r != nil {
		for key, table := range r.tables {
			if key.subnet == subnet && key.prefix.Contains(change.address) && table.apply(change) {
				altered = true
			}
		}
	}
	return altered
}

func withNeighbours(router *model.Router, tables map[tableKey]*neighbourTable) *model.Router {
	complete := *router
	complete.Interfaces = slices.Clone(router.Interfaces)
	for i := range complete.Interfaces {
		port := &complete.Interfaces[i]
		for key, table := range tables {
			if key.port != port.ID {
				continue
			}
			for address, entry := range table.entries {
				port.Neighbours = append(port.Neighbours, model.Neighbour{Address: address, MAC: entry.mac})
			}
		}
		slices.SortFunc(port.Neighbours, func(a, b model.Neighbour) int { return a.Address.Compare(b.Address) })
	}
	return &complete
}
