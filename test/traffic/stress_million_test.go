//go:build e2e && soak && !guest

package traffic_test

import (
	"testing"
	"time"

	"shunt/lab"
)

// TestSoakAMillionFlows has the cache and the lease at their defaults.
func TestSoakAMillionFlows(t *testing.T) {
	c := newStressCloud(t, lab.Options{Lease: 2 * time.Second})
	c.step("changing rules cost the other ports no hits", cloud.changingRules)
	c.step("a million flows leave the others' connections fast", func(c cloud) { c.manyFlows(1_000_000) })
}
