//go:build e2e && guest

package traffic_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/agent/source/topology"
)

// Connections open in the fast path only on the kernel datapath.
func TestKernelOpening(t *testing.T) {
	c := newOpeningCloud(t)
	c.openingStep("short connections open", cloud.shortConnections)
	c.openingStep("what the rules deny stays denied", cloud.deniedOnOpenPaths)
	c.openingStep("fragments and ICMP errors arrive", cloud.unusualAnswers)
	c.openingStep("idle connections last until their rule goes", cloud.openedAndIdle)
	c.openingStep("none notices the kill switch or the agent's death", cloud.switchedOffAndKilled)
}

func (c cloud) switchedOffAndKilled() {
	c.endure(1, c.routesTo("near", "far", "green-far"), switchedTo("off"), disturbance{"kill -9", func(c cloud) func() {
		c.Here.L2.Kill()
		return nil
	}})
}

func (c cloud) shortConnections() {
	for _, r := range c.routesTo("near", "far", "red-near", "red-far", "green-far") {
		c.whenOpened(r, func() { c.Must(r.ask(question{Size: shortAnswer})) })
	}
}

// deniedOnOpenPaths relies on the barriers between the probes, which give the paths their leases.
func (c cloud) deniedOnOpenPaths() {
	const shut = 6000
	for _, server := range servers {
		inbound, outbound, replies := frames{}, frames{}, frames{}
		for _, r := range c.routesTo(server) {
			identify := identity4
			if r.to.Addr().Is6() {
				identify = identity6
			}
			from, to := identify(r.client), identify(r.server)
			if r.network == "tcp" {
				inbound[r.String()], outbound[r.String()] = c.synFrame(from, to, shut), c.synFrame(to, from, c.FreshPort())
				continue
			}
			inbound[r.String()], outbound[r.String()] = c.udpFrame(from, to, c.FreshPort(), shut), c.udpFrame(to, from, answeringPort, c.FreshPort())
			port := c.openedFlow(r).serverPort()
			replies[r.String()] = c.udpFrame(to, from, port, port)
		}
		c.wire("client", server).wantDropped(inbound)
		back := c.wire(server, "client")
		back.wantDropped(outbound)
		c.wire("red-"+server, "red-client").wantDropped(replies)
		back.wantPassed(replies)
	}
}

func (f *flow) serverPort() uint16 {
	return netip.MustParseAddrPort(f.server.LocalAddr().String()).Port()
}

func (c cloud) unusualAnswers() {
	for _, r := range c.routesTo("near", "far", "green-far") {
		if r.network != "udp" {
			continue
		}
		c.whenOpened(r, func() { c.Must(r.ask(question{Size: 4000})) })
		closed := r
		closed.to = netip.AddrPortFrom(r.to.Addr(), c.FreshPort())
		c.Must(errors.Join(r.server.Sysctl("net/ipv4/icmp_ratelimit", "0"), r.server.Sysctl("net/ipv6/icmp/ratelimit", "0")))
		c.whenOpened(r, func() {
			if err := closed.ask(question{Size: shortAnswer}); !errors.Is(err, syscall.ECONNREFUSED) {
				c.Fatalf("%s is not refused: %v", closed, err)
			}
		})
	}
}

func (c cloud) openedAndIdle() {
	var flows []*flow
	for _, r := range c.routesTo(servers...) {
		flows = append(flows, c.openedFlow(r))
	}
	time.Sleep(model.DefaultLease + time.Second)
	wantTracked := func(f *flow) {
		c.Await(func() error {
			for _, member := range c.Members[:f.nodes] {
				entries := c.conntrack(member, f.serverPort())
				client := netip.MustParseAddrPort(f.client.LocalAddr().String()).Addr()
				if !slices.ContainsFunc(entries, func(e string) bool { return strings.Contains(e, fmt.Sprintf("orig=(src=%s,", client)) }) {
					return fmt.Errorf("for %s, conntrack on %s has %q", f.name, member.Name, entries)
				}
			}
			return nil
		})
	}
	for _, f := range flows {
		if _, tcp := f.client.(*net.TCPConn); tcp {
			wantTracked(f)
		}
		c.Must(f.carry(f.server, f.client))
		c.Must(f.exchange(3))
		wantTracked(f)
	}
	c.Edit(func(f *topology.File) { f.SecurityGroup("servers").Rules = nil })
	c.wantCutOff(flows...)
}
