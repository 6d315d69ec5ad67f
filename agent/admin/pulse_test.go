package admin

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestPulseFailsOnlyWhileTheLoopIsStuck(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pulse := NewPulse(time.Minute)
		for range 20 {
			<-pulse.Beat()
			if err := pulse.Err(); err != nil {
				t.Fatalf("an idle loop: %v", err)
			}
		}
		pulse.Beat()
		time.Sleep(61 * time.Second)
		if err := pulse.Err(); err == nil || !strings.Contains(err.Error(), "stuck for 1m1s") {
			t.Fatalf("a stuck loop: %v", err)
		}
		pulse.Beat()
		if err := pulse.Err(); err != nil {
			t.Fatalf("a loop that has come round again: %v", err)
		}
	})
}
