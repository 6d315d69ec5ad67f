package model

import "math"

// Policer is a token bucket of the kernel's, which drops what exceeds it. The zero value is none.
type Policer struct{ BytesPerSecond, BurstBytes uint32 }

// MaxPolicedKbps is the highest rate that a Policer can have.
const MaxPolicedKbps = math.MaxUint32 * 8 / 1000

// NewPolicer uses tc's units, as OVS and the stock agents do: a kilobit is 1,000 bits in a rate and 1,024 in a size.
func NewPolicer(kbps, burstKbits uint32) Policer {
	// The kernel takes the burst as a time, in 32 bits of 64 ns.
	const maxBurstSeconds = 250
	rate := min(uint64(kbps)*1000/8, math.MaxUint32)
	return Policer{BytesPerSecond: uint32(rate), BurstBytes: uint32(min(uint64(burstKbits)*1024/8, rate*maxBurstSeconds, math.MaxUint32))}
}
