//go:build e2e && guest

package traffic_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"shunt/lab"
	"shunt/lab/labtest"
)

// wantFastAtRate is wantSharedRate between two VMs.
func (c cloud) wantFastAtRate(l load) {
	c.Helper()
	c.Must(c.AwaitFastPath(c.Deadline(), true))
	c.wantSharedRate(l, func(port uint16) *flow { return c.connect("udp", c.endpoint(l.from, port), c.endpoint(l.to, port)) })
}

// wantSharedRate checks that a load arrives at its rate and takes the fast path. The rate must also hold while a flow that
// never does competes with it.
func (c cloud) wantSharedRate(l load, open func(port uint16) *flow) {
	c.Helper()
	const tftp = 69
	flows := []*flow{open(c.FreshPort()), open(tftp)}
	ctx, stop := context.WithCancel(c.Deadline())
	var senders sync.WaitGroup
	defer senders.Wait()
	defer stop()
	var streams []*stream
	count := func() (offered, arrived float64) {
		for _, s := range streams {
			offered, arrived = offered+float64(s.sent.Swap(0)), arrived+float64(s.received.Swap(0))
		}
		return offered, arrived
	}
	l.surplus = 2.5
	for _, f := range flows {
		defer f.server.Close()
		defer f.client.Close()
		streams = append(streams, c.startStream(ctx, &senders, l, f))
		c.Await(func() error {
			before := c.Status(c.Here).FastPath
			count()
			start := time.Now()
			time.Sleep(3 * measureTime)
			offered, arrived := count()
			want, after := l.rate*time.Since(start).Seconds(), c.Status(c.Here).FastPath
			hits, misses := float64(after.Hits-before.Hits), float64(after.Misses-before.Misses)
			report := fmt.Sprintf("%s to %s in %d flows: %.0f of %.0f packets have arrived, want %.0f; %.0f hits and %.0f misses",
				l.from, l.to, len(streams), arrived, offered, want, hits, misses)
			if offered < 1.8*want || arrived < 0.95*want || arrived > 1.05*want || hits == 0 || len(streams) == 1 && hits < 4*misses {
				return errors.New(report)
			}
			c.Log(report)
			return nil
		})
	}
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
