package ovs

import (
	"fmt"
	"maps"
	"slices"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
)

// SetTag makes the port of that name an access port of a VLAN. The port may be one that this transaction adds.
func (t *Txn) SetTag(bridge, name string, vlan model.SegmentID) {
	t.alters(vswitch.Interface{Bridge: bridge, Name: name}, fmt.Sprint("tag=", vlan))
	t.update("Port", where("name", name), row{"tag": vlan, "vlan_mode": set[string]{}, "trunks": set[int]{}})
}

// SetExternalIDs sets keys of an interface's external_ids, and leaves the others.
func (t *Txn) SetExternalIDs(iface vswitch.Interface, ids map[string]string) {
	t.alters(iface, describeKeys("external_ids", ids)[1:])
	t.mutate("Interface", where("name", iface.Name),
		mutation{"external_ids", "delete", set[string](slices.Sorted(maps.Keys(ids)))}, mutation{"external_ids", "insert", dict(ids)})
}

// DeleteBridge deletes a bridge with its ports. The transaction fails if db has not heard of all of them.
func (t *Txn) DeleteBridge(db *DB, name string) {
	db.mu.Lock()
	defer db.mu.Unlock()
	for id, bridge := range db.replica.bridges {
		if bridge.Name != name {
			continue
		}
		t.notes(name, model.Remove, "bridge", name)
		t.operations = append(t.operations, operation{
			Op: "wait", Table: "Bridge", Where: where("_uuid", id), Timeout: new(0),
			Columns: []string{"ports"}, Until: "==", Rows: []row{{"ports": bridge.Ports}},
			failure: "bridge " + name + " changed as it was about to be deleted",
		})
		t.mutate(database, everyRow, mutation{"bridges", "delete", id})
	}
}
