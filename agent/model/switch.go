package model

import (
	"errors"
)

// SwitchUpdate is a change to what the L2 agent should build. A key that is absent keeps its value.
//
// An update never refers to something that the agent lacks: a port comes with or after its groups, and a group with
// or after the address sets of its rules. A source that fails to fetch something sends nothing for it.
type SwitchUpdate struct {
	// Ports answers for plugged ports. Nil says that the port does not exist or is not bound to this node.
	Ports map[PortID]*Port
	// In Groups, AddressSets and Forwarding, nil drops the entry. An address set that is nil is an empty one.
	Groups      map[GroupID]*SecurityGroup
	AddressSets map[AddressSetID][]Member
	// Forwarding is used with l2population. It never names this node as a peer.
	Forwarding map[NetworkID]*Forwarding
	// Tunnels is used without l2population: true adds a tunnel to another node and false removes it.
	Tunnels map[Tunnel]bool
	// DVRMACs replaces the last one unless it is nil. With distributed routing the first comes no later than Synced.
	DVRMACs *DVRMACs
	// Release replaces the last one unless it is zero. A server shows it only by its ports, so it comes no later than
	// the first port does, and may be earlier than the server's if no object has changed in between.
	Release Release
	// Names replaces the last one unless it is nil.
	Names *Names

	// Synced says that every port of the first SwitchEvent has been answered. Until then nothing is swept.
	Synced bool
	// TunnelsSynced says that Tunnels and Forwarding are complete too. With l2population that takes longer, because
	// the server sends its entries only after ports have been reported up.
	TunnelsSynced bool
	// Revision grows with each state that the source has produced, so that status can say which one is applied.
	Revision uint64
	// Requests are behind this update, as far as the source knows.
	Requests Requests
}

// DVRMACs are the source MACs under which nodes send what their distributed routers have routed. A router's own MAC
// is the same on every node, so it must not be seen outside one.
type DVRMACs struct {
	Local MAC
	// Remote has those of all other nodes, sorted.
	Remote []MAC
}

// PortState is how far the L2 agent has got with a port.
type PortState uint8

// The states of a port.
const (
	// PortPlugged asks the source for the port. The source answers even if it has answered before.
	PortPlugged PortState = iota + 1
	// PortUp says that the port is wired. It is repeated after each answer for the port has been applied.
	PortUp
	// PortDown says that the port is plugged and bound here, but carries no traffic.
	PortDown
	// PortUnplugged says that the port has left the bridge. The agent has forgotten it.
	PortUnplugged
)

// SwitchEvent tells a source what happened on the node. The first one lists every plugged port and has Capabilities.
type SwitchEvent struct {
	Ports map[PortID]PortState
	// Replugged has the ports that have got a new device, as at a hard reboot, although they may never have been seen
	// without one. Whoever plugged them waits for them to go down and come up. PortUp follows, here or later.
	Replugged    []PortID
	Trunks       map[TrunkID]TrunkState
	Capabilities *Capabilities
	// Revision is that of the last update which the agent had taken in. A port that is up or down is so by that update.
	Revision uint64
}

// Capabilities is what the local Open vSwitch says it supports.
type Capabilities struct {
	DatapathTypes  []string
	InterfaceTypes []string
}

// SourceStatus describes an agent's link to its source of desired state.
type SourceStatus struct {
	// Kind is "neutron" or "topology".
	Kind string `json:"kind"`
	// Location is the broker's address without credentials, or the file's path.
	Location  string `json:"location"`
	Connected bool   `json:"connected"`
	// Error is why the source is not connected or why its last reload was refused.
	Error string `json:"error,omitempty"`
}

// Err returns nil if the source is connected, and otherwise says why not.
func (s SourceStatus) Err() error {
	if s.Connected {
		return nil
	}
	return errors.New(s.Kind + " source: " + s.Error)
}
