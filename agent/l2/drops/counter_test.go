package drops

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/model"
)

// started returns a counter of the ports a and b that reads what count returns.
func started(t *testing.T, count func() ([]model.DropCount, error)) *Counter {
	c := NewCounter(slog.New(slog.DiscardHandler))
	c.ports, c.written = portPlans{"a": {}, "b": {}}, true
	c.sources = []*source{{count: func(context.Context, portPlans) ([]model.DropCount, error) { return count() }}}
	go func() { _ = c.Run(t.Context()) }()
	return c
}

func TestTotalsOnlyGrow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reading := model.DropCount{Counter: "one", Reason: model.DropNoRule}
		var failure error
		c := started(t, func() ([]model.DropCount, error) { return []model.DropCount{reading}, failure })
		for _, step := range []struct {
			what       string
			port       model.PortID
			packets    uint64
			failure    error
			a, b, node uint64
		}{
			{"what an earlier agent has counted", "a", 100, nil, 0, 0, 0},
			{"growth", "a", 107, nil, 7, 0, 7},
			{"a failure", "a", 0, errors.New("no answer"), 7, 0, 7},
			{"the same after it", "a", 107, nil, 7, 0, 7},
			{"a counter that begins again", "a", 2, nil, 9, 0, 9},
			{"a counter that passes to another port", "b", 5, nil, 9, 3, 12},
			{"a port that is not plugged", "c", 50, nil, 9, 3, 12},
		} {
			reading.Port, reading.Packets, failure = step.port, step.packets, step.failure
			time.Sleep(time.Second)
			totals := c.Read()
			got := []uint64{totals.Ports["a"].Total(), totals.Ports["b"].Total(), totals.Node.Total()}
			if diff := cmp.Diff([]uint64{step.a, step.b, step.node}, got); diff != "" {
				t.Fatalf("after %s: %s", step.what, diff)
			}
		}
		delete(c.ports, "a")
		time.Sleep(time.Second)
		if totals := c.Read(); totals.Ports["a"] != nil || totals.Node.Total() != 12 {
			t.Errorf("after a port has gone: %+v", totals)
		}
	})
}

func TestSlowCountersHoldNobodyUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		readings := make(chan struct{}, 100)
		c := started(t, func() ([]model.DropCount, error) {
			readings <- struct{}{}
			time.Sleep(5 * time.Second)
			return nil, nil
		})
		var waited time.Duration
		for range 50 {
			start := time.Now()
			c.Read()
			waited += time.Since(start)
			time.Sleep(time.Second)
		}
		if waited != patience || len(readings) != 1 {
			t.Errorf("50 readers have waited for %s, and caused %d readings", waited, len(readings))
		}
	})
}
