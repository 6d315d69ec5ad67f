package oslo

import (
	"context"
	"math/rand/v2"
	"time"
)

// Backoff spaces retries out. Delays are jittered, so that a cloud's agents do not all come back at once.
type Backoff struct {
	Min, Max time.Duration
	ceiling  time.Duration
}

// Next returns a delay between half of the current ceiling and all of it, and doubles the ceiling.
func (b *Backoff) Next() time.Duration {
	b.ceiling = min(max(2*b.ceiling, b.Min), b.Max)
	return b.ceiling - rand.N(b.ceiling/2)
}

// Reset starts again from Min.
func (b *Backoff) Reset() { b.ceiling = 0 }

// Wait sleeps for the next delay, and reports false if ctx ended first.
func (b *Backoff) Wait(ctx context.Context) bool { return sleep(ctx, b.Next()) }

func sleep(ctx context.Context, delay time.Duration) bool {
	select {
	case <-time.After(delay):
		return true
	case <-ctx.Done():
		return false
	}
}
