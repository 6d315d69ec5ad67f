package admin

import (
	"fmt"
	"net/netip"
	"time"

	"shunt/agent/model"
)

// TopicEvents is the L2 agent's stream of Event, for an EventFilter.
const TopicEvents Topic = "events"

// Verdict is what became of a packet.
type Verdict string

// The verdicts.
const (
	// Allowed is for the first packet of a connection.
	Allowed Verdict = "allowed"
	Dropped Verdict = "dropped"
)

// Event is a verdict on a packet of a port, or else says how many were left out.
type Event struct {
	Time     time.Time    `json:"time"`
	Port     model.PortID `json:"port"`
	PortName model.Name   `json:"port_name,omitempty"`
	// LeftOut counts the port's events that a limit has kept back since the last such count. No field below is set then.
	LeftOut uint64 `json:"left_out,omitempty"`

	Verdict Verdict          `json:"verdict,omitempty"`
	Reason  model.DropReason `json:"reason,omitempty"`
	// Packets counts drops that the agent cannot see one by one. No field below is set then.
	Packets uint64 `json:"packets,omitempty"`

	Direction      model.Direction `json:"direction,omitempty"`
	SourceMAC      model.MAC       `json:"source_mac,omitzero"`
	DestinationMAC model.MAC       `json:"destination_mac,omitzero"`
	// Protocol is a name or a number of IP's, "arp", or an ethertype such as "0x88cc".
	Protocol        string     `json:"protocol,omitempty"`
	Source          netip.Addr `json:"source,omitzero"`
	Destination     netip.Addr `json:"destination,omitzero"`
	SourcePort      uint16     `json:"source_port,omitempty"`
	DestinationPort uint16     `json:"destination_port,omitempty"`
	ICMPType        *uint8     `json:"icmp_type,omitempty"`
	ICMPCode        *uint8     `json:"icmp_code,omitempty"`

	// Rule is the first of Group's that allows the connection. It is empty if the rule has gone since.
	Rule      string        `json:"rule,omitempty"`
	Group     model.GroupID `json:"group,omitempty"`
	GroupName model.Name    `json:"group_name,omitempty"`
	// FirewallGroup is set if the port's has allowed the connection, or has dropped the packet. FirewallRule is empty if
	// none of its rules matches.
	FirewallGroup     model.FirewallGroupID `json:"firewall_group,omitempty"`
	FirewallGroupName model.Name            `json:"firewall_group_name,omitempty"`
	FirewallRule      string                `json:"firewall_rule,omitempty"`
	// Fast says that the connection has opened in the fast path.
	Fast bool `json:"fast,omitempty"`
}

// EventFilter chooses events. A zero field chooses all.
type EventFilter struct {
	Port model.PortID
	// Prefix has the source or the destination.
	Prefix netip.Prefix
	// Protocol ICMP stands for ICMPv6 too.
	Protocol model.Protocol
	Verdict  Verdict
}

// Check refuses a verdict that no event has.
func (f EventFilter) Check() error {
	if f.Verdict != "" && f.Verdict != Allowed && f.Verdict != Dropped {
		return fmt.Errorf("%.40q is not a verdict; choose %s or %s", f.Verdict, Allowed, Dropped)
	}
	return nil
}

// NetworkLog is the state of the log that Neutron's logging API asks for.
type NetworkLog struct {
	// Ports is how many are logged.
	Ports int `json:"ports"`
	// Written and LeftOut count records since the agent started.
	Written uint64 `json:"written"`
	LeftOut uint64 `json:"left_out"`
	// Error is why the last record could not be written.
	Error string `json:"error,omitempty"`
}
