package vswitch

import (
	"shunt/agent/model"
	"shunt/flows"
)

// Rows says what some rows should be. They are written in one transaction, and rows that it does not name stay as they are.
type Rows struct {
	Bridges []BridgeSpec
	Ports   []PortSpec
	Tags    []Tag
	// Labels has keys for the external_ids of interfaces that others have made, by the interfaces' names.
	Labels map[string]map[string]string
	// RemovedPorts names interfaces whose ports should not exist.
	RemovedPorts, RemovedBridges []string
}

// Tag puts the port of an interface into a local VLAN, which may be the dead one.
type Tag struct {
	Interface Interface
	VLAN      model.LocalVLAN
	// Config has keys for the port's other_config. An empty value stands for an absent key.
	Config map[string]string
	// InterfaceConfig is the same for the interface's.
	InterfaceConfig map[string]string
}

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
	// VLAN makes the port an access port unless it is zero.
	VLAN model.SegmentID
	// Config has keys for the port's other_config.
	Config map[string]string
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
	// Snooping is nil to leave the bridge's IGMP snooping alone.
	Snooping *bool
	// Config and ExternalIDs have keys for other_config and external_ids. An empty value stands for an absent key.
	Config, ExternalIDs map[string]string
}

// ShapedPort is a Neutron port's interface, and the limits that it should have.
type ShapedPort struct {
	Interface
	QoS model.QoS
	// Meters are recorded on the port, where a stock agent of Release will look for them.
	Meters  flows.Meters
	Release model.Release
}
