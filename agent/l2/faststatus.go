package l2

import (
	"cmp"
	"sync"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/loader"
	"shunt/maps"
)

// fastBoard is the part of the accelerator's state that other goroutines may read.
type fastBoard struct {
	mu sync.Mutex
	// programs is nil while there are none, and absence then says why.
	programs *loader.FastPath
	absence  string
	limits   []string
	ports    map[model.PortID]fastVerdict
}

type fastVerdict struct {
	admin.Acceleration
	// device is nil for a port without hooks.
	device *maps.Attachment
}

func (b *fastBoard) reset(programs *loader.FastPath, absence string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.programs, b.absence, b.limits, b.ports = programs, absence, nil, map[model.PortID]fastVerdict{}
}

func (b *fastBoard) setLimits(limits []string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.limits = limits
}

func (b *fastBoard) setPort(id model.PortID, verdict fastVerdict) {
	b.mu.Lock()
	defer b.mu.Unlock()
	put(b.ports, id, verdict, verdict != fastVerdict{})
}

// fill adds the fast path's part to status. The kill switch and the counters are read from the kernel.
func (b *fastBoard) fill(status *admin.SwitchStatus) {
	b.mu.Lock()
	defer b.mu.Unlock()
	fast := admin.FastPath{Reason: b.absence, Limits: b.limits, MissReasons: map[string]uint64{}}
	if b.programs != nil {
		killSwitch, switchErr := b.programs.KillSwitch()
		counters, countersErr := b.programs.Counters()
		if err := cmp.Or(switchErr, countersErr); err != nil {
			fast.Reason = err.Error()
		} else {
			fast.Reason, fast.Hook = killSwitch.Mode.Reason(), string(b.programs.Hook())
			fast.Hits, fast.Misses, fast.MissReasons = counters.Hits, counters.Misses, counters.MissReasons
			fast.Bytes, fast.Leases, fast.CacheFull = counters.Bytes, counters.Leases, counters.CacheFull
		}
	}
	fast.Enabled = fast.Reason == ""
	status.FastPath = fast
	for i := range status.Ports {
		port := &status.Ports[i]
		verdict := b.ports[port.ID]
		if port.Acceleration = verdict.Acceleration; !fast.Enabled {
			port.Acceleration = admin.Acceleration{Reason: "the fast path is off"}
		}
		if verdict.device != nil {
			tally := b.programs.Tally(verdict.device.Slot)
			port.Hits, port.Misses = tally.Hits, tally.Misses
		}
	}
}
