package ovs

import (
	"cmp"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
)

// rehearsal takes the transactions of a DB that must not write.
type rehearsal struct {
	changes []model.Change
	// rows counts the rows that were made up.
	rows int
}

// An intent is the meaning of some of a transaction's operations.
type intent func(*rehearsal, *replica)

// NewRehearsal returns a client that never writes to the server, not even to open its manager port. Its copy is the
// database at the time of connecting. Apply records what a transaction would do, and adds, alters and removes the
// copy's interfaces as the server would, so that the caller can go on as if it had been committed.
func NewRehearsal(settings model.OVSSettings) *DB {
	db := NewDB(settings)
	db.rehearsal = new(rehearsal)
	return db
}

// localSocket is where ovsdb-server listens whether or not its manager port is open.
func localSocket(settings model.OVSSettings) string { return filepath.Join(settings.RunDir, "db.sock") }

// Rehearsed returns what the transactions given to a rehearsal would have changed.
func (db *DB) Rehearsed() []model.Change {
	db.mu.Lock()
	defer db.mu.Unlock()
	return slices.Clone(db.rehearsal.changes)
}

func (db *DB) rehearse(txn *Txn) {
	db.mu.Lock()
	defer db.mu.Unlock()
	for _, intent := range txn.intents {
		intent(db.rehearsal, db.replica)
	}
}

func (s *rehearsal) note(place string, action model.Action, kind, text string) {
	s.changes = append(s.changes, model.Change{Place: place, Action: action, Kind: kind, Text: text})
}

func (s *rehearsal) newID() uuid {
	s.rows++
	return uuid(fmt.Sprint("rehearsed", s.rows))
}

func (t *Txn) intend(i intent) { t.intents = append(t.intents, i) }

func addsBridge(spec vswitch.BridgeSpec) intent {
	return func(s *rehearsal, r *replica) {
		r.bridges[s.newID()] = &bridgeRow{Name: spec.Name, DatapathType: string(spec.Datapath)}
		s.note(spec.Name, model.Add, "bridge", spec.Name)
	}
}

func altersBridge(name, text string) intent {
	return func(s *rehearsal, _ *replica) { s.note(name, model.Alter, "bridge", text) }
}

// addsPort gives the port a number that is free. OVS may pick another.
func addsPort(spec vswitch.PortSpec) intent {
	return func(s *rehearsal, r *replica) {
		var highest model.OFPort
		for id := range r.interfaces {
			if iface := r.describeInterface(id); iface.Bridge == spec.Bridge && iface.OFPort < firstReservedPort {
				highest = max(highest, iface.OFPort)
			}
		}
		iface, port := s.newID(), s.newID()
		r.interfaces[iface] = &interfaceRow{Name: spec.Name, Type: spec.Type, Options: spec.Options, OFPort: set[int64]{int64(highest) + 1}}
		r.ports[port] = &portRow{Name: spec.Name, Interfaces: set[uuid]{iface}}
		r.interfaceByName[spec.Name], r.parent[iface] = iface, port
		for id, bridge := range r.bridges {
			if bridge.Name == spec.Bridge {
				r.parent[port] = id
			}
		}
		s.note(spec.Bridge, model.Add, "port", describePort(spec))
	}
}

// firstReservedPort is OFPP_MAX.
const firstReservedPort model.OFPort = 0xff00

func altersPort(spec vswitch.PortSpec) intent {
	return func(s *rehearsal, r *replica) {
		row := r.interfaces[r.interfaceByName[spec.Name]]
		row.Type, row.Options = spec.Type, spec.Options
		s.note(spec.Bridge, model.Alter, "port", describePort(spec))
	}
}

func removesPort(iface vswitch.Interface) intent {
	return func(s *rehearsal, r *replica) {
		delete(r.interfaces, r.interfaceByName[iface.Name])
		delete(r.interfaceByName, iface.Name)
		s.note(iface.Bridge, model.Remove, "port", iface.Name)
	}
}

func tagsPort(port vswitch.Port, vlan model.LocalVLAN, config map[string]string) intent {
	return func(s *rehearsal, r *replica) {
		text := fmt.Sprintf("%s tag=%d%s", port.Name, vlan, describeKeys("other_config", config))
		s.note(r.bridges[r.parent[uuid(port.Row)]].Name, model.Alter, "port", text)
	}
}

func configuresPort(iface vswitch.Interface, config map[string]string) intent {
	return func(s *rehearsal, _ *replica) {
		s.note(iface.Bridge, model.Alter, "port", iface.Port.Name+describeKeys("other_config", config))
	}
}

func describePort(spec vswitch.PortSpec) string {
	return spec.Name + " type=" + cmp.Or(spec.Type, "system") + describeKeys("options", spec.Options)
}

func describeKeys(column string, values map[string]string) string {
	var text strings.Builder
	for _, key := range slices.Sorted(maps.Keys(values)) {
		if values[key] != "" {
			fmt.Fprintf(&text, " %s:%s=%s", column, key, values[key])
		}
	}
	return text.String()
}
