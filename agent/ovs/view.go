package ovs

import (
	"cmp"
	"slices"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
)

// Interface returns the interface of that name, on whichever bridge it is.
func (db *DB) Interface(name string) (vswitch.Interface, bool) {
	db.mu.Lock()
	defer db.mu.Unlock()
	id, ok := db.replica.interfaceByName[name]
	if !ok {
		return vswitch.Interface{}, false
	}
	return db.replica.describeInterface(id), true
}

// Interfaces returns the interfaces of all bridges, sorted by name.
func (db *DB) Interfaces() []vswitch.Interface {
	db.mu.Lock()
	defer db.mu.Unlock()
	all := make([]vswitch.Interface, 0, len(db.replica.interfaces))
	for id := range db.replica.interfaces {
		all = append(all, db.replica.describeInterface(id))
	}
	slices.SortFunc(all, func(a, b vswitch.Interface) int { return cmp.Compare(a.Name, b.Name) })
	return all
}

// Bridge returns the bridge of that name.
func (db *DB) Bridge(name string) (vswitch.Bridge, bool) {
	db.mu.Lock()
	defer db.mu.Unlock()
	for _, row := range db.replica.bridges {
		if row.Name == name {
			return db.replica.describeBridge(row), true
		}
	}
	return vswitch.Bridge{}, false
}

// Bridges returns all bridges, sorted by name.
func (db *DB) Bridges() []vswitch.Bridge {
	db.mu.Lock()
	defer db.mu.Unlock()
	var all []vswitch.Bridge
	for _, row := range db.replica.bridges {
		all = append(all, db.replica.describeBridge(row))
	}
	slices.SortFunc(all, func(a, b vswitch.Bridge) int { return cmp.Compare(a.Name, b.Name) })
	return all
}

// System returns the Open_vSwitch row.
func (db *DB) System() vswitch.System {
	db.mu.Lock()
	defer db.mu.Unlock()
	row := db.replica.system
	return vswitch.System{
		OtherConfig:     row.OtherConfig,
		DPDKInitialized: row.DPDKInitialized,
		Capabilities:    model.Capabilities{DatapathTypes: row.DatapathTypes, InterfaceTypes: row.InterfaceTypes},
	}
}

func (r *replica) describeInterface(id uuid) vswitch.Interface {
	row := r.interfaces[id]
	iface := vswitch.Interface{
		Name:               row.Name,
		Type:               row.Type,
		Options:            row.Options,
		ExternalIDs:        row.ExternalIDs,
		OtherConfig:        row.OtherConfig,
		OFPort:             model.OFPort(max(row.OFPort.value(), 0)),
		Error:              row.Error.value(),
		Index:              row.Index.value(),
		MTU:                row.MTU.value(),
		PolicingRate:       row.PolicingRate,
		PolicingBurst:      row.PolicingBurst,
		PolicingPacketRate: row.PolicingPacketRate,
	}
	portID := r.parent[id]
	if port := r.ports[portID]; port != nil {
		iface.Port = vswitch.Port{
			Name:        port.Name,
			Tag:         model.LocalVLAN(port.Tag.value()),
			Access:      len(port.VLANMode) == 0 && len(port.Trunks) == 0,
			OtherConfig: port.OtherConfig,
			Row:         string(portID),
		}
		if len(port.Interfaces) > 1 {
			iface.Port.BondMode, iface.Port.ActiveLeg = cmp.Or(port.BondMode.value(), "active-backup"), port.ActiveLeg.value()
			iface.InService = row.LinkState.value() == "up" && !slices.Contains(row.LACPCurrent, false)
		}
		if qos := r.qos[port.QoS.value()]; qos != nil {
			iface.Port.QoSType = qos.Type
		}
	}
	if bridge := r.bridges[r.parent[portID]]; bridge != nil {
		iface.Bridge = bridge.Name
	}
	return iface
}

func (r *replica) describeBridge(row *bridgeRow) vswitch.Bridge {
	bridge := vswitch.Bridge{
		Name:        row.Name,
		Datapath:    cmp.Or(model.Datapath(row.DatapathType), model.KernelDatapath),
		Secure:      row.FailMode.value() == "secure",
		Protocols:   row.Protocols,
		OtherConfig: row.OtherConfig,
		ExternalIDs: row.ExternalIDs,
		Snooping:    row.Snooping,
		Mirrors:     len(row.Mirrors) > 0,
		SFlow:       len(row.SFlow) > 0,
		IPFIX:       len(row.IPFIX) > 0,
		NetFlow:     len(row.NetFlow) > 0,
	}
	for _, id := range row.Controllers {
		if controller := r.controllers[id]; controller != nil {
			bridge.Controllers = append(bridge.Controllers, controller.Target)
		}
	}
	return bridge
}
