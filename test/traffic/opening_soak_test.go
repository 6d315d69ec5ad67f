//go:build e2e && guest && soak

package traffic_test

import (
	"errors"
	"flag"
	"net/netip"
	"path/filepath"
	"testing"

	"shunt/agent/source/topology"
	"shunt/lab/labtest"
)

var openingSeed = flag.Uint64("opening.seed", 1, "the seed of the moments and packet sequences that opened connections meet")

// releasedBinary is the last release, which "make soak-guest" builds. No connections open in its fast path.
const releasedBinary = "../../bin/shunt-released"

var agentKilled = disturbance{"kill -9", func(c cloud) func() {
	c.Here.L2.Kill()
	return c.startAgents
}}

func TestSoakOpenedConnectionsEndure(t *testing.T) {
	c := newOpeningCloud(t)
	agent, released := c.Here.L2, labtest.Value(filepath.Abs(releasedBinary))(t)
	current, relabelled := agent.Binary, c.otherBuild(object.relabel)
	start := func(c cloud, binary string, accelerate bool) {
		agent.Binary, agent.Accelerate = binary, accelerate
		c.startAgents()
	}
	restart := func(c cloud, binary string, accelerate bool) {
		c.Must(agent.Stop(c.Deadline()))
		start(c, binary, accelerate)
	}
	for i, d := range []disturbance{
		switchedTo("off"), switchedTo("detach"), agentKilled,
		// The last release knows nothing of hints, so only the command can have handed the connections over.
		{"a rollback, and an upgrade from the last release", func(c cloud) func() {
			agent.Kill()
			labtest.Value(c.Here.Shunt(c.Deadline(), "fastpath", "hand-over"))(c)
			start(c, released, false)
			return func() {
				restart(c, released, true)
				c.Must(c.AwaitFastPath(c.Deadline(), true))
				restart(c, current, true)
			}
		}},
		{"kill -9 and another build", func(c cloud) func() {
			agent.Kill()
			return func() { start(c, relabelled, true) }
		}},
		{"kill -9 and no acceleration", func(c cloud) func() {
			agent.Kill()
			start(c, current, false)
			return nil
		}},
	} {
		c.openingStep(d.name, func(c cloud) { c.endure(*openingSeed+uint64(i), c.routesTo("near", "far", "green-far"), d) })
	}
}

func TestSoakRoutedConnectionsEndure(t *testing.T) {
	c, routes := newRoutedOpeningCloud(t)
	edited := func(name string, change func(*topology.File)) disturbance {
		return disturbance{name, func(c cloud) func() { return c.Edit(change) }}
	}
	for i, d := range []disturbance{
		switchedTo("off"), agentKilled,
		{"a restart of the L3 agent", func(c cloud) func() {
			c.Must(c.Here.L3.Stop(c.Deadline()))
			return func() { c.Must(errors.Join(c.Here.L3.Start(c.Deadline()), c.Sync(c.Deadline()))) }
		}},
		edited("another floating IP", func(f *topology.File) {
			floating := f.Routers[0].FloatingIPs[0]
			floating.Address, floating.FixedIP = netip.MustParseAddr("203.0.113.19"), netip.MustParseAddr("10.1.0.19")
			f.Routers[0].FloatingIPs = append(f.Routers[0].FloatingIPs, floating)
		}),
		edited("another rule", func(f *topology.File) {
			group := f.SecurityGroup("services")
			rule := group.Rules[0]
			rule.Family = topology.IPv6
			group.Rules = append(group.Rules, rule)
		}),
	} {
		c.openingStep(d.name, func(c cloud) { c.endure(*openingSeed+uint64(i), routes, d) })
	}
}
