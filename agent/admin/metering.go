package admin

import "shunt/agent/model"

// MeteringStatus is the status of the metering agent.
type MeteringStatus struct {
	Status
	Labels []MeteredLabel `json:"labels"`
	// Unreported is how many reports wait to be delivered.
	Unreported int `json:"unreported"`
}

// MeteredLabel is what a label has counted on one router of this node, up to the last measurement.
type MeteredLabel struct {
	ID     model.LabelID  `json:"id"`
	Name   model.Name     `json:"name"`
	Router model.RouterID `json:"router"`
	model.Traffic
	// FastPackets are those of the packets that the fast path has forwarded.
	FastPackets uint64 `json:"fast_packets"`
}

// MeteringDryRun is what the metering agent would make of the node if it started now.
type MeteringDryRun struct {
	// Routers are those of the node that would be metered.
	Routers []model.MeteredRouter
	Changes []model.Change
}
