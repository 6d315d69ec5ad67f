package ovs

import (
	"cmp"
	"slices"

	"shunt/agent/model"
)

// Interface is an interface together with its port. The maps are shared and must not be changed.
type Interface struct {
	Name   string
	Bridge string
	// Type is empty for an ordinary network device, or else "internal", "patch", "vxlan" and so on.
	Type        string
	Options     map[string]string
	ExternalIDs map[string]string
	// OFPort is zero until ovs-vswitchd has opened the device. If it cannot, Error says why.
	OFPort model.OFPort
	Error  string
	// Index is the kernel's ifindex, or zero.
	Index int
	MTU   int
	// PolicingRate and PolicingPacketRate limit what the interface receives, in kbit/s and kpps. Zero is no limit.
	PolicingRate, PolicingPacketRate int64
	Port                             Port
}

const portIDKey = "iface-id"

// PortID returns the Neutron port that is plugged into the interface, if any.
func (i Interface) PortID() model.PortID { return model.PortID(i.ExternalIDs[portIDKey]) }

// IsKernelDevice reports whether the interface is an ordinary network device, and not one that OVS makes.
func (i Interface) IsKernelDevice() bool { return i.Type == "" || i.Type == "system" }

// Port is the part of an Interface that a bond's members share.
type Port struct {
	Name string
	// Tag is zero if the port has none.
	Tag model.LocalVLAN
	// Access says that neither vlan_mode nor trunks is set, so that Tag alone decides the port's VLAN.
	Access      bool
	OtherConfig map[string]string
	// QoSType is the type of the port's QoS row, such as "linux-htb", or empty.
	QoSType string

	id uuid
}

// Bridge is a bridge's configuration.
type Bridge struct {
	Name     string
	Datapath model.Datapath
	// Secure says that the bridge forwards nothing while it has no flows.
	Secure      bool
	Protocols   []string
	Controllers []string
	OtherConfig map[string]string
	ExternalIDs map[string]string
	Snooping    bool
	// These say whether the bridge copies or samples its traffic.
	Mirrors, SFlow, IPFIX, NetFlow bool
}

// System is what holds for the whole switch.
type System struct {
	OtherConfig     map[string]string
	DPDKInitialized bool
	Capabilities    model.Capabilities
}

// Interface returns the interface of that name, on whichever bridge it is.
func (db *DB) Interface(name string) (Interface, bool) {
	db.mu.Lock()
	defer db.mu.Unlock()
	id, ok := db.replica.interfaceByName[name]
	if !ok {
		return Interface{}, false
	}
	return db.replica.describeInterface(id), true
}

// Interfaces returns the interfaces of all bridges, sorted by name.
func (db *DB) Interfaces() []Interface {
	db.mu.Lock()
	defer db.mu.Unlock()
	all := make([]Interface, 0, len(db.replica.interfaces))
	for id := range db.replica.interfaces {
		all = append(all, db.replica.describeInterface(id))
	}
	slices.SortFunc(all, func(a, b Interface) int { return cmp.Compare(a.Name, b.Name) })
	return all
}

// Bridge returns the bridge of that name.
func (db *DB) Bridge(name string) (Bridge, bool) {
	db.mu.Lock()
	defer db.mu.Unlock()
	for _, row := range db.replica.bridges {
		if row.Name == name {
			return db.replica.describeBridge(row), true
		}
	}
	return Bridge{}, false
}

// Bridges returns all bridges, sorted by name.
func (db *DB) Bridges() []Bridge {
	db.mu.Lock()
	defer db.mu.Unlock()
	var all []Bridge
	for _, row := range db.replica.bridges {
		all = append(all, db.replica.describeBridge(row))
	}
	slices.SortFunc(all, func(a, b Bridge) int { return cmp.Compare(a.Name, b.Name) })
	return all
}

// System returns the Open_vSwitch row.
func (db *DB) System() System {
	db.mu.Lock()
	defer db.mu.Unlock()
	row := db.replica.system
	return System{
		OtherConfig:     row.OtherConfig,
		DPDKInitialized: row.DPDKInitialized,
		Capabilities:    model.Capabilities{DatapathTypes: row.DatapathTypes, InterfaceTypes: row.InterfaceTypes},
	}
}

func (r *replica) describeInterface(id uuid) Interface {
	row := r.interfaces[id]
	iface := Interface{
		Name:               row.Name,
		Type:               row.Type,
		Options:            row.Options,
		ExternalIDs:        row.ExternalIDs,
		OFPort:             model.OFPort(max(row.OFPort.value(), 0)),
		Error:              row.Error.value(),
		Index:              row.Index.value(),
		MTU:                row.MTU.value(),
		PolicingRate:       row.PolicingRate,
		PolicingPacketRate: row.PolicingPacketRate,
	}
	portID := r.parent[id]
	if port := r.ports[portID]; port != nil {
		iface.Port = Port{
			Name:        port.Name,
			Tag:         model.LocalVLAN(port.Tag.value()),
			Access:      len(port.VLANMode) == 0 && len(port.Trunks) == 0,
			OtherConfig: port.OtherConfig,
			id:          portID,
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

func (r *replica) describeBridge(row *bridgeRow) Bridge {
	bridge := Bridge{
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
