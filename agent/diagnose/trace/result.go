package trace

import (
	"net/netip"

	"shunt/agent/diagnose"
	"shunt/agent/model"
)

// The JSON names and the constants in this file are a public interface: they may be added to, but never changed.

// Result is what becomes of a packet on this node.
type Result struct {
	Packet  Packet  `json:"packet"`
	Verdict Verdict `json:"verdict"`
	// Steps are in the packet's order. The last gives the reason for the verdict, unless the packet is for a group.
	Steps []Step `json:"steps"`
	// FastPath is nil unless the packet is delivered or forwarded.
	FastPath *FastPath `json:"fastpath,omitempty"`
	// Next is nil unless the packet, or a copy of it, leaves the node.
	Next *Next `json:"next,omitempty"`
	// Warnings say why the result may not hold.
	Warnings []string `json:"warnings,omitempty"`
}

// Next says how to follow the packet on the next node.
type Next struct {
	// Host is the node of the next hop's port, if the trace has had to look that up.
	Host string `json:"host,omitempty"`
	// Peers is empty on a physical network, where the next hop need not be on any node.
	Peers   []netip.Addr `json:"peers,omitempty"`
	Command string       `json:"command"`
}

// Packet is the first packet of a connection. One of ICMP is an echo request.
type Packet struct {
	Protocol        string     `json:"protocol"`
	Source          netip.Addr `json:"source"`
	SourcePort      uint16     `json:"source_port,omitempty"`
	Destination     netip.Addr `json:"destination"`
	DestinationPort uint16     `json:"destination_port,omitempty"`
}

// Verdict is the end of a packet's way.
type Verdict string

// The verdicts.
const (
	// Delivered reaches a port or a router on this node.
	Delivered Verdict = "delivered"
	// Forwarded leaves the node. Its destination's rules are not asked.
	Forwarded Verdict = "forwarded"
	Dropped   Verdict = "dropped"
	// Unknown meets something that a trace cannot see into.
	Unknown Verdict = "unknown"
)

// Stage is a part of a packet's way.
type Stage string

// The stages.
const (
	StageSource       Stage = "source"
	StageNextHop      Stage = "next-hop"
	StageAntiSpoofing Stage = "anti-spoofing"
	StageEgress       Stage = "egress"
	StageIngress      Stage = "ingress"
	StageSwitch       Stage = "switch"
	StageRouter       Stage = "router"
	StageFirewall     Stage = "firewall"
	StageNAT          Stage = "nat"
	StageTunnel       Stage = "tunnel"
	StagePhysical     Stage = "physical"
	StageDestination  Stage = "destination"
)

// Step is one thing that happens to a packet. Detail says it for people, and the other fields name what it concerns.
type Step struct {
	Stage   Stage           `json:"stage"`
	Detail  string          `json:"detail"`
	Port    model.PortID    `json:"port,omitempty"`
	Network model.NetworkID `json:"network,omitempty"`
	Group   model.GroupID   `json:"security_group,omitempty"`
	Rule    string          `json:"rule,omitempty"`
	// FirewallRule is empty if none of the group's rules matches.
	FirewallGroup model.FirewallGroupID `json:"firewall_group,omitempty"`
	FirewallRule  string                `json:"firewall_rule,omitempty"`
	// RemoteGroup is a security group or an address group.
	RemoteGroup model.AddressSetID `json:"remote_group,omitempty"`
	Router      model.RouterID     `json:"router,omitempty"`
	// Translated is the packet after NAT.
	Translated      *Packet      `json:"translated,omitempty"`
	Peers           []netip.Addr `json:"peers,omitempty"`
	PhysicalNetwork string       `json:"physical_network,omitempty"`

	PortName        model.Name `json:"port_name,omitempty"`
	NetworkName     model.Name `json:"network_name,omitempty"`
	GroupName       model.Name `json:"security_group_name,omitempty"`
	RemoteGroupName model.Name `json:"remote_group_name,omitempty"`
	RouterName      model.Name `json:"router_name,omitempty"`
}

// FastPath says whether the connection's later packets, in this direction, bypass OVS. Reason says why not.
type FastPath struct {
	Accelerated bool `json:"accelerated"`
	// Leased says that the flow is in the cache now.
	Leased bool `json:"leased"`
	// Unknown says that the maps could not be asked.
	Unknown bool   `json:"unknown,omitempty"`
	Reason  string `json:"reason,omitempty"`
	// Miss is the name under which status counts such packets, if the maps gave one.
	Miss string `json:"miss,omitempty"`

	// Opening is set if the packet needs no lease of its own, but only one for the path between its two MACs.
	// PathLeased says that the path has one now, and AllowedBy which rules let the packet take it.
	Opening    Opening           `json:"opening,omitempty"`
	PathLeased bool              `json:"path_leased,omitempty"`
	AllowedBy  []diagnose.Permit `json:"allowed_by,omitempty"`
	// NotOpening says why an accelerated connection has to begin in OVS, on a node where others need not.
	NotOpening string `json:"not_opening,omitempty"`
}

// Opening says what a packet is to the fast path's table of connections.
type Opening string

// The ways in which a packet takes a path.
const (
	Opens Opening = "opens"
	// Follows is from the end that has opened a connection, and Answers from the other.
	Follows Opening = "follows"
	Answers Opening = "answers"
	// Stateless meets no stateful port, and needs no connection.
	Stateless Opening = "stateless"
)
