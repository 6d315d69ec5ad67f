package lifetime

import (
	"shunt/agent/model"
	"shunt/loader"
	"shunt/maps"
)

// Tables says which conntrack tables a Keeper looks after.
type Tables int

// The L2 agent keeps the zones of the node's ports, and the L3 agent the routers.
const (
	Zones Tables = iota
	Routers
)

// An entryKey names a conntrack entry. router is zero for the node's own table.
type entryKey struct {
	router maps.RouterKey
	zone   model.Zone
	tuple  model.Tuple
}

// entriesOf appends the keys of a connection's entries.
func (t Tables) entriesOf(keys []entryKey, c maps.Connection) []entryKey {
	there, back := c.Directions[0], c.Directions[1]
	if t == Routers {
		if there.Router != 0 {
			keys = append(keys, entryKey{router: there.Router, tuple: there.Tuple})
		}
		if back.Router != 0 && back.Router != there.Router {
			keys = append(keys, entryKey{router: back.Router, tuple: back.Tuple})
		}
		return keys
	}
	if there.Zone != 0 {
		keys = append(keys, entryKey{zone: there.Zone, tuple: there.Tuple})
	}
	shared := back.Zone == there.Zone && back.Source == there.Destination && back.Destination == there.Source
	if back.Zone != 0 && !shared {
		keys = append(keys, entryKey{zone: back.Zone, tuple: back.Tuple})
	}
	return keys
}

// each runs work in the namespace of every table that is wanted. A router that has gone is left out.
func (t Tables) each(wanted func(maps.RouterKey) bool, work func(maps.RouterKey) error) error {
	if t == Zones {
		return work(0)
	}
	return loader.InRouters(wanted, work)
}
