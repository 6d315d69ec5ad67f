//go:build e2e

package traffic_test

import (
	"testing"

	"shunt/agent/source/topology"
	"shunt/lab"
)

const eventsConfig = "[agent]\nextensions = qos\n"

func TestEvents(t *testing.T) {
	c := newCloud(t, bystanderPorts, lab.Options{Config: eventsConfig})
	c.step("drops are counted", cloud.countedDrops)
	c.step("a rate limit's drops are counted", func(c cloud) { c.overTheLimit(topology.QoSLimit{Kpps: 1, BurstKpackets: 1}) })
}
