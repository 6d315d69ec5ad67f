// Package cache holds the newest known state of neutron-server's objects, however pushes and pulls are ordered.
// It does no I/O.
package cache

import (
	"fmt"
	"log/slog"
	"maps"
	"time"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

// Retention is how long an object that the node does not need is kept, and a deletion remembered. Until then a late
// push, or the reply to a slow pull, could bring back an older state.
const Retention = 30 * time.Minute

// Moment orders what the cache hears. A pull's result holds for the moment when it was asked for, not when it came.
type Moment uint64

// Cache mirrors the server's ports and what they refer to. But for Read, it is not safe for concurrent use.
type Cache struct {
	Ports         *Table[Port]
	Groups        *Table[Group]
	Rules         *Table[Rule]
	AddressGroups *Table[AddressGroup]
	Policies      *Table[model.QoS]
	Subnets       *Table[Subnet]
	Networks      *Table[Network]
	Trunks        *Table[Trunk]
	LocalIPs      *Table[LocalIP]
	Logs          *Table[Log]
	// Touched collects the queries whose answer may have changed. The caller clears it.
	Touched map[Query]bool

	tables map[rpc.Resource]anyTable
	log    *slog.Logger
	now    Moment
}

func newCache(log *slog.Logger) *Cache {
	return &Cache{log: log, tables: map[rpc.Resource]anyTable{}, Touched: map[Query]bool{}}
}

// Tick returns a moment later than all before it.
func (c *Cache) Tick() Moment {
	c.now++
	return c.now
}

// Pulled takes the answer to queries that were asked at asOf. What the answer lacks was gone by then. An object that
// cannot be read is taken for one that does not exist, and so allows nothing.
func (c *Cache) Pulled(kind *Kind, ids []string, objects []rpc.Object, asOf Moment) {
	returned := map[string]bool{}
	for _, o := range objects {
		r := c.tables[kind.Resource].read(o)
		r.store(asOf)
		for _, id := range r.ids {
			returned[id] = true
		}
		if r.err != nil {
			c.log.Warn("cannot use all of an object; what is left out allows nothing", "error", fmt.Sprintf("%.1000s", r.err))
		}
	}
	for _, id := range ids {
		c.Touched[kind.For(id)] = true
		for _, t := range c.tables {
			t.prune(kind.For(id), returned, asOf)
		}
	}
}

// News is a push that has been decoded.
type News struct {
	table   anyTable
	updated []reading
	// deleted and doubted are ids.
	deleted, doubted []string
}

// Read leaves the cache as it is, so any goroutine may call it. An error says that the news lacks a part of the push.
func (c *Cache) Read(resource rpc.Resource, p rpc.Push) (News, error) {
	if err := p.Check(); err != nil {
		return News{}, err
	}
	return c.tables[resource].readPush(p)
}

// Pushed stores news. It returns the queries whose answers that may have changed, and those that have to be pulled
// again. A push that cannot be read changes nothing, and its revision holds off no later one: if it stood for a real
// change, the pull finds that.
func (c *Cache) Pushed(n News) (touched map[Query]bool, doubted []Query) {
	earlier := c.Touched
	c.Touched = map[Query]bool{}
	for _, r := range n.updated {
		r.store(c.Tick())
	}
	for _, id := range n.deleted {
		n.table.delete(id)
	}
	for _, id := range n.doubted {
		doubted = append(doubted, n.table.queries(id)...)
	}
	touched, c.Touched = c.Touched, earlier
	maps.Copy(earlier, touched)
	return touched, doubted
}

// Sweep forgets what no query needs and what has not been heard of since cutoff.
func (c *Cache) Sweep(cutoff time.Time, needed func(Query) bool) {
	for _, t := range c.tables {
		t.sweep(cutoff, needed)
	}
}
