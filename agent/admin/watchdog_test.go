package admin

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestWatchdogFailsOnlyWhileTheLoopIsStuck(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		watchdog := NewWatchdog(time.Minute)
		for range 20 {
			<-watchdog.Feed()
			if err := watchdog.Err(); err != nil {
				t.Fatalf("an idle loop: %v", err)
			}
		}
		watchdog.Feed()
		time.Sleep(61 * time.Second)
		if err := watchdog.Err(); err == nil || !strings.Contains(err.Error(), "stuck for 1m1s") {
			t.Fatalf("a stuck loop: %v", err)
		}
		watchdog.Feed()
		if err := watchdog.Err(); err != nil {
			t.Fatalf("a loop that has come round again: %v", err)
		}
	})
}
