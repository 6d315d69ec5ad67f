package maps

import (
	"cmp"
	"time"

	"shunt/agent/model"
	"shunt/bpf"
)

// Limits are those that OVS puts on what a port sends. The zero value is none.
type Limits struct {
	// Policed has the bandwidth of the interface's policer, and Metered the rates of the port's meters.
	Policed, Metered model.QoSLimit
}

// costShift is COST_SHIFT.
const costShift = 16

// entry gives a meter's burst that is not set the value that OVS would.
func (l Limits) entry() bpf.ShuntBudgets {
	const bytesInKbit = 1000 / 8
	return bpf.ShuntBudgets{
		PolicedBytes: budget(uint64(l.Policed.Kbps)*bytesInKbit, uint64(l.Policed.BurstKbits)*1024/8),
		Packets:      budget(uint64(l.Metered.Kpps)*1000, uint64(cmp.Or(l.Metered.BurstKpackets, l.Metered.Kpps))*1000),
		MeteredBytes: budget(uint64(l.Metered.Kbps)*bytesInKbit, uint64(cmp.Or(l.Metered.BurstKbits, l.Metered.Kbps))*bytesInKbit),
	}
}

func budget(perSecond, burst uint64) bpf.ShuntBudget {
	if perSecond == 0 {
		return bpf.ShuntBudget{}
	}
	const longest = 24 * time.Hour
	seconds := min(float64(burst)/float64(perSecond), longest.Seconds())
	return bpf.ShuntBudget{Cost: uint64(time.Second) << costShift / perSecond, BurstNs: uint64(seconds * float64(time.Second))}
}
