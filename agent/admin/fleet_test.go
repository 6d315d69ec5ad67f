package admin

import (
	"testing"

	"shunt/agent/model"
)

func TestFastShareCoversTheTimeSinceTheLastHeartbeat(t *testing.T) {
	var now Acceleration
	reporter := NewFleetReporter("1.2")
	reporter.Follow(func() Acceleration { return now })
	for _, step := range []struct {
		what  string
		now   Acceleration
		share float64
	}{
		{"no packet yet", Acceleration{Accelerated: true}, 0},
		{"the first packets", Acceleration{Accelerated: true, Hits: 2, Misses: 1}, 0.667},
		{"more packets", Acceleration{Accelerated: true, Hits: 3, Misses: 4}, 0.25},
		{"silence", Acceleration{Accelerated: true, Hits: 3, Misses: 4}, 0.25},
		{"new maps", Acceleration{Accelerated: true, Hits: 9, Misses: 1}, 0.9},
		{"the kill switch", Acceleration{Hits: 19, Misses: 2}, 0},
	} {
		now = step.now
		if got, want := reporter.Next(), (model.FleetReport{Version: "1.2", Accelerated: now.Accelerated, FastShare: step.share}); got != want {
			t.Errorf("after %s: got %+v, want %+v", step.what, got, want)
		}
	}
}
