package rpc

import (
	"cmp"
	"math/rand/v2"
	"time"
)

// resyncPace spreads resyncs out. An outage ends for all of a cloud's agents at once, and a resync is the most that one
// asks of the server.
type resyncPace struct {
	// least is the window of a resync that follows no other closely.
	least, window time.Duration
	last          time.Time
}

// newResyncPace follows report_interval, which is what operators raise when their server has many agents.
func newResyncPace(reportInterval time.Duration) *resyncPace {
	const usualInterval = 30 * time.Second
	return &resyncPace{least: min(cmp.Or(reportInterval, usualInterval)/2, time.Minute)}
}

// next returns a delay anywhere in the window. That doubles, twice at most, while one outage follows another: the
// resyncs may be what brings the broker or the server down.
func (p *resyncPace) next(now time.Time) time.Duration {
	if calm := 20 * p.least; now.Sub(p.last) > calm {
		p.window = p.least
	} else {
		p.window = min(2*p.window, 4*p.least)
	}
	p.last = now
	return rand.N(p.window + 1).Truncate(time.Millisecond)
}
