package model

import "net/netip"

// NetworkID names a network: a Neutron UUID, or a name in a topology file.
type NetworkID string

// NetworkType is the way in which a segment is carried between nodes.
type NetworkType string

// The network types, spelt as Neutron spells them.
const (
	NetworkLocal  NetworkType = "local"
	NetworkFlat   NetworkType = "flat"
	NetworkVLAN   NetworkType = "vlan"
	NetworkVXLAN  NetworkType = "vxlan"
	NetworkGRE    NetworkType = "gre"
	NetworkGeneve NetworkType = "geneve"
)

// Tunnelled reports whether segments of the type are carried in tunnels.
func (t NetworkType) Tunnelled() bool {
	return t == NetworkVXLAN || t == NetworkGRE || t == NetworkGeneve
}

// IDRange returns the first and the last id that a segment of the type may have. Both are zero if it has none.
func (t NetworkType) IDRange() (first, last SegmentID) {
	switch t {
	case NetworkVLAN:
		return 1, 4094
	case NetworkVXLAN, NetworkGeneve:
		return 0, 1<<24 - 1
	case NetworkGRE:
		return 0, 1<<32 - 1
	default:
		return 0, 0
	}
}

// DefaultVXLANPort is the UDP port that OVS uses unless it is given another.
const DefaultVXLANPort = 4789

// VXLANOverhead is what VXLAN over IPv4 adds to a guest's IP packet, in bytes.
const VXLANOverhead = 50

// SegmentID is a VLAN network's provider tag, a VXLAN or Geneve network's VNI, or a GRE network's key.
type SegmentID uint32

// Segment is the part of a network that reaches this node.
type Segment struct {
	Type NetworkType
	// PhysicalNetwork is set for flat and VLAN segments.
	PhysicalNetwork string
	// ID is set for VLAN and tunnel segments.
	ID SegmentID
}

// LocalVLAN stands for a network inside one node's bridges. It is also the network's conntrack zone.
type LocalVLAN uint16

// The range of local VLANs, and the one that isolates ports which are not wired.
const (
	MinLocalVLAN LocalVLAN = 1
	MaxLocalVLAN LocalVLAN = 4094
	DeadVLAN     LocalVLAN = 4095
)

// OFPort is an OpenFlow port number. Zero means that the port has none.
type OFPort uint32

// Tunnel leads to one peer, and carries all networks of one type.
type Tunnel struct {
	Type NetworkType
	Peer netip.Addr
}

// Forwarding is what l2population knows about the remote part of one tunnel network.
type Forwarding struct {
	// Flood lists the tunnel peers that have ports on the network, sorted.
	Flood []netip.Addr
	// Remotes lists the ports behind those peers, sorted by MAC, each MAC once. It leaves out the ports of distributed
	// and HA routers, which are on several nodes at once.
	Remotes []RemotePort
}

// RemotePort is a port on another node.
type RemotePort struct {
	MAC  MAC
	IPs  []netip.Addr
	Peer netip.Addr
}
