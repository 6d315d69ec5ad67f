package vswitch

import "shunt/agent/model"

// PortSpec describes a port with one interface.
type PortSpec struct {
	Bridge string
	Name   string
	// Type is empty for a network device that exists already.
	Type        string
	Options     map[string]string
	ExternalIDs map[string]string
	// MTU is requested for the interface unless it is zero.
	MTU int
	// Dead starts the port in the dead VLAN, where it stays until an L2 agent wires it.
	Dead bool
}

// VIFExternalIDs returns the external_ids by which an L2 agent recognises a Neutron port.
func VIFExternalIDs(id model.PortID, mac model.MAC) map[string]string {
	return map[string]string{PortIDKey: string(id), "iface-status": "active", "attached-mac": mac.String()}
}

// BridgeSpec describes a bridge that an agent programs.
type BridgeSpec struct {
	Name     string
	Datapath model.Datapath
	// Controller is the target of the Controller row that a bridge without one gets.
	Controller string
	// MACTableSize is zero to leave a size that is set alone.
	MACTableSize int
	// IGMP is nil to leave the bridge's snooping alone.
	IGMP *model.IGMPSettings
}

// ShapedPort is a Neutron port's interface, and the limits that it should have.
type ShapedPort struct {
	Interface
	QoS model.QoS
}
