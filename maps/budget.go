package maps

import (
	"cmp"
	"time"

	"shunt/agent/model"
	"shunt/bpf"
)

// Limits are those that OVS puts on a port. The zero value is none.
type Limits struct {
	// Policed has the bandwidth of the interface's policer, and Metered the rates of the meters on what the port sends.
	Policed, Metered model.QoSLimit
	// Received has the rates of the meters on what comes from other nodes for MAC.
	Received model.QoSLimit
	MAC      model.MAC
}

// MetersReceived reports whether there is any limit in Received.
func (l Limits) MetersReceived() bool { return l.Received.Kbps != 0 || l.Received.Kpps != 0 }

// costShift is COST_SHIFT.
const costShift = 16

const bytesInKbit = 1000 / 8

func (l Limits) entry() bpf.ShuntBudgets {
	entry := bpf.ShuntBudgets{PolicedBytes: budget(uint64(l.Policed.Kbps)*bytesInKbit, uint64(l.Policed.BurstKbits)*1024/8), Mac: l.MAC}
	entry.Packets, entry.MeteredBytes = meterBudgets(l.Metered)
	entry.ReceivedPackets, entry.ReceivedBytes = meterBudgets(l.Received)
	return entry
}

// meterBudgets gives a burst that is not set the value that OVS would.
func meterBudgets(l model.QoSLimit) (packets, bytes bpf.ShuntBudget) {
	return budget(uint64(l.Kpps)*1000, uint64(cmp.Or(l.BurstKpackets, l.Kpps))*1000),
		budget(uint64(l.Kbps)*bytesInKbit, uint64(cmp.Or(l.BurstKbits, l.Kbps))*bytesInKbit)
}

func budget(perSecond, burst uint64) bpf.ShuntBudget {
	if perSecond == 0 {
		return bpf.ShuntBudget{}
	}
	const longest = 24 * time.Hour
	seconds := min(float64(burst)/float64(perSecond), longest.Seconds())
	return bpf.ShuntBudget{Cost: uint64(time.Second) << costShift / perSecond, BurstNs: uint64(seconds * float64(time.Second))}
}

// BudgetKey returns the key of a port's budgets.
func (a *Attachment) BudgetKey() bpf.ShuntAttachmentKey { return a.key() }
