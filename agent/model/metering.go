package model

import (
	"net/netip"
	"time"
)

// DefaultMeteringMetricsAddress is where the metering agent serves its metrics.
const DefaultMeteringMetricsAddress = "127.0.0.1:19706"

// MeteringSettings are the metering agent's.
type MeteringSettings struct {
	Host string
	// Driver is as it was written, for the heartbeat. Counting is false for the driver that does nothing.
	Driver   string
	Counting bool
	// MeasureInterval is the time between readings of the counters, and ReportInterval that between reports.
	MeasureInterval, ReportInterval time.Duration
	// SyncInterval is the time between calls for all labels. Zero leaves only those that the source asks for.
	SyncInterval time.Duration
	// Granular reports on routers and projects too, and on each one's share of a label.
	Granular bool
	// LedgerPath is the file that holds what has been counted and not yet reported.
	LedgerPath string
}

// MeteredRouter is a router with the labels that count what crosses its gateway.
type MeteredRouter struct {
	ID      RouterID
	Project string
	// Gateway is empty if the router has none.
	Gateway     PortID
	Distributed bool
	Labels      []MeteringLabel
	// Warnings name the rules that were left out, each with its reason.
	Warnings []string
}

// LabelID names a metering label. Its first 12 characters name iptables chains.
type LabelID string

// MeteringLabel counts the IPv4 packets that its rules match.
type MeteringLabel struct {
	ID   LabelID
	Name Name
	// Shared says that the label is on the routers of all projects.
	Shared bool
	Rules  []MeteringRule
}

// MeteringRule matches packets by the addresses that they have on the router's inner side. A packet that an excluded rule
// matches is not counted for the label. Any other is counted once for each rule that matches it.
type MeteringRule struct {
	// Direction is Ingress for what comes in by the gateway, and Egress for what leaves by it.
	Direction Direction
	// A prefix that is not valid matches every address.
	Source, Destination netip.Prefix
	Excluded            bool
}

// CounterID names the counters of one label in one namespace. It is random and never zero, and a label whose rules have
// been lost gets a new one, so a counter never starts again.
type CounterID uint64

// Meter is a label as one namespace has it.
type Meter struct {
	Counter CounterID
	// Rules has the excluded ones first.
	Rules []MeteringRule
}

// Traffic is an amount of IP packets, and of their bytes from the IP header on.
type Traffic struct {
	Packets uint64 `json:"packets"`
	Bytes   uint64 `json:"bytes"`
}

// Plus returns the sum.
func (t Traffic) Plus(other Traffic) Traffic {
	return Traffic{t.Packets + other.Packets, t.Bytes + other.Bytes}
}

// Granularity says what a usage report adds up. The values end the names of Neutron's events.
type Granularity string

// The granularities. Without granular_traffic_data there is only ByLabelAlone.
const (
	ByLabelAlone      Granularity = ""
	ByLabel           Granularity = "label"
	ByRouter          Granularity = "router"
	ByProject         Granularity = "project"
	ByLabelAndRouter  Granularity = "label_router"
	ByLabelAndProject Granularity = "label_project"
)

// Usage is a report of the traffic of one resource, since the last such report. The metering agent keeps it in a file.
type Usage struct {
	Granularity Granularity `json:"granularity"`
	// Resource is unique among the reports of one time.
	Resource string `json:"resource"`
	// Router and Label are empty unless the report names one.
	Project     string   `json:"project"`
	Router      RouterID `json:"router"`
	Label       LabelID  `json:"label"`
	LabelName   Name     `json:"label_name"`
	LabelShared bool     `json:"label_shared"`
	Traffic
	// First is when the resource was first measured. The traffic was counted from Since to Last.
	First time.Time `json:"first"`
	Since time.Time `json:"since"`
	Last  time.Time `json:"last"`
	// Closed is when the report was made.
	Closed time.Time `json:"closed"`
}
