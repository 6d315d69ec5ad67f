package ovs

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
)

// inactivityProbe is the stock agent's probe interval for managers and controllers, in milliseconds.
const inactivityProbe = 10000

// Txn collects changes for DB.Apply. The zero value is empty and ready for use.
type Txn struct {
	operations []operation
	// intents say the same to a rehearsal.
	intents []intent
}

// Empty reports whether the transaction changes nothing.
func (t *Txn) Empty() bool { return len(t.operations) == 0 }

// AddPort adds a port. The transaction fails if the name is taken or the bridge is missing.
func (t *Txn) AddPort(spec vswitch.PortSpec) {
	t.intend(addsPort(spec))
	t.operations = append(t.operations, operation{
		Op: "wait", Table: "Bridge", Where: where("name", spec.Bridge), Timeout: new(0),
		Columns: []string{"name"}, Until: "==", Rows: []row{{"name": spec.Bridge}},
		failure: fmt.Sprintf("bridge %s does not exist", spec.Bridge),
	})
	t.mutate("Bridge", where("name", spec.Bridge), mutation{"ports", "insert", t.insertPort(spec)})
}

func (t *Txn) insertPort(spec vswitch.PortSpec) namedUUID {
	iface := row{"name": spec.Name, "type": spec.Type, "options": dict(spec.Options), "external_ids": dict(spec.ExternalIDs)}
	if spec.MTU != 0 {
		iface["mtu_request"] = spec.MTU
	}
	port := row{"name": spec.Name, "interfaces": t.insert("Interface", iface)}
	if spec.Dead {
		maps.Copy(port, deadVLAN)
	}
	return t.insert("Port", port)
}

// DeletePort removes the port that holds iface.
func (t *Txn) DeletePort(iface vswitch.Interface) {
	t.intend(removesPort(iface))
	t.mutate("Bridge", where("name", iface.Bridge), mutation{"ports", "delete", uuid(iface.Port.Row)})
}

// EnsurePort makes the port of spec exist on its bridge with its type and options, given what db has now.
func (t *Txn) EnsurePort(db *DB, spec vswitch.PortSpec) {
	iface, exists := db.Interface(spec.Name)
	switch {
	case !exists:
		t.AddPort(spec)
	case iface.Bridge != spec.Bridge:
		t.DeletePort(iface)
		t.AddPort(spec)
	case iface.Type != spec.Type || !maps.Equal(iface.Options, spec.Options):
		t.intend(altersPort(spec))
		t.update("Interface", where("name", spec.Name), row{"type": spec.Type, "options": dict(spec.Options)})
	}
}

// SetMTU requests an MTU for an interface. ovs-vswitchd overrides one that is set on an internal port by other means.
func (t *Txn) SetMTU(name string, mtu int) {
	t.update("Interface", where("name", name), row{"mtu_request": mtu})
}

// deadVLAN makes a port a trunk that carries only the dead VLAN. As access ports, dead ports would reach each other.
var deadVLAN = row{"tag": model.DeadVLAN, "vlan_mode": "trunk", "trunks": model.DeadVLAN}

// SetDead puts a port in the dead VLAN.
func (t *Txn) SetDead(port vswitch.Port) {
	t.intend(tagsPort(port, model.DeadVLAN, nil))
	t.update("Port", where("_uuid", uuid(port.Row)), deadVLAN)
}

// SetVLAN makes a port an access port. In its other_config, keys of config are set, or removed if they are empty.
func (t *Txn) SetVLAN(port vswitch.Port, vlan model.LocalVLAN, config map[string]string) {
	t.intend(tagsPort(port, vlan, config))
	t.update("Port", where("_uuid", uuid(port.Row)), row{"tag": vlan, "vlan_mode": set[string]{}, "trunks": set[int]{}})
	t.setConfig("Port", where("_uuid", uuid(port.Row)), config)
}

// EnsurePortConfig sets keys in the other_config of the port that holds iface.
func (t *Txn) EnsurePortConfig(iface vswitch.Interface, config map[string]string) {
	if missing := unmet(iface.Port.OtherConfig, config); len(missing) > 0 {
		t.intend(configuresPort(iface, missing))
		t.setConfig("Port", where("_uuid", uuid(iface.Port.Row)), missing)
	}
}

// unmet returns the wanted numbers and booleans that a column lacks. OVS reads "True", as Python spells it, too.
func unmet(have, wanted map[string]string) map[string]string {
	missing := maps.Clone(wanted)
	maps.DeleteFunc(missing, func(key, value string) bool { return strings.EqualFold(have[key], value) })
	return missing
}

// SetBridgeIDs sets keys of a bridge's external_ids, and removes those whose value is empty.
func (t *Txn) SetBridgeIDs(bridge string, ids map[string]string) {
	if len(ids) > 0 {
		t.setKeys("Bridge", where("name", bridge), "external_ids", ids)
	}
}

func (t *Txn) setConfig(table string, rows []condition, config map[string]string) {
	t.setKeys(table, rows, "other_config", config)
}

// setKeys sets keys of a column, and removes those whose value is empty.
func (t *Txn) setKeys(table string, rows []condition, column string, config map[string]string) {
	values := maps.Clone(config)
	maps.DeleteFunc(values, func(_, value string) bool { return value == "" })
	t.mutate(table, rows,
		mutation{column, "delete", set[string](slices.Sorted(maps.Keys(config)))},
		mutation{column, "insert", dict(values)})
}

