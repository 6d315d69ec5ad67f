package rpc

import (
	"context"
	"math/rand/v2"
	"time"
)

// A server that dies between storing a change and announcing it leaves no sign, so everything is read again at
// intervals. The longest leaves two of 15 minutes for the calls, and the range keeps a cloud's agents apart.
const minRefreshInterval, maxRefreshInterval = 7 * time.Minute, 13 * time.Minute

// poll calls refresh at those intervals until ctx ends. Once the server has shown a version whose pushes are not
// heard, it makes more calls in between, which are not routine.
func (c *Client) poll(ctx context.Context, connected func() bool, refresh func(routine bool)) {
	interval := func() time.Duration { return minRefreshInterval + rand.N(maxRefreshInterval-minRefreshInterval) }
	routine, frequent := time.After(interval()), time.Tick(c.pollInterval())
	for {
		select {
		case <-ctx.Done():
			return
		case <-routine:
			if !connected() {
				// Begun in an outage, the fleet's refreshes would all wait for its end.
				routine = time.After(rand.N(time.Minute))
				continue
			}
			routine = time.After(interval())
			refresh(true)
		case <-frequent:
			c.mu.Lock()
			unknown := len(c.unknownVersions) > 0
			c.mu.Unlock()
			if unknown {
				refresh(false)
			}
		}
	}
}
