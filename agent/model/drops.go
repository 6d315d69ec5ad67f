package model

// DropReason says why the node has dropped a packet of a port.
type DropReason string

// The reasons for a drop.
const (
	// DropNoRule is for a packet that no rule of the port's security groups allows, or that its firewall group denies.
	DropNoRule DropReason = "no_rule"
	// DropSpoofed is for what a port may not send under any rule: another's MAC or address, a VLAN tag, a frame that is
	// neither IP nor ARP, a DHCP reply or a router advertisement.
	DropSpoofed DropReason = "spoofed"
	// DropInvalid is for a packet that fits the state of no connection.
	DropInvalid DropReason = "invalid"
	// DropRateLimit is for a packet over a limit of the port's QoS policy.
	DropRateLimit DropReason = "rate_limit"
	// DropUnbound is for all that a port sends while it is not wired.
	DropUnbound DropReason = "unbound"
)

// DropReasons lists them all.
var DropReasons = []DropReason{DropNoRule, DropSpoofed, DropInvalid, DropRateLimit, DropUnbound}

// Drops counts dropped packets. It lacks the reasons for which there were none.
type Drops map[DropReason]uint64

// Total returns the sum over all reasons.
func (d Drops) Total() (total uint64) {
	for _, count := range d {
		total += count
	}
	return total
}

// DropCount is the reading of one of the node's counters, which may begin again from zero at any time.
type DropCount struct {
	// Counter tells it from the others. It stays the same if the counter passes to another port.
	Counter string
	Port    PortID
	Reason  DropReason
	Packets uint64
}
