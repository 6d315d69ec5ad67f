package ovs

import (
	"encoding/json"
	"fmt"
	"reflect"
)

// The rows that are monitored. Columns that change all the time, such as statistics, are left out.
type (
	systemRow struct {
		CurCfg          int64       `json:"cur_cfg"`
		OtherConfig     dict        `json:"other_config"`
		DPDKInitialized bool        `json:"dpdk_initialized"`
		DatapathTypes   set[string] `json:"datapath_types"`
		InterfaceTypes  set[string] `json:"iface_types"`
	}
	bridgeRow struct {
		Name         string      `json:"name"`
		Ports        set[uuid]   `json:"ports"`
		DatapathType string      `json:"datapath_type"`
		FailMode     set[string] `json:"fail_mode"`
		Protocols    set[string] `json:"protocols"`
		Controllers  set[uuid]   `json:"controller"`
		OtherConfig  dict        `json:"other_config"`
		ExternalIDs  dict        `json:"external_ids"`
		Snooping     bool        `json:"mcast_snooping_enable"`
		Mirrors      set[uuid]   `json:"mirrors"`
		SFlow        set[uuid]   `json:"sflow"`
		IPFIX        set[uuid]   `json:"ipfix"`
		NetFlow      set[uuid]   `json:"netflow"`
	}
	portRow struct {
		Name        string      `json:"name"`
		Interfaces  set[uuid]   `json:"interfaces"`
		Tag         set[uint16] `json:"tag"`
		Trunks      set[uint16] `json:"trunks"`
		VLANMode    set[string] `json:"vlan_mode"`
		OtherConfig dict        `json:"other_config"`
		QoS         set[uuid]   `json:"qos"`
		BondMode    set[string] `json:"bond_mode"`
		ActiveLeg   set[string] `json:"bond_active_slave"`
	}
	interfaceRow struct {
		Name               string      `json:"name"`
		Type               string      `json:"type"`
		Options            dict        `json:"options"`
		ExternalIDs        dict        `json:"external_ids"`
		OtherConfig        dict        `json:"other_config"`
		OFPort             set[int64]  `json:"ofport"`
		Index              set[int]    `json:"ifindex"`
		MTU                set[int]    `json:"mtu"`
		Error              set[string] `json:"error"`
		LinkState          set[string] `json:"link_state"`
		LACPCurrent        set[bool]   `json:"lacp_current"`
		PolicingRate       int64       `json:"ingress_policing_rate"`
		PolicingBurst      int64       `json:"ingress_policing_burst"`
		PolicingPacketRate int64       `json:"ingress_policing_kpkts_rate"`
	}
	qosRow struct {
		Type        string   `json:"type"`
		Queues      queueMap `json:"queues"`
		OtherConfig dict     `json:"other_config"`
		ExternalIDs dict     `json:"external_ids"`
	}
	queueRow struct {
		OtherConfig dict `json:"other_config"`
		ExternalIDs dict `json:"external_ids"`
	}
	controllerRow struct {
		Target string `json:"target"`
	}
)

// reopens reports whether the row's device is there after it was missing, or is another of the same name.
func (row *interfaceRow) reopens(old *interfaceRow) bool {
	was, is := old.Index.value(), row.Index.value()
	return row.OFPort.value() > 0 && (old.OFPort.value() < 0 || was != 0 && is != 0 && was != is)
}

// tableUpdate holds the changed rows of one table. New is nil for a deleted row, and complete otherwise.
type tableUpdate[R any] map[string]struct {
	New *R `json:"new"`
}

type tableUpdates struct {
	System      tableUpdate[systemRow]     `json:"Open_vSwitch"`
	Bridges     tableUpdate[bridgeRow]     `json:"Bridge"`
	Ports       tableUpdate[portRow]       `json:"Port"`
	Interfaces  tableUpdate[interfaceRow]  `json:"Interface"`
	QoS         tableUpdate[qosRow]        `json:"QoS"`
	Queues      tableUpdate[queueRow]      `json:"Queue"`
	Controllers tableUpdate[controllerRow] `json:"Controller"`
}

// schema is the part of a database's schema that says which columns exist.
type schema struct {
	Tables map[string]struct {
		Columns map[string]json.RawMessage `json:"columns"`
	} `json:"tables"`
}

type monitorRequest struct {
	Columns []string `json:"columns"`
}

