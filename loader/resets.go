package loader

import (
	"errors"
	"fmt"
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
	resetBatch     = 512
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
	var cursor ebpf.MapBatchCursor
	keys, values := make([]bpf.ShuntFlowKey, resetBatch), make([]bpf.ShuntReset, resetBatch)
	for last := false; !last; {
		n, err := r.kernel.BatchLookup(&cursor, keys, values, nil)
		if last = errors.Is(err, ebpf.ErrKeyNotExist); err != nil && !last {
			return nil, fmt.Errorf("read the map %s: %w", bpf.ShuntMapResets, err)
		}
		for i := range n {
			reset := maps.DecodeReset(keys[i], values[i])
			if reset.Time > r.done && reset.Time <= now-resetDelay {
				due = append(due, reset)
			} else if reset.Time < now-resetRetention {
				_ = r.kernel.Delete(keys[i]) // The other agent may have been first.
			}
		}
	}
	r.done = now - resetDelay
	return due, nil
}
