//go:build e2e && guest

package traffic_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab/labtest"
)

func TestKernelOpeningBehindTheHybridFirewall(t *testing.T) {
	c := newOpeningCloudOf(t, cloudTopology, model.HybridFirewall)
	c.openingStep("short connections open", cloud.shortConnections)
	c.openingStep("what the rules deny stays denied", cloud.deniedOnOpenPaths)
	c.openingStep("fragments and ICMP errors arrive", cloud.unusualAnswers)
	c.openingStep("idle connections last until their rule goes", cloud.openedAndIdle)
	c.openingStep("so do those that conntrack has not heard of", func(c cloud) {
		var flows []*flow
		for _, r := range c.routesTo(servers...) {
			if r.network == "udp" {
				flows = append(flows, c.openedFlow(r))
			}
		}
		c.Edit(func(f *topology.File) { f.SecurityGroup("servers").Rules = nil })
		c.wantCutOff(flows...)
	})
	c.openingStep("another owner's rule bites", cloud.foreignRule)
	c.openingStep("none notices the kill switch or the agent's death", cloud.switchedOffAndKilled)
}

func (c cloud) foreignRule() {
	const limit = 2 * time.Second
	node, r, port := c.Members[0], c.routesTo("far")[1], c.FreshPort()
	change := func(command, rule string) {
		c.Command(node.Namespace, strings.Fields("iptables "+command+" FORWARD "+rule)...)
	}
	const elsewhere = "-o docker0 -j DROP"
	change("-I", elsewhere)
	defer change("-D", elsewhere)
	time.Sleep(limit)
	c.openedFlow(r)

	closing := fmt.Sprintf("-p udp -m udp --dport %d -j DROP", port)
	change("-I", closing)
	time.Sleep(limit)
	w := c.wire("client", "far")
	w.wantPassed(frames{"a datagram to another port": c.udpFrame(identity4(w.from), identity4(w.to), c.FreshPort(), c.FreshPort())})
	w.wantDropped(frames{"a datagram to that port": c.udpFrame(identity4(w.from), identity4(w.to), c.FreshPort(), port)})
	c.Await(func() error { return labtest.Contains(c.Status(node).FastPath.Opening.Reason, closing) })
	change("-D", closing)
	c.openedFlow(r)
}
