package admin

import (
	"net/netip"

	"shunt/agent/model"
)

// Wiring is what the L2 agent has compiled its flows from. Unlike the status it is no public interface: only the
// binary that serves it reads it.
type Wiring struct {
	Settings model.SwitchSettings
	PinPath  string
	Ports    []WiredPort
	Groups   map[model.GroupID]*model.SecurityGroup
	// AddressSets has the members of the sets that Groups refer to.
	AddressSets map[model.AddressSetID][]model.Member
	Networks    []WiredNetwork
	Names       model.Names
}

// WiredPort is a port that has flows.
type WiredPort struct {
	*model.Port
	Device string
	OFPort model.OFPort
	VLAN   model.LocalVLAN
	// Zone is zero unless a firewall has given the port a conntrack zone.
	Zone model.Zone
}

// WiredNetwork is a network's segment on the node.
type WiredNetwork struct {
	ID      model.NetworkID
	Segment model.Segment
	VLAN    model.LocalVLAN
	// Peers are where its floods go. Remotes are known only with l2population.
	Peers   []netip.Addr
	Remotes []model.RemotePort
}
