package ovs

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
)

// Diff returns the transaction that makes rows so, given the interfaces that exist.
func (db *DB) Diff(have map[string]vswitch.Interface, rows vswitch.Rows) *Txn {
	t := new(Txn)
	for _, spec := range rows.Bridges {
		bridge, _ := db.Bridge(spec.Name)
		t.ensureBridge(bridge, spec)
	}
	for _, name := range rows.RemovedPorts {
		if iface, exists := have[name]; exists {
			t.DeletePort(iface)
		}
	}
	for _, spec := range rows.Ports {
		t.ensurePort(have[spec.Name], spec)
	}
	for _, tag := range rows.Tags {
		t.ensureTag(tag)
	}
	for name, ids := range rows.Labels {
		t.ensureLabels(have[name], ids)
	}
	for _, name := range rows.RemovedBridges {
		t.deleteBridge(db, name)
	}
	return t
}

func (t *Txn) ensurePort(have vswitch.Interface, spec vswitch.PortSpec) {
	// An interface of another Neutron port is in that port's VLAN, so it must not be taken over as it is.
	id := model.PortID(spec.ExternalIDs[vswitch.PortIDKey])
	if have.Bridge != spec.Bridge || id != "" && id != have.PortID() {
		if have.Name != "" {
			t.DeletePort(have)
		}
		t.AddPort(spec)
		have = vswitch.Interface{Name: spec.Name, Bridge: spec.Bridge, Type: spec.Type, Options: spec.Options, ExternalIDs: spec.ExternalIDs}
	}
	named := where("name", spec.Name)
	if have.Type != spec.Type || !maps.Equal(have.Options, spec.Options) {
		t.notes(spec.Bridge, model.Alter, "port", describePort(spec))
		t.update("Interface", named, row{"type": spec.Type, "options": dict(spec.Options)})
	}
	t.ensureLabels(have, spec.ExternalIDs)
	if spec.VLAN != 0 && (model.SegmentID(have.Port.Tag) != spec.VLAN || !have.Port.Access) {
		t.alters(have, fmt.Sprint("tag=", spec.VLAN))
		t.update("Port", named, accessPort(int(spec.VLAN)))
	}
	if missing := unmet(have.Port.OtherConfig, spec.Config); len(missing) > 0 {
		t.alters(have, describeKeys("other_config", missing))
		t.setConfig("Port", named, missing)
	}
}

func accessPort(tag int) row {
	return row{"tag": tag, "vlan_mode": set[string]{}, "trunks": set[int]{}}
}

// lacks reports whether a column has another value for any of the wanted keys.
func lacks(have, wanted map[string]string) bool {
	for key, value := range wanted {
		if have[key] != value {
			return true
		}
	}
	return false
}

// unmet returns the wanted numbers and booleans that a column lacks. OVS reads "True", as Python spells it, too.
func unmet(have, wanted map[string]string) map[string]string {
	missing := maps.Clone(wanted)
	maps.DeleteFunc(missing, func(key, value string) bool { return strings.EqualFold(have[key], value) })
	return missing
}

func (t *Txn) ensureLabels(have vswitch.Interface, ids map[string]string) {
	if lacks(have.ExternalIDs, ids) {
		t.alters(have, describeKeys("external_ids", ids))
		t.setKeys("Interface", where("name", have.Name), "external_ids", ids)
	}
}

func (t *Txn) ensureTag(tag vswitch.Tag) {
	if lacks(tag.Interface.OtherConfig, tag.InterfaceConfig) {
		t.alters(tag.Interface, "hints"+cmp.Or(describeKeys("other_config", tag.InterfaceConfig), " removed"))
		t.setConfig("Interface", where("name", tag.Interface.Name), tag.InterfaceConfig)
	}
	have, dead := tag.Interface.Port, tag.VLAN == model.DeadVLAN
	if have.Tag == tag.VLAN && (dead || have.Access) && !lacks(have.OtherConfig, tag.Config) {
		return
	}
	t.alters(tag.Interface, fmt.Sprintf("tag=%d%s", tag.VLAN, describeKeys("other_config", tag.Config)))
	port := where("_uuid", uuid(have.Row))
	if dead {
		t.update("Port", port, deadVLAN)
		return
	}
	t.update("Port", port, accessPort(int(tag.VLAN)))
	t.setConfig("Port", port, tag.Config)
}

// protocols are the OpenFlow versions of a stock bridge. Bundles need 1.4.
var protocols = set[string]{"OpenFlow10", "OpenFlow13", "OpenFlow14"}

// macTableSize is the default of the stock agent's bridge_mac_table_size.
const macTableSize = "50000"

func bridgeConfig(have vswitch.Bridge, spec vswitch.BridgeSpec) map[string]string {
	config := map[string]string{"mac-table-size": cmp.Or(have.OtherConfig["mac-table-size"], macTableSize)}
	if spec.MACTableSize != 0 {
		config["mac-table-size"] = strconv.Itoa(spec.MACTableSize)
	}
	maps.Copy(config, spec.Config)
	return config
}

// ensureBridge makes a bridge exist in secure mode. A Controller row that is there stays, because ovs-vswitchd flushes
// every flow when the first is added or the last removed.
func (t *Txn) ensureBridge(have vswitch.Bridge, spec vswitch.BridgeSpec) {
	if have.Name == "" {
		t.notes(spec.Name, model.Add, "bridge", spec.Name)
		local := t.insertPort(vswitch.PortSpec{Name: spec.Name, Type: "internal"})
		t.mutate(database, everyRow, mutation{"bridges", "insert", t.insert("Bridge", row{"name": spec.Name, "ports": local})})
	}
	named := where("name", spec.Name)
	alters := func(text string) { t.notes(spec.Name, model.Alter, "bridge", strings.TrimSpace(text)) }
	if !have.Secure || have.Datapath != spec.Datapath {
		alters("fail_mode=secure datapath_type=" + string(spec.Datapath))
		t.update("Bridge", named, row{"fail_mode": "secure", "datapath_type": spec.Datapath})
	}
	if slices.ContainsFunc(protocols, func(p string) bool { return !slices.Contains(have.Protocols, p) }) {
		alters("protocols=" + strings.Join(protocols, ","))
		t.mutate("Bridge", named, mutation{"protocols", "insert", protocols})
	}
	if spec.Snooping != nil && *spec.Snooping != have.Snooping {
		alters("mcast_snooping_enable=" + strconv.FormatBool(*spec.Snooping))
		t.update("Bridge", named, row{"mcast_snooping_enable": *spec.Snooping})
	}
	if lacks(have.ExternalIDs, spec.ExternalIDs) {
		alters(describeKeys("external_ids", spec.ExternalIDs))
		t.SetBridgeIDs(spec.Name, spec.ExternalIDs)
	}
	if missing := unmet(have.OtherConfig, bridgeConfig(have, spec)); len(missing) > 0 {
		alters(describeKeys("other_config", missing))
		t.setConfig("Bridge", named, missing)
	}
	if len(have.Controllers) == 0 && spec.Controller != "" {
		alters("controller=" + spec.Controller)
		t.update("Bridge", named, row{"controller": t.insert("Controller", row{
			"target": spec.Controller, "connection_mode": "out-of-band", "inactivity_probe": inactivityProbe,
		})})
	}
}

// deleteBridge deletes a bridge with its ports. The transaction fails if db has not heard of all of them.
func (t *Txn) deleteBridge(db *DB, name string) {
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
