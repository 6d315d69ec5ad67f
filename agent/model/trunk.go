package model

// TrunkID names a trunk: a Neutron UUID, or in a topology file the name of its parent port.
type TrunkID string

// TrunkBridgePrefix begins the name of the bridge that os-vif makes for a trunk, and plugs the parent port into.
const TrunkBridgePrefix = "tbr-"

// Trunk lets the VM behind its parent port reach further ports by VLAN tags.
type Trunk struct {
	ID       TrunkID
	Subports []Subport
}

// Subport is a port within a trunk. The L2 agent plugs it, and then asks the source for it as for any other port.
type Subport struct {
	Port PortID
	MAC  MAC
	// VLAN is the tag that the VM sees, from 1 to 4094. It has nothing to do with the segment of the port's network.
	VLAN SegmentID
}

// TrunkState is how far the L2 agent has got with a trunk. It is repeated after each answer for the parent port.
type TrunkState string

// The states of a trunk, spelt as Neutron spells them.
const (
	// TrunkActive says that every subport is plugged.
	TrunkActive TrunkState = "ACTIVE"
	// TrunkDegraded says that some subport could not be plugged.
	TrunkDegraded TrunkState = "DEGRADED"
)
