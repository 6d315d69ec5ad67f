package rpc

import (
	"slices"
	"testing"
	"time"
)

func TestResyncsFillAWindowThatGrowsWhileOutagesRecur(t *testing.T) {
	const agents, parts = 3000, 5
	type outage struct{ after, window time.Duration }
	for interval, outages := range map[time.Duration][]outage{
		30 * time.Second: {
			{0, 15 * time.Second}, {time.Minute, 30 * time.Second}, {time.Minute, time.Minute}, {time.Minute, time.Minute},
			{6 * time.Minute, 15 * time.Second},
		},
		0:         {{0, 15 * time.Second}},
		time.Hour: {{0, time.Minute}},
	} {
		fleet := make([]*resyncPace, agents)
		for i := range fleet {
			fleet[i] = newResyncPace(interval)
		}
		now := time.Now()
		for i, o := range outages {
			now = now.Add(o.after)
			var counts [parts]int
			for _, pace := range fleet {
				delay := pace.next(now)
				if delay > o.window {
					t.Fatalf("interval %v, outage %d: a delay of %v is over %v", interval, i, delay, o.window)
				}
				counts[delay*parts/(o.window+1)]++
			}
			// Chance moves a count by about 22.
			if slices.Min(counts[:]) < agents/parts-200 {
				t.Errorf("interval %v, outage %d: the parts of %v have %v resyncs", interval, i, o.window, counts)
			}
		}
	}
}
