package fastpath

import (
	"testing"
	"time"
)

func TestOVSCountsAsOverloadedForAWhileAfterItLosesAnUpcall(t *testing.T) {
	state, start := overload{lost: 7}, time.Now()
	for _, reading := range []struct {
		at   time.Duration
		lost uint64
		want bool
	}{
		{0, 7, false},
		{time.Second, 8, true},
		{overloadLasts, 8, true},
		{overloadLasts + time.Second, 8, false},
		{2 * overloadLasts, 0, false},
		{3 * overloadLasts, 1, true},
	} {
		if got := state.observe(reading.lost, start.Add(reading.at)); got != reading.want {
			t.Errorf("with %d lost at %s, overloaded is %t", reading.lost, reading.at, got)
		}
	}
}
