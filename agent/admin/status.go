// Package admin is an agent's status socket, and the types that it reports.
//
// The JSON names in this package are a public interface: fields may be added, but never renamed or removed.
package admin

import (
	"cmp"
	"net/netip"

	"shunt/agent/model"
)

// Status is what an agent says about itself.
type Status struct {
	Host   string             `json:"host"`
	Source model.SourceStatus `json:"source"`
	Sync   Sync               `json:"sync"`
	// Warnings name options and extensions that are set but have no effect, and limits that the agent has imposed.
	Warnings []string `json:"warnings,omitempty"`
}

// Common returns the part that the statuses of all agents have.
func (s Status) Common() Status { return s }

// Sync says how far the node has followed its source.
type Sync struct {
	// InSync is true when all that the source has said, up to Revision, is in force: nothing is waiting to be
	// written, and nothing that was revoked still passes.
	InSync   bool   `json:"in_sync"`
	Revision uint64 `json:"revision"`
	// WaitingFor says what keeps the agent from being in sync, besides Error.
	WaitingFor []string `json:"waiting_for,omitempty"`
	// Error is the last failure that is still being retried.
	Error string `json:"error,omitempty"`
}

// SwitchStatus is the status of the L2 agent.
type SwitchStatus struct {
	Status
	Datapath model.Datapath `json:"datapath"`
	OVS      OVSDaemons     `json:"ovs_connected"`
	Ports    []Port         `json:"ports"`
	FastPath FastPath       `json:"fastpath"`
	Services []Service      `json:"services,omitempty"`
	// Drops counts those of all ports since the agent started, also of ports that have gone.
	Drops model.Drops `json:"drops,omitempty"`
	// NetworkLog is nil without the extension log.
	NetworkLog *NetworkLog `json:"network_log,omitempty"`
	// LimitedZones is empty unless a connection table is nearly full.
	LimitedZones []LimitedZone `json:"limited_zones,omitempty"`
}

// LimitedZone is a conntrack zone that is kept from growing, because it holds more than its share of a table.
type LimitedZone struct {
	Zone model.Zone `json:"zone"`
	// Network is empty for the zone of a single port, under the iptables_hybrid firewall.
	Network model.NetworkID `json:"network,omitempty"`
	// Connections is what the zone held when it was last counted.
	Connections int `json:"connections"`
}

// OVSDaemons says which daemons of Open vSwitch are connected and answer.
type OVSDaemons struct {
	OVSDBServer bool `json:"ovsdb_server"`
	VSwitchd    bool `json:"ovs_vswitchd"`
}

// PortState says whether a plugged port carries traffic.
type PortState string

// The states of a plugged port.
const (
	// PortWaiting has no answer from the source yet, or no OpenFlow port number.
	PortWaiting PortState = "waiting"
	// PortUnbound is unknown to the source or bound to another node.
	PortUnbound PortState = "unbound"
	// PortDown is administratively down.
	PortDown PortState = "down"
	// PortFailed cannot be wired; Port.Error says why.
	PortFailed PortState = "failed"
	// PortRevoking has lost a permission that OVS's flow cache may still honour.
	PortRevoking PortState = "revoking"
	// PortUp is wired.
	PortUp PortState = "up"
)

// Port is one plugged port.
type Port struct {
	ID          model.PortID    `json:"id"`
	Name        model.Name      `json:"name,omitempty"`
	Device      string          `json:"device"`
	State       PortState       `json:"state"`
	Network     model.NetworkID `json:"network,omitempty"`
	NetworkName model.Name      `json:"network_name,omitempty"`
	MAC         model.MAC       `json:"mac,omitzero"`
	Addresses   []netip.Addr    `json:"addresses,omitempty"`
	LocalVLAN   model.LocalVLAN `json:"local_vlan,omitempty"`
	Error       string          `json:"error,omitempty"`
	// TrunkDevice is the VM's device if the port is part of a trunk, and TrunkVLAN a subport's tag there.
	TrunkDevice string          `json:"trunk_device,omitempty"`
	TrunkVLAN   model.SegmentID `json:"trunk_vlan,omitempty"`
	// Firewall is nil unless a firewall group filters the port.
	Firewall *PortFirewall `json:"firewall_group,omitempty"`
	// Drops counts what the port has sent or was sent in vain, since it was plugged or the agent started.
	Drops model.Drops `json:"drops,omitempty"`
	Acceleration
}

// TakeNames gives the port its name, and that of its network.
func (p *Port) TakeNames(names model.Names) {
	p.Name, p.NetworkName = names.Ports[p.ID], names.Networks[p.Network]
}

// Label returns the port's id and name.
func (p Port) Label() string { return model.Label(p.ID, p.Name) }

// GuestDevice returns the device on which the port's packets come from its guest.
func (p Port) GuestDevice() string {
	if p.Device == p.ID.SwitchVeth() {
		return p.ID.TapDevice()
	}
	return cmp.Or(p.TrunkDevice, p.Device)
}

// Acceleration says whether the fast path serves something. Reason says why not, or which part of it stays slow.
type Acceleration struct {
	Accelerated bool   `json:"accelerated"`
	Reason      string `json:"reason,omitempty"`
	// Hits and Misses count, since it was last given to the fast path, what a port sent or a router was sent.
	Hits   uint64 `json:"hits"`
	Misses uint64 `json:"misses"`
}

// FastPath is the state of the eBPF fast path.
type FastPath struct {
	// Enabled is true when the programs are loaded and switched on. Otherwise Reason says why not.
	Enabled bool   `json:"enabled"`
	Reason  string `json:"reason,omitempty"`
	// Hook is "tc" or "xdp".
	Hook string `json:"hook,omitempty"`
	// Limits name traffic that stays on OVS although the fast path is enabled, each with its reason.
	Limits []string `json:"limits,omitempty"`
	// Hits and Misses count packets since the maps were made. Misses is the sum of MissReasons.
	Hits        uint64            `json:"hits"`
	Misses      uint64            `json:"misses"`
	MissReasons map[string]uint64 `json:"miss_reasons"`
	// Bytes adds up the frames of the hits.
	Bytes uint64 `json:"bytes"`
	// Leases counts the leases granted, renewals included, and CacheFull those for which the cache had no room.
	Leases    uint64 `json:"leases"`
	CacheFull uint64 `json:"cache_full"`
	// OverLimit counts the packets that the hooks have dropped for a rate limit.
	OverLimit uint64  `json:"over_limit"`
	Opening   Opening `json:"opening"`
}

// Opening says whether new connections are accelerated from their first packet.
type Opening struct {
	// Enabled is true when they are. Otherwise Reason says why not, unless the whole fast path is off.
	Enabled bool   `json:"enabled"`
	Reason  string `json:"reason,omitempty"`
	// Opened counts such connections, and TableFull the first packets that went to OVS for lack of room.
	Opened    uint64 `json:"opened"`
	TableFull uint64 `json:"table_full"`
	// Disagreements counts the opened connections that the self-check found OVS to refuse.
	Disagreements uint64 `json:"disagreements"`
}
