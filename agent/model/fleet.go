package model

// FleetReport is configurations.shunt in a heartbeat, by which the server's users tell Shunt from a stock agent. Its
// JSON names are a public interface.
type FleetReport struct {
	Version     string `json:"version"`
	Accelerated bool   `json:"accelerated"`
	// FastShare is the part of the packets, from 0 to 1, that took the fast path between the last two heartbeats that
	// had any between them.
	FastShare float64 `json:"fast_share"`
}
