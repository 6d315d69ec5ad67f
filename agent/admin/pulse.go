package admin

import (
	"cmp"
	"fmt"
	"sync/atomic"
	"time"

	"shunt/agent/model"
)

// Pulse tells a loop that waits for work from one that is stuck in it.
type Pulse struct {
	limit time.Duration
	last  atomic.Pointer[time.Time]
}

// NewPulse returns the pulse of a loop that must come round within limit. Zero stands for the default.
func NewPulse(limit time.Duration) *Pulse {
	p := &Pulse{limit: cmp.Or(limit, model.DefaultStallTimeout)}
	p.Beat()
	return p
}

// Beat notes that the loop has come round. An idle loop must come round again when the channel delivers.
func (p *Pulse) Beat() <-chan time.Time {
	p.last.Store(new(time.Now()))
	return time.After(p.limit / 4)
}

// Err returns nil unless the loop is stuck. It never blocks.
func (p *Pulse) Err() error {
	if silence := time.Since(*p.last.Load()); silence > p.limit {
		return fmt.Errorf("the agent's loop has been stuck for %s", silence.Round(time.Second))
	}
	return nil
}
