// Package zones keeps the firewall's conntrack zones from harming those who share them or the table. A Flusher deletes
// the connections of an address or zone that changes hands, and a Guard keeps any one zone from filling the table.
package zones

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/set"
)

// address is an address in a zone, or the whole zone if addr is the zero value.
type address struct {
	zone model.LocalVLAN
	addr netip.Addr
}

// recordPrefix begins the keys of the bridge's external_ids that say which port had an address last, as in
// shunt-holder:ZONE:ADDRESS=PORT.
const recordPrefix = "shunt-holder:"

// spareRecords is by how many the records may grow before those that are of no more use are looked for.
const spareRecords = 256

func (a address) key() string { return fmt.Sprintf("%s%d:%s", recordPrefix, a.zone, a.addr) }

func parseKey(key string) (address, bool) {
	rest, ours := strings.CutPrefix(key, recordPrefix)
	zoneText, addrText, _ := strings.Cut(rest, ":")
	zone, zoneErr := strconv.ParseUint(zoneText, 10, 12)
	addr, addrErr := netip.ParseAddr(addrText)
	return address{model.LocalVLAN(zone), addr}, ours && zoneErr == nil && addrErr == nil
}

// Flusher keeps the next holder of an address or zone from getting replies to connections that it never opened.
// Flushing revokes nothing, which flows alone do.
//
// An address is flushed when another port takes it, not when its port leaves: that VM may have migrated, and its peers
// on this node still need their half of each connection. Who had each address last is recorded in OVSDB, so that it is
// known after a restart.
//
// A nil Flusher does nothing. A Flusher is not safe for concurrent use.
type Flusher struct {
	table   ovs.Conntrack
	holders map[address]model.PortID
	// unrecorded has the addresses whose holder OVSDB may not have yet.
	unrecorded set.Of[address]
	// taken and released are what is yet to be flushed, before and after the flows are written.
	taken, released set.Of[address]
	// adopted has the ports that an agent which keeps no records has wired, until they are wired again.
	adopted set.Of[model.PortID]
	// pruned is the number of holders that the last Prune left.
	pruned int
}

// NewFlusher returns a Flusher that knows of no holder.
func NewFlusher(table ovs.Conntrack) *Flusher {
	return &Flusher{table: table, holders: map[address]model.PortID{}}
}

// Restore reads what the last agent recorded on the bridge. wired lists the ports that some agent has wired. One that
// is in no record was wired by an agent that keeps none, so the connections of its addresses are its own.
func (f *Flusher) Restore(bridge vswitch.Bridge, wired []model.PortID) {
	if f == nil {
		return
	}
	var recorded set.Of[model.PortID]
	for key, holder := range bridge.ExternalIDs {
		if a, ok := parseKey(key); ok {
			f.holders[a] = model.PortID(holder)
			recorded.Add(f.holders[a])
		}
	}
	for _, id := range wired {
		f.adopted.Put(id, !recorded.Has(id))
	}
}

// Open notes that a network has been given a zone that it did not have before.
func (f *Flusher) Open(zone model.LocalVLAN) {
	if f != nil {
		f.forget(zone)
		f.taken.Add(address{zone: zone})
	}
}

// Close notes that a zone's network has left the node.
func (f *Flusher) Close(zone model.LocalVLAN) {
	if f != nil {
		f.forget(zone)
		f.released.Add(address{zone: zone})
	}
}

func (f *Flusher) forget(zone model.LocalVLAN) {
	for a := range f.holders {
		if a.zone == zone {
			delete(f.holders, a)
			delete(f.taken, a)
			f.unrecorded.Add(a)
		}
	}
}

// Take notes that a port is being wired with these addresses.
func (f *Flusher) Take(zone model.LocalVLAN, port model.PortID, addrs []netip.Addr) {
	if f == nil {
		return
	}
	for _, addr := range addrs {
		a := address{zone, addr}
		holder, held := f.holders[a]
		if holder == port {
			continue
		}
		f.holders[a] = port
		f.unrecorded.Add(a)
		if held && !f.adopted.Has(port) {
			f.taken.Add(a)
		}
	}
	delete(f.adopted, port)
}

// Owes reports whether any of the addresses may still have the connections of an earlier holder.
func (f *Flusher) Owes(zone model.LocalVLAN, addrs []netip.Addr) bool {
	return f != nil && (f.taken.Has(address{zone: zone}) ||
		slices.ContainsFunc(addrs, func(addr netip.Addr) bool { return f.taken.Has(address{zone, addr}) }))
}

// FlushTaken deletes the connections of what has a new holder. It belongs before the write of that holder's flows.
// What fails is tried again by the next call.
func (f *Flusher) FlushTaken(ctx context.Context) error {
	if f == nil {
		return nil
	}
	return f.flush(ctx, f.taken)
}

// FlushReleased empties the closed zones. It belongs after the write that removes their flows.
func (f *Flusher) FlushReleased(ctx context.Context) error {
	if f == nil {
		return nil
	}
	return f.flush(ctx, f.released)
}

// flush goes on after a failure, and returns the first in an order that is the same each time.
func (f *Flusher) flush(ctx context.Context, pending set.Of[address]) (first error) {
	for _, a := range slices.SortedFunc(maps.Keys(pending), compare) {
		var err error
		if a.addr.IsValid() {
			err = f.table.FlushAddress(ctx, a.zone, a.addr)
		} else {
			err = f.table.FlushZone(ctx, a.zone)
		}
		if err == nil {
			delete(pending, a)
		}
		first = cmp.Or(first, err)
	}
	return first
}

func compare(a, b address) int { return cmp.Or(cmp.Compare(a.zone, b.zone), a.addr.Compare(b.addr)) }

// Record adds to txn the records that the bridge lacks. An address keeps its earlier holder there until it is flushed.
func (f *Flusher) Record(txn *ovs.Txn, bridge vswitch.Bridge) {
	if f == nil {
		return
	}
	changes := map[string]string{}
	for a := range f.unrecorded {
		switch holder := string(f.holders[a]); {
		case f.taken.Has(a):
		case bridge.ExternalIDs[a.key()] == holder:
			delete(f.unrecorded, a)
		default:
			changes[a.key()] = holder
		}
	}
	txn.SetBridgeIDs(bridge.Name, changes)
}

// Prune forgets the addresses that no port has and that have no connections, once many have gathered. has reports
// whether a port still has an address.
func (f *Flusher) Prune(ctx context.Context, has func(model.PortID, netip.Addr) bool) error {
	if f == nil || len(f.holders) < f.pruned+spareRecords {
		return nil
	}
	defer func() { f.pruned = len(f.holders) }()
	unused := maps.Clone(f.holders)
	maps.DeleteFunc(unused, func(a address, holder model.PortID) bool { return has(holder, a.addr) })
	if len(unused) < spareRecords/2 {
		return nil
	}
	connections, err := f.table.Dump(ctx, 0)
	if err != nil {
		return err
	}
	for _, c := range connections {
		delete(unused, address{c.Zone, c.Source})
		delete(unused, address{c.Zone, c.Destination})
	}
	for a := range unused {
		delete(f.holders, a)
		f.unrecorded.Add(a)
	}
	return nil
}
