// Package vswitch describes the rows of Open vSwitch's database as plain values: those that exist, and those that
// should.
package vswitch

import "shunt/agent/model"

// Interface is an interface together with its port. The maps are shared and must not be changed.
type Interface struct {
	Name   string
	Bridge string
	// Type is empty for an ordinary network device, or else "internal", "patch", "vxlan" and so on.
	Type        string
	Options     map[string]string
	ExternalIDs map[string]string
	OtherConfig map[string]string
	// OFPort is zero until ovs-vswitchd has opened the device. If it cannot, Error says why.
	OFPort model.OFPort
	Error  string
	// Index is the kernel's ifindex, or zero.
	Index int
	MTU   int
	// PolicingRate and PolicingPacketRate limit what the interface receives, in kbit/s and kpps. Zero is no limit.
	PolicingRate, PolicingPacketRate int64
	// PolicingBurst goes with PolicingRate, and is in kbit.
	PolicingBurst int64
	// InService is set for a leg of a bond, if it has a link and LACP has not given it up.
	InService bool
	Port      Port
}

// PortIDKey is the key of an interface's external_ids that names its Neutron port.
const PortIDKey = "iface-id"

// PortID returns the Neutron port that is plugged into the interface, if any.
func (i Interface) PortID() model.PortID { return model.PortID(i.ExternalIDs[PortIDKey]) }

// IsKernelDevice reports whether the interface is an ordinary network device, and not one that OVS makes.
func (i Interface) IsKernelDevice() bool { return i.Type == "" || i.Type == "system" }

// Supersedes reports whether the interface is newer than another that claims to be the same Neutron port.
func (i Interface) Supersedes(other Interface) bool {
	return i.OFPort > other.OFPort || i.OFPort == other.OFPort && i.Name > other.Name
}

// Entrance is where a port's packets enter OVS. Those of a trunk's subport have a VLAN tag there.
type Entrance struct {
	Interface
	VLAN model.SegmentID
}

// Same reports whether two entrances are one device with one tag.
func (e Entrance) Same(other Entrance) bool {
	return e.Name == other.Name && e.Index == other.Index && e.VLAN == other.VLAN
}

// MaxDeviceName is the kernel's limit on the length of a device's name.
const MaxDeviceName = 15

// HTB is the type of QoS row that shapes what a kernel device sends by its qdisc.
const HTB = "linux-htb"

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
	// BondMode is empty unless the port is a bond. ActiveLeg is then the MAC of the leg that takes what has no other.
	BondMode, ActiveLeg string
	// Row is the UUID of the port's row.
	Row string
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
