package top

import (
	"cmp"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// The JSON names in this file are a public interface: they may be added to, but never changed.

// Report is the node's traffic during one interval.
type Report struct {
	Ports   []Port   `json:"ports"`
	Routers []Router `json:"routers"`
	// Warnings name what could not be counted.
	Warnings []string `json:"warnings,omitempty"`
}

// Rate is an amount of traffic. A segmentation-offloaded packet counts once.
type Rate struct {
	Bytes   float64 `json:"bytes_per_second"`
	Packets float64 `json:"packets_per_second"`
}

func (r Rate) plus(other Rate) Rate { return Rate{r.Bytes + other.Bytes, r.Packets + other.Packets} }

// Load is what ports and routers are ranked by.
type Load struct {
	Rate
	NewConnections float64 `json:"new_connections_per_second"`
	Drops          float64 `json:"drops_per_second"`
	// Connections are the busiest few.
	Connections []Connection `json:"connections"`
}

// Port is a port other than a router's. Sent and Received are seen from its guest, and add up to its Rate.
type Port struct {
	ID        model.PortID `json:"id"`
	Name      model.Name   `json:"name"`
	Addresses []netip.Addr `json:"addresses,omitempty"`
	Load
	Sent        Rate                         `json:"sent"`
	Received    Rate                         `json:"received"`
	DropReasons map[model.DropReason]float64 `json:"drop_reasons,omitempty"`
}

// Router is a router with all its namespaces. Its Rate is what it is sent.
type Router struct {
	ID   model.RouterID `json:"id"`
	Name model.Name     `json:"name"`
	Load
}

// Connection is the traffic between two ends, in both directions. The source is the end that sends more.
type Connection struct {
	// Protocol is "other", without addresses, for all that is not IP.
	Protocol        string     `json:"protocol"`
	Source          netip.Addr `json:"source,omitzero"`
	SourcePort      uint16     `json:"source_port,omitempty"`
	Destination     netip.Addr `json:"destination,omitzero"`
	DestinationPort uint16     `json:"destination_port,omitempty"`
	Rate
	// Accelerated says that most of its packets have taken the fast path.
	Accelerated bool `json:"accelerated"`
}

// Order is what comes first in a Report.
type Order string

// The orders.
const (
	ByBytes       Order = "bytes"
	ByPackets     Order = "packets"
	ByConnections Order = "connections"
	ByDrops       Order = "drops"
)

// Orders lists them all.
var Orders = []Order{ByBytes, ByPackets, ByConnections, ByDrops}

func (o Order) compare(a, b Load) int {
	key := func(l Load) float64 {
		return map[Order]float64{ByPackets: l.Packets, ByConnections: l.NewConnections, ByDrops: l.Drops}[o]
	}
	return cmp.Or(cmp.Compare(key(b), key(a)), cmp.Compare(b.Bytes, a.Bytes))
}

func (r *Report) sort(order Order) {
	slices.SortFunc(r.Ports, func(a, b Port) int { return cmp.Or(order.compare(a.Load, b.Load), cmp.Compare(a.ID, b.ID)) })
	slices.SortFunc(r.Routers, func(a, b Router) int { return cmp.Or(order.compare(a.Load, b.Load), cmp.Compare(a.ID, b.ID)) })
}
