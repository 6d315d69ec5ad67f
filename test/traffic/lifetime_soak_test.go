//go:build e2e && soak

package traffic_test

import (
	"fmt"
	"testing"
)

func TestSoakLifetimes(t *testing.T) {
	w := newTwins(t)
	for i := range uint64(8) {
		seed := *lifetimeSeed + 1 + i
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { w.compareLives(t, seed) })
	}
}
