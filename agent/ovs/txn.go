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
	changes    []model.Change
}

// Empty reports whether the transaction changes nothing.
func (t *Txn) Empty() bool { return len(t.operations) == 0 }

// Changes says in words what the transaction does.
func (t *Txn) Changes() []model.Change { return t.changes }

func (t *Txn) notes(place string, action model.Action, kind, text string) {
	t.changes = append(t.changes, model.Change{Place: place, Action: action, Kind: kind, Text: text})
}

func (t *Txn) alters(iface vswitch.Interface, text string) {
	t.notes(iface.Bridge, model.Alter, "port", iface.Name+" "+strings.TrimSpace(text))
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

// AddPort adds a port. The transaction fails if the name is taken or the bridge is missing.
func (t *Txn) AddPort(spec vswitch.PortSpec) {
	t.notes(spec.Bridge, model.Add, "port", describePort(spec))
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
	t.notes(iface.Bridge, model.Remove, "port", iface.Name)
	t.mutate("Bridge", where("name", iface.Bridge), mutation{"ports", "delete", uuid(iface.Port.Row)})
}

// deadVLAN makes a port a trunk that carries only the dead VLAN. As access ports, dead ports would reach each other.
var deadVLAN = row{"tag": model.DeadVLAN, "vlan_mode": "trunk", "trunks": model.DeadVLAN}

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
