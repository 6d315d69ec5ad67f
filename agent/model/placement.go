package model

// ResourceProviders is the capacity that an L2 agent's heartbeats offer to Placement. No map is nil.
type ResourceProviders struct {
	// Bandwidths has the kbit/s of physical bridges.
	Bandwidths map[string]DirectedCapacity
	// PacketRates and UndirectedPacketRates have the thousands of packets a second of hypervisors. Only one has entries.
	// A rate is nil if it is not offered.
	PacketRates           map[string]DirectedCapacity
	UndirectedPacketRates map[string]*int
	// BandwidthInventory and PacketRateInventory have some of allocation_ratio, min_unit, max_unit, reserved and
	// step_size. All but the first are whole numbers.
	BandwidthInventory, PacketRateInventory map[string]float64
	// Hypervisors names the hypervisor of every physical bridge, and of the provider that stands for tunnel networks.
	Hypervisors map[string]string
}

// DirectedCapacity is nil for a direction in which nothing is offered.
type DirectedCapacity struct{ Egress, Ingress *int }
