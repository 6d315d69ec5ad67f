//go:build e2e && guest && soak

package traffic_test

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"shunt/agent/source/topology"
	"shunt/lab"
)

// TestRouterRateLimits needs act_police, which the guest's kernel has and a build machine's may lack.
func TestRouterRateLimits(t *testing.T) {
	r := newRouterLabWith(t, lab.Options{Accelerate: true, L2Population: true, Config: distributedRouting}, addFloatingGateways)
	type flow struct{ from, to, address string }
	var (
		toFloating   = flow{"outside", "near", "203.0.113.10"}
		fromFloating = flow{"near", "outside", "203.0.113.1"}
		fromGateway  = flow{"green1", "outside", "203.0.113.1"}
		toOther      = flow{"outside", "far", "203.0.113.11"}
	)
	expect := func(f flow, kbps uint32) {
		t.Helper()
		got, want := 0.0, float64(kbps)
		wrong := func() error {
			return fmt.Errorf("%s to %s: %.0f kbit/s of %d offered, want about %d", f.from, f.to, got, routerOfferedKbps, kbps)
		}
		// A machine that stalls delivers too little, and gets another try. It never delivers too much.
		r.Await(func() error {
			if got = r.deliveredKbps(f.from, f.to, netip.MustParseAddr(f.address)); got < 0.75*want {
				return wrong()
			}
			return nil
		})
		if got > 1.15*want {
			t.Error(wrong())
		}
		t.Logf("%s to %s: %.0f kbit/s, expected %d", f.from, f.to, got, kbps)
	}
	limit := func(kbps uint32) topology.RateLimit { return topology.RateLimit{Kbps: kbps, BurstKbits: kbps / 5} }
	r.everyPathWorks()
	r.reaches("outside", "udp", "203.0.113.10", "near", "203.0.113.1")

	r.router().FloatingIPs[0].RateLimits = topology.RateLimits{Ingress: limit(200), Egress: limit(400)}
	r.router().Gateway.RateLimits.Egress = limit(300)
	r.Reapply()
	expect(toFloating, 200)
	expect(fromFloating, 400)
	expect(fromGateway, 300)
	expect(toOther, routerOfferedKbps)
	r.expectNoChange()

	r.router().FloatingIPs[0].RateLimits = topology.RateLimits{Ingress: limit(500)}
	r.Reapply()
	expect(toFloating, 500)
	expect(fromFloating, routerOfferedKbps)

	for _, up := range []bool{false, true} {
		r.router().AdminUp = &up
		r.Reapply()
	}
	r.reaches("outside", "udp", "203.0.113.10", "near", "203.0.113.1")
	expect(toFloating, 500)

	r.router().Distributed = true
	r.router().FloatingIPs[0].RateLimits.Egress = limit(400)
	r.Reapply()
	// Under emulation the floating IP may have been announced before its new port was wired.
	r.Command(r.Outside, "ip", "neighbour", "flush", "all")
	r.everyPathWorks()
	r.reaches("outside", "udp", "203.0.113.10", "near", "203.0.113.1")
	expect(toFloating, 500)
	expect(fromFloating, 400)
	expect(fromGateway, 300)

	qdiscs := func() string { return r.inside("tc", "qdisc") + r.in("snat-r1", "tc", "qdisc") }
	r.expectText("qdiscs", qdiscs(), true, "htb", "ingress")
	r.router().FloatingIPs[0].RateLimits, r.router().Gateway.RateLimits = topology.RateLimits{}, topology.RateLimits{}
	r.Reapply()
	r.expectText("qdiscs", qdiscs(), false, "htb", "ingress")
}

// routerOfferedKbps is low enough for an emulated machine to forward.
const routerOfferedKbps = 1000

// deliveredKbps offers UDP at a steady rate, and returns the rate of the frames that arrive.
func (r *routerLab) deliveredKbps(from, to string, address netip.Addr) float64 {
	r.Helper()
	const (
		port      = 7100
		frameBits = 8000
		payload   = frameBits/8 - 14 - 20 - 8
		duration  = 3 * time.Second
		gap       = time.Second * frameBits / (1000 * routerOfferedKbps)
	)
	sink, err := r.At(to).ListenPacket("udp4", netip.AddrPortFrom(netip.IPv4Unspecified(), port).String())
	r.Must(err)
	defer sink.Close()
	conn, err := r.At(from).Dial(r.Deadline(), "udp4", netip.AddrPortFrom(address, port).String())
	r.Must(err)
	defer conn.Close()
	arrived := make(chan int)
	go func() {
		count := 0
		for buffer := make([]byte, payload); ; count++ {
			if _, _, err := sink.ReadFrom(buffer); err != nil {
				arrived <- count
				return
			}
		}
	}()
	start := time.Now()
	for due := time.Duration(0); due < duration; due += gap {
		time.Sleep(time.Until(start.Add(due)))
		_, err := conn.Write(make([]byte, payload))
		r.Must(err)
	}
	elapsed := time.Since(start)
	r.Must(sink.SetReadDeadline(time.Now().Add(routerSilence)))
	return float64(<-arrived) * frameBits / 1000 / elapsed.Seconds()
}
