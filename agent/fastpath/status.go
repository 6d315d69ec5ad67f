package fastpath

import (
	"cmp"
	"sync"

	"shunt/agent/admin"
	"shunt/agent/fastpath/opening"
	"shunt/agent/model"
	"shunt/agent/set"
	"shunt/loader"
	"shunt/maps"
)

// sharedStatus is the part of a Switch that other goroutines may read.
type sharedStatus struct {
	mu sync.Mutex
	// programs is nil while there are none, and absence then says why.
	programs *loader.FastPath
	absence  string
	limits   []string
	ports    map[model.PortID]portStatus
	// withdrawn says why a network is not in the maps.
	withdrawn map[model.NetworkID]error
	// keeper is nil where no connections open.
	keeper        *opening.Keeper
	disagreements uint64
}

type portStatus struct {
	admin.Acceleration
	network model.NetworkID
	// device is nil for a port without hooks.
	device *maps.Attachment
}

func (b *sharedStatus) reset(programs *loader.FastPath, absence string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.programs, b.absence, b.limits, b.ports = programs, absence, nil, map[model.PortID]portStatus{}
	b.withdrawn = map[model.NetworkID]error{}
}

func (b *sharedStatus) setKeeper(keeper *opening.Keeper) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.keeper = keeper
}

func (b *sharedStatus) countDisagreement() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.disagreements++
}

func (b *sharedStatus) setLimits(limits []string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.limits = limits
}

func (b *sharedStatus) setPort(id model.PortID, status portStatus, wired bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	set.Store(b.ports, id, status, wired)
}

func (b *sharedStatus) setNetwork(id model.NetworkID, withdrawn error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	set.Store(b.withdrawn, id, withdrawn, withdrawn != nil)
}

// Acceleration returns a verdict as status shows it.
func Acceleration(verdict model.Verdict) admin.Acceleration {
	return admin.Acceleration{Accelerated: verdict.Granted(), Reason: verdict.Reason()}
}

// Status adds the fast path's part to status, and to each of its ports. The kill switch and the counters are read
// from the kernel. It may be called from any goroutine.
func (s *Switch) Status(status *admin.SwitchStatus) {
	b := &s.status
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
			fast.OverLimit = counters.OverLimit
			fast.Opening.Opened, fast.Opening.TableFull = counters.Opened, counters.TableFull
		}
	}
	fast.Enabled = fast.Reason == ""
	fast.Opening.Disagreements = b.disagreements
	switch {
	case !fast.Enabled:
	case b.keeper == nil:
		fast.Opening.Reason = cmp.Or(openingReason(s.config.Settings), "starting")
	case b.keeper.Opening() && b.keeper.Reason() == "":
		fast.Opening.Enabled = true
	default:
		fast.Opening.Reason = cmp.Or(b.keeper.Reason(), "the agent is reading conntrack or the bridges' flows")
	}
	status.FastPath = fast
	for i := range status.Ports {
		port := &status.Ports[i]
		known := b.ports[port.ID]
		port.Acceleration = known.Acceleration
		if !fast.Enabled {
			port.Acceleration = admin.Acceleration{Reason: "the fast path is off"}
		} else if err := b.withdrawn[known.network]; err != nil && known.Accelerated {
			port.Acceleration = admin.Acceleration{Reason: err.Error()}
		}
		if known.device != nil {
			tally := b.programs.Tally(known.device.Slot)
			port.Hits, port.Misses = tally.Hits, tally.Misses
		}
	}
}