// protocols are the OpenFlow versions of a stock bridge. Bundles need 1.4.
var protocols = set[string]{"OpenFlow10", "OpenFlow13", "OpenFlow14"}

// macTableSize is the default of the stock agent's bridge_mac_table_size.
const macTableSize = "50000"

func bridgeConfig(spec vswitch.BridgeSpec, bridge vswitch.Bridge) map[string]string {
	config := map[string]string{"mac-table-size": cmp.Or(bridge.OtherConfig["mac-table-size"], macTableSize)}
	if spec.MACTableSize != 0 {
		config["mac-table-size"] = strconv.Itoa(spec.MACTableSize)
	}
	if spec.IGMP != nil && spec.IGMP.Snooping {
		config["mcast-snooping-disable-flood-unregistered"] = strconv.FormatBool(!spec.IGMP.FloodUnregistered)
	}
	return config
}

// EnsureBridge makes a bridge exist in secure mode, given what db has now. A Controller row that is there stays,
// because ovs-vswitchd flushes every flow when the first is added or the last removed.
func (t *Txn) EnsureBridge(db *DB, spec vswitch.BridgeSpec) {
	bridge, exists := db.Bridge(spec.Name)
	if !exists {
		t.intend(addsBridge(spec))
		local := t.insertPort(vswitch.PortSpec{Name: spec.Name, Type: "internal"})
		t.mutate(database, everyRow, mutation{"bridges", "insert", t.insert("Bridge", row{"name": spec.Name, "ports": local})})
	}
	named := where("name", spec.Name)
	if !bridge.Secure || bridge.Datapath != spec.Datapath {
		t.intend(altersBridge(spec.Name, "fail_mode=secure datapath_type="+string(spec.Datapath)))
		t.update("Bridge", named, row{"fail_mode": "secure", "datapath_type": spec.Datapath})
	}
	if slices.ContainsFunc(protocols, func(p string) bool { return !slices.Contains(bridge.Protocols, p) }) {
		t.intend(altersBridge(spec.Name, "protocols="+strings.Join(protocols, ",")))
		t.mutate("Bridge", named, mutation{"protocols", "insert", protocols})
	}
	if spec.IGMP != nil && spec.IGMP.Snooping != bridge.Snooping {
		t.intend(altersBridge(spec.Name, "mcast_snooping_enable="+strconv.FormatBool(spec.IGMP.Snooping)))
		t.update("Bridge", named, row{"mcast_snooping_enable": spec.IGMP.Snooping})
	}
	if missing := unmet(bridge.OtherConfig, bridgeConfig(spec, bridge)); len(missing) > 0 {
		t.intend(altersBridge(spec.Name, strings.TrimSpace(describeKeys("other_config", missing))))
		t.setConfig("Bridge", named, missing)
	}
	if len(bridge.Controllers) == 0 && spec.Controller != "" {
		t.intend(altersBridge(spec.Name, "controller="+spec.Controller))
		t.update("Bridge", named, row{"controller": t.insert("Controller", row{
			"target": spec.Controller, "connection_mode": "out-of-band", "inactivity_probe": inactivityProbe,
		})})
	}
}

// The parts of an operation, as in RFC 7047, section 5.2.
type (
	row       map[string]any
	condition [3]any
	mutation  [3]any
)

type operation struct {
	Op        string      `json:"op"`
	Table     string      `json:"table"`
	Where     []condition `json:"where,omitzero"`
	Row       row         `json:"row,omitzero"`
	Rows      []row       `json:"rows,omitzero"`
	Columns   []string    `json:"columns,omitzero"`
	Mutations []mutation  `json:"mutations,omitzero"`
	Until     string      `json:"until,omitzero"`
	Timeout   *int        `json:"timeout,omitzero"`
	UUIDName  string      `json:"uuid-name,omitzero"`

	// failure replaces the server's words if the operation fails.
	failure string
}

type result struct {
	Error   string `json:"error"`
	Details string `json:"details"`
	Rows    []struct {
		NextCfg int64 `json:"next_cfg"`
	} `json:"rows"`
}

var everyRow = []condition{}

func where(column string, value any) []condition { return []condition{{column, "==", value}} }

func (t *Txn) insert(table string, values row) namedUUID {
	name := "row" + strconv.Itoa(len(t.operations))
	t.operations = append(t.operations, operation{Op: "insert", Table: table, Row: values, UUIDName: name})
	return namedUUID(name)
}

func (t *Txn) update(table string, rows []condition, values row) {
	t.operations = append(t.operations, operation{Op: "update", Table: table, Where: rows, Row: values})
}

func (t *Txn) mutate(table string, rows []condition, mutations ...mutation) {
	t.operations = append(t.operations, operation{Op: "mutate", Table: table, Where: rows, Mutations: mutations})
}

// transact returns at least one result for each operation, or an error.
func transact(ctx context.Context, conn *rpcConn, operations []operation) ([]result, error) {
	params := []any{database}
	for _, op := range operations {
		params = append(params, op)
	}
	var results []result
	if err := conn.call(ctx, "transact", params, func(data json.RawMessage) error { return json.Unmarshal(data, &results) }); err != nil {
		return nil, err
	}
	for i, r := range results {
		switch {
		case r.Error == "":
		case i < len(operations) && operations[i].failure != "":
			return nil, errors.New(operations[i].failure)
		default:
			return nil, fmt.Errorf("%s: %s", r.Error, r.Details)
		}
	}
	if len(results) < len(operations) {
		return nil, fmt.Errorf("the server answered %d of %d operations", len(results), len(operations))
	}
	return results, nil
}
