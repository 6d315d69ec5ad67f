// Package backoff spaces out the attempts at something that keeps failing.
package backoff

import (
	"context"
	"math/rand/v2"
	"time"
)

// Delay returns how long to wait after a failure that followed the given number of earlier ones. Its ceiling starts at
// first and doubles up to last. The delay is random, between half of the ceiling and all of it, so that a cloud's
// agents do not all come back at a recovering server at once.
func Delay(earlier int, first, last time.Duration) time.Duration {
	ceiling := last
	if first <= last>>earlier {
		ceiling = first << earlier
	}
	return ceiling - rand.N(ceiling/2+1)
}

// Backoff counts the failures for Delay. It is not safe for concurrent use.
type Backoff struct {
	Min, Max time.Duration
	failures int
}

// Next records a failure, and returns how long to wait after it.
func (b *Backoff) Next() time.Duration {
	b.failures++
	return Delay(b.failures-1, b.Min, b.Max)
}

// Reset starts again from Min.
func (b *Backoff) Reset() { b.failures = 0 }

// Wait sleeps for the next delay, and reports false if ctx ended first.
func (b *Backoff) Wait(ctx context.Context) bool { return Sleep(ctx, b.Next()) }

// Sleep waits for delay, and reports false if ctx ended first.
func Sleep(ctx context.Context, delay time.Duration) bool {
	select {
	case <-time.After(delay):
		return true
	case <-ctx.Done():
		return false
	}
}
