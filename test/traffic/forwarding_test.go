//go:build e2e

package traffic_test

import (
	"slices"
	"testing"
	"time"

	"shunt/agent/source/topology"
	"shunt/lab"
)

func TestForwardingWithL2Population(t *testing.T) {
	newCloud(t, redPorts, lab.Options{L2Population: true}).forwarding()
}
func TestForwardingWithMACLearning(t *testing.T) { newCloud(t, redPorts, lab.Options{}).forwarding() }

func (c cloud) forwarding() {
	c.step("connections take the fast path", func(c cloud) { c.wantFast(c.openAll()...) })
	c.step("IPv6 connections do", func(c cloud) { c.wantFast(c.openAll6()...) })
	c.step("connections opened with the fast path off", cloud.openedWhileOff)
	c.step("toggled in mid-connection", cloud.toggled)
	c.step("networks with equal addresses stay apart", cloud.twinNetworks)
	c.step("kill -9 and restart lose no packet", cloud.agentsKilled)
	c.step("toggled while the agents are dead", cloud.toggledWithoutAgents)
}

func (c cloud) openedWhileOff() {
	c.Cleanup(func() { c.FastPath("on") })
	c.FastPath("off")
	c.Must(c.AwaitFastPath(c.Deadline(), false))
	flows := c.openAll()
	c.wantSlow(flows...)
	c.during(flows, func() { c.FastPath("on") })
	c.wantFast(flows...)
}

func (c cloud) toggled() {
	c.Cleanup(func() { c.FastPath("on") })
	flows := c.openAll()
	c.wantFast(flows...)
	for _, position := range []string{"off", "detach"} {
		c.during(flows, func() { c.FastPath(position) })
		c.wantSlow(flows...)
		c.during(flows, func() {
			c.FastPath("on")
			c.Must(c.AwaitFastPath(c.Deadline(), true))
		})
		c.wantFast(flows...)
	}
}

func (c cloud) twinNetworks() {
	var blue, red []*flow
	for _, server := range servers {
		for _, network := range []string{"tcp", "udp"} {
			from, to := c.FreshPort(), c.FreshPort()
			blue = append(blue, c.connect(network, c.endpoint("client", from), c.endpoint(server, to)))
			red = append(red, c.connect(network, c.endpoint("red-client", from), c.endpoint("red-"+server, to)))
		}
	}
	// A message names its flow, so one that strays fails the exchange that finds it.
	both := slices.Concat(red, blue)
	c.during(both, func() { c.Must(c.Sync(c.Deadline())) })
	c.wantFast(both...)

	// What blue is allowed, and has a lease for, must not help red.
	c.Edit(func(f *topology.File) { f.SecurityGroup("red-servers").Rules = nil })
	c.wantFast(blue...)
	for _, f := range red {
		_, err := f.send(f.client)
		c.Must(err)
	}
	for _, server := range servers {
		c.barrier(c.VM("red-client"), c.VM("red-"+server))
	}
	for _, f := range both {
		if got := c.pending(f.server); got != nil {
			c.Errorf("%s got %q", f.name, got)
		}
	}
}

func (c cloud) agentsKilled() {
	c.Cleanup(c.startAgents)
	flows := c.openAll()
	c.wantFast(flows...)
	c.during(flows, func() {
		c.killAgents()
		// A second later, opened connections take OVS. They earn leases only once conntrack has them, as the unit sees to.
		time.Sleep(1500 * time.Millisecond)
		c.FastPath("hand-over")
	})
	c.wantFast(flows[len(flows)-1], c.open("tcp", "far"))
	c.during(flows, c.startAgents)
	c.wantFast(flows...)
	c.during(flows, func() {
		for _, member := range c.Members {
			c.Must(member.L2.Stop(c.Deadline()))
		}
		c.startAgents()
	})
	c.wantFast(flows...)
}

func (c cloud) toggledWithoutAgents() {
	flows := c.openAll()
	c.wantFast(flows...)
	c.killAgents()
	c.during(flows, func() { c.FastPath("off") })
	c.wantSlow(flows...)
	c.during(flows, func() { c.FastPath("on") })
	c.wantFast(flows[len(flows)-1])
	c.during(flows, func() { c.FastPath("detach") })
	c.wantSlow(flows...)

	// The kill switch outlasts a restart: a supervisor must not undo what an operator did.
	c.during(flows, c.startAgents)
	c.wantSlow(flows...)
	c.during(flows, func() {
		c.FastPath("on")
		c.Must(c.AwaitFastPath(c.Deadline(), true))
	})
	c.wantFast(flows...)
}
