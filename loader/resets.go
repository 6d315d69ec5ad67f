package loader

import (
	"time"

	"github.com/cilium/ebpf"

	"shunt/bpf"
	"shunt/maps"
)

const (
	// resetDelay lets the packets pass that were under way when an RST was sent. Each would renew the conntrack entry.
	resetDelay = 2 * time.Second
	// resetRetention leaves a record in the map until both agents have had time to read it.
	resetRetention = 15 * time.Second
)

// resetReader follows the map "resets". Each agent has its own reader.
type resetReader struct {
	kernel *ebpf.Map
	// done is the time up to which records have been returned.
	done time.Duration
}

// due returns each record once, when it is resetDelay old.
func (r *resetReader) due() ([]maps.Reset, error) {
	now := monotonic()
	var due []maps.Reset
	if err := scan(r.kernel, func(key bpf.ShuntFlowKey, value *bpf.ShuntReset) {
		reset := maps.DecodeReset(key, *value)
		if reset.Time > r.done && reset.Time <= now-resetDelay {
			due = append(due, reset)
		} else if reset.Time < now-resetRetention {
			_ = r.kernel.Delete(key) // The other agent may have been first.
		}
	}); err != nil {
		return nil, err
	}
	r.done = now - resetDelay
	return due, nil
}
