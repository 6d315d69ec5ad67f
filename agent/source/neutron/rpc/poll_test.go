package rpc

import (
	"context"
	"maps"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestEveryAgentRefreshesInTimeAndApartFromTheOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const agents, end, outageStart, outageEnd = 1000, 2 * time.Hour, time.Hour, time.Hour + 20*time.Minute
		start, times := time.Now(), make([][]time.Duration, agents)
		connected := func() bool { return time.Since(start) < outageStart || time.Since(start) >= outageEnd }
		ctx, cancel := context.WithTimeout(t.Context(), end)
		defer cancel()
		var running sync.WaitGroup
		for i := range agents {
			c := &Client{Settings: Settings{ReportInterval: time.Hour}}
			running.Go(func() { c.poll(ctx, connected, func(bool) { times[i] = append(times[i], time.Since(start)) }) })
		}
		running.Wait()
		perSecond := map[time.Duration]int{}
		for _, own := range times {
			var last time.Duration
			for _, at := range append(own, end) {
				if last < outageStart && at >= outageStart {
					if at < outageEnd || at > outageEnd+time.Minute {
						t.Fatalf("the first refresh after the start of the outage is at %v", at)
					}
				} else if gap := at - last; gap > 13*time.Minute || gap < 7*time.Minute && at != end {
					t.Fatalf("%v pass between two refreshes", gap)
				}
				last = at
			}
			for _, at := range own {
				perSecond[at.Truncate(time.Second)]++
			}
		}
		if most := slices.Max(slices.Collect(maps.Values(perSecond))); most > agents/10 {
			t.Errorf("%d of %d agents refresh in one second", most, agents)
		}
	})
}
