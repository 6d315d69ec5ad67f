package backoff

import (
	"testing"
	"time"
)

func TestDelaysDoubleUpToTheLimit(t *testing.T) {
	b := Backoff{Min: time.Second, Max: 5 * time.Second}
	for range 2 {
		// More failures than a duration has bits.
		for failure := range 100 {
			ceiling := []time.Duration{1, 2, 4, 5}[min(failure, 3)] * time.Second
			if delay := b.Next(); delay < ceiling/2 || delay > ceiling {
				t.Fatalf("failure %d: waits %v, want half to all of %v", failure, delay, ceiling)
			}
		}
		b.Reset()
	}
}
