//go:build e2e && guest && soak

package traffic_test

import (
	"net"
	"net/netip"
	"strings"
	"testing"

	"shunt/agent/source/topology"
	"shunt/lab"
)

const addressKbps = 500

// wantFastAt is wantSharedRate for what is sent to an address.
func (r *routerLab) wantFastAt(from, to, address string) {
	r.Helper()
	r.wantSharedRate(bandwidthLoad(from, to, addressKbps), func(port uint16) *flow {
		sink, err := r.At(to).ListenPacket("udp4", netip.AddrPortFrom(netip.IPv4Unspecified(), port).String())
		r.Must(err)
		conn, err := r.At(from).Dial(r.Deadline(), "udp4", netip.AddrPortFrom(netip.MustParseAddr(address), port).String())
		r.Must(err)
		return &flow{client: conn, server: sink.(net.Conn)}
	})
}

func TestLimitedAddressesAndReceiversAreFast(t *testing.T) {
	limit := topology.RateLimit{Kbps: addressKbps, BurstKbits: addressKbps / 5}
	both := topology.RateLimits{Ingress: limit, Egress: limit}
	options := lab.Options{Accelerate: true, L2Population: true, Config: distributedRouting + "[ovs]\nqos_meter_bandwidth = true"}
	r := newRouterLabWith(t, options, func(f *topology.File) {
		addFloatingGateways(f)
		f.Port("spare").QoS.Ingress = topology.QoSLimit{Kbps: addressKbps, BurstKbits: addressKbps / 5}
		f.Router("r1").FloatingIPs[0].RateLimits = topology.RateLimits{Ingress: limit}
	})
	r.Must(r.AwaitFastPath(r.Deadline(), true))
	r.wantFastAt("far", "spare", "10.1.0.12")
	r.wantFastAt("outside", "near", "203.0.113.10")

	r.router().FloatingIPs[0].RateLimits, r.router().Gateway.RateLimits = both, both
	r.Reapply()
	r.wantFastAt("near", "outside", "203.0.113.1")
	r.wantFastAt("green1", "outside", "203.0.113.1")
	r.reaches("outside", "tcp", "203.0.113.10", "near", "203.0.113.1")
	r.expectNoChange()

	filters := func() string {
		device := r.desired().Gateway.Device()
		return r.inside("tc", "filter", "show", "dev", device) + r.inside("tc", "filter", "show", "dev", device, "parent", "ffff:")
	}
	r.expectText("filters", filters(), true, "shunt", "police")
	r.Must(r.Shunt(r.Deadline(), "fastpath", "detach"))
	if left := filters(); strings.Contains(left, "shunt") || !strings.Contains(left, "police") {
		t.Errorf("a detach has left these filters: %s", left)
	}
	r.Must(r.Shunt(r.Deadline(), "fastpath", "on"))
	r.wantFastAt("outside", "near", "203.0.113.10")

	r.router().Distributed = true
	r.Reapply()
	// Under emulation the floating IP may have been announced before its new port was wired.
	r.Command(r.Outside, "ip", "neighbour", "flush", "all")
	r.wantFastAt("outside", "near", "203.0.113.10")
	r.wantFastAt("near", "outside", "203.0.113.1")
}
