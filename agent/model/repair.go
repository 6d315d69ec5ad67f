package model

import "time"

const (
	// RepairBound is the time within which the agents put back what someone has deleted.
	RepairBound = 30 * time.Second
	// MaxRepairInterval is the longest that they go without looking. It leaves the rest for the repair itself.
	MaxRepairInterval = RepairBound - 10*time.Second
)
