package process

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"shunt/agent/admin"
	"shunt/agent/model"
)

func TestReadinessNeverWaitsLong(t *testing.T) {
	for name, test := range map[string]struct {
		status admin.Status
		line   string
		after  time.Duration
	}{
		"in sync":       {admin.Status{Sync: admin.Sync{InSync: true}}, "in sync", startingPoll},
		"silent server": {admin.Status{}, "syncing", readyPatience},
		"no broker": {
			admin.Status{Source: model.SourceStatus{Kind: "neutron", Error: "refused\nMAINPID=1"}},
			"neutron: refused MAINPID=1", startingPoll,
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			start := time.Now()
			var got []string
			reportProgress(ctx, func(state string) {
				got = append(got, state)
				if state == "READY=1" && time.Since(start) != test.after {
					t.Errorf("%s: ready after %s, want %s", name, time.Since(start), test.after)
				}
			}, func() admin.Status { return test.status })
			if want := []string{"STATUS=" + test.line, "READY=1", "STOPPING=1"}; !slices.Equal(got, want) {
				t.Errorf("%s: notified %q, want %q", name, got, want)
			}
		})
	}
}

func TestStuckAgentStarvesTheWatchdog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		start, fed := time.Now(), 0
		alive := func() error {
			if time.Since(start) > time.Minute {
				return errors.New("stuck")
			}
			return nil
		}
		feedWatchdog(ctx, func(string) { fed++ }, 30*time.Second, alive, slog.New(slog.DiscardHandler))
		if fed != 6 {
			t.Errorf("fed %d times, want 6: every 10 s of the first minute", fed)
		}
	})
}