// monitorRequests asks for the columns of the row types. One that an older server lacks stays zero.
func (s schema) monitorRequests() map[string]monitorRequest {
	rows := map[string]reflect.Type{
		"Open_vSwitch": reflect.TypeFor[systemRow](),
		"Bridge":       reflect.TypeFor[bridgeRow](),
		"Port":         reflect.TypeFor[portRow](),
		"Interface":    reflect.TypeFor[interfaceRow](),
		"QoS":          reflect.TypeFor[qosRow](),
		"Queue":        reflect.TypeFor[queueRow](),
		"Controller":   reflect.TypeFor[controllerRow](),
	}
	requests := map[string]monitorRequest{}
	for table, row := range rows {
		var request monitorRequest
		for field := range row.Fields() {
			if column := field.Tag.Get("json"); s.Tables[table].Columns[column] != nil {
				request.Columns = append(request.Columns, column)
			}
		}
		requests[table] = request
	}
	return requests
}

// replica is the local copy of the monitored tables.
type replica struct {
	system      systemRow
	bridges     map[uuid]*bridgeRow
	ports       map[uuid]*portRow
	interfaces  map[uuid]*interfaceRow
	qos         map[uuid]*qosRow
	queues      map[uuid]*queueRow
	controllers map[uuid]*controllerRow

	interfaceByName map[string]uuid
	// parent leads from an interface to its port, and from a port to its bridge.
	parent map[uuid]uuid
}

func newReplica() *replica {
	return &replica{
		bridges:         map[uuid]*bridgeRow{},
		ports:           map[uuid]*portRow{},
		interfaces:      map[uuid]*interfaceRow{},
		qos:             map[uuid]*qosRow{},
		queues:          map[uuid]*queueRow{},
		controllers:     map[uuid]*controllerRow{},
		interfaceByName: map[string]uuid{},
		parent:          map[uuid]uuid{},
	}
}

// apply takes in one transaction's updates and adds what they touched to changes.
func (r *replica) apply(data json.RawMessage, changes *Changes) error {
	var u tableUpdates
	if err := json.Unmarshal(data, &u); err != nil {
		return fmt.Errorf("decode an update: %w", err)
	}
	// Old names go first: a transaction may delete a row and give its name to another.
	for id, row := range u.Interfaces {
		old := r.interfaces[uuid(id)]
		if old != nil {
			delete(r.interfaceByName, old.Name)
			changes.touch(old.Name)
		}
		if row.New != nil {
			changes.attach(old, row.New)
		}
	}
	store(r.interfaces, u.Interfaces)
	store(r.ports, u.Ports)
	store(r.bridges, u.Bridges)
	store(r.qos, u.QoS)
	store(r.queues, u.Queues)
	store(r.controllers, u.Controllers)

	for id, row := range u.Interfaces {
		if row.New == nil {
			delete(r.parent, uuid(id))
			continue
		}
		r.interfaceByName[row.New.Name] = uuid(id)
		changes.touch(row.New.Name)
	}
	for id, row := range u.Ports {
		if row.New == nil {
			delete(r.parent, uuid(id))
			continue
		}
		for _, child := range row.New.Interfaces {
			r.parent[child] = uuid(id)
		}
		r.touchPort(uuid(id), changes)
	}
	for id, row := range u.Bridges {
		if row.New == nil {
			continue
		}
		for _, child := range row.New.Ports {
			if r.parent[child] != uuid(id) {
				r.parent[child] = uuid(id)
				r.touchPort(child, changes)
			}
		}
	}
	if len(u.QoS) > 0 {
		for id, port := range r.ports {
			if _, changed := u.QoS[string(port.QoS.value())]; changed {
				r.touchPort(id, changes)
			}
		}
	}
	for _, row := range u.System {
		if row.New != nil {
			r.system.CurCfg = row.New.CurCfg // It moves with every transaction, and is not worth reporting.
			changes.Config = changes.Config || !reflect.DeepEqual(r.system, *row.New)
			r.system = *row.New
		}
	}
	changes.Config = changes.Config || len(u.Bridges)+len(u.Controllers)+len(u.QoS)+len(u.Queues) > 0
	return nil
}

func (r *replica) touchPort(id uuid, changes *Changes) {
	if port := r.ports[id]; port != nil {
		for _, child := range port.Interfaces {
			if row := r.interfaces[child]; row != nil {
				changes.touch(row.Name)
			}
		}
	}
}

func store[R any](rows map[uuid]*R, update tableUpdate[R]) {
	for id, row := range update {
		if row.New == nil {
			delete(rows, uuid(id))
		} else {
			rows[uuid(id)] = row.New
		}
	}
}
