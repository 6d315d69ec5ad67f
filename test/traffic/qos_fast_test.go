//go:build e2e && guest

package traffic_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"shunt/lab"
	"shunt/lab/labtest"
)

// wantFastAtRate checks a load's rate, and that most of it takes the fast path. The rate must also hold while a flow that
// never does competes with it.
func (c cloud) wantFastAtRate(l load) {
	c.Helper()
	c.Must(c.AwaitFastPath(c.Deadline(), true))
	before := c.Status(c.Here).FastPath
	c.wantRates(l)
	after := c.Status(c.Here).FastPath
	if hits, misses := after.Hits-before.Hits, after.Misses-before.Misses; hits < 4*misses {
		c.Errorf("%d hits and %d misses under the limit", hits, misses)
	}

	const tftp = 69
	slow := c.connect("udp", c.endpoint(l.from, tftp), c.endpoint(l.to, tftp))
	fast := c.connect("udp", c.endpoint(l.from, c.FreshPort()), c.endpoint(l.to, c.FreshPort()))
	ctx, stop := context.WithCancel(c.Deadline())
	var senders sync.WaitGroup
	defer senders.Wait()
	defer slow.server.Close()
	defer slow.client.Close()
	defer stop()
	l.surplus /= 2
	streams := []*stream{c.startStream(ctx, &senders, l, slow), c.startStream(ctx, &senders, l, fast)}
	c.Await(func() error {
		count := func() (offered, arrived float64) {
			for _, s := range streams {
				offered, arrived = offered+float64(s.sent.Swap(0)), arrived+float64(s.received.Swap(0))
			}
			return offered, arrived
		}
		count()
		start := time.Now()
		time.Sleep(3 * measureTime)
		offered, arrived := count()
		if want := l.rate * time.Since(start).Seconds(); offered < 2*want || arrived < 0.95*want || arrived > 1.05*want {
			return fmt.Errorf("%.0f of %.0f packets have arrived on both paths, want %.0f", arrived, offered, want)
		}
		return nil
	})
}

func TestKernelLimitedPortsAreFast(t *testing.T) {
	c := cloud{labtest.NewCluster(t, leftoverTopology, lab.Options{Accelerate: true, NIC: lab.Tap, Config: "[agent]\nextensions = qos"})}
	c.step("ingress bandwidth", func(c cloud) {
		c.setQoS(policies{"vm": "ingress: {kbps: 1000}"})
		c.wantFastAtRate(bandwidthLoad("sink", "vm", 1000))
	})
	c.step("egress bandwidth", func(c cloud) {
		c.setQoS(policies{"vm": "egress: {kbps: 1000}"})
		c.wantFastAtRate(bandwidthLoad("vm", "sink", 1000))
	})
	// Before Linux 6.6 the agent holds the tap's policer while that has hooks.
	c.step("a new rate, with the fast path off", func(c cloud) {
		c.Must(c.Shunt(c.Deadline(), "fastpath", "off"))
		c.setQoS(policies{"vm": "egress: {kbps: 500}"})
		c.wantRates(bandwidthLoad("vm", "sink", 500))
		c.setQoS(nil)
		c.wantUnlimited(bandwidthLoad("vm", "sink", 500))
		c.setQoS(policies{"vm": "egress: {kbps: 1000}"})
	})
	c.step("OVS has the limit back after a detach without an agent", func(c cloud) {
		c.Must(c.Member("node1").L2.Stop(c.Deadline()))
		c.Must(c.Shunt(c.Deadline(), "fastpath", "detach"))
		c.wantRates(bandwidthLoad("vm", "sink", 1000))
		c.vsctl1("set Interface " + c.VM("vm").Device + " ingress_policing_rate=500")
		c.wantRates(bandwidthLoad("vm", "sink", 500))
	})
	c.step("hooks come to a tap that OVS polices", func(c cloud) {
		c.startAgents()
		c.Must(c.Shunt(c.Deadline(), "fastpath", "on"))
		c.wantFastAtRate(bandwidthLoad("vm", "sink", 1000))
	})
}
