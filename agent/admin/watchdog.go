package admin

import (
	"cmp"
	"fmt"
	"sync/atomic"
	"time"

	"shunt/agent/model"
)

// Watchdog tells a loop that waits for work from one that is stuck in it.
type Watchdog struct {
	limit time.Duration
	last  atomic.Pointer[time.Time]
}

// NewWatchdog returns the watchdog of a loop that must come round within limit. Zero stands for the default.
func NewWatchdog(limit time.Duration) *Watchdog {
	w := &Watchdog{limit: cmp.Or(limit, model.DefaultStallTimeout)}
	w.Feed()
	return w
}

// Feed notes that the loop has come round. An idle loop must come round again when the channel delivers.
func (w *Watchdog) Feed() <-chan time.Time {
	w.last.Store(new(time.Now()))
	return time.After(w.limit / 4)
}

// Err returns nil unless the loop is stuck. It never blocks.
func (w *Watchdog) Err() error {
	if silence := time.Since(*w.last.Load()); silence > w.limit {
		return fmt.Errorf("the agent's loop has been stuck for %s", silence.Round(time.Second))
	}
	return nil
}
