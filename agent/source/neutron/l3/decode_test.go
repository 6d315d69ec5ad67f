package l3

import (
	"net/netip"
	"testing"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
	"shunt/test/rpctest"
)

func TestCapturedRouter(t *testing.T) {
	qos, err := cache.DecodePolicy(rpctest.Captured[rpc.Object](t, "qos_policy"))
	if err != nil {
		t.Fatal(err)
	}
	limits := model.RateLimits{Ingress: rateLimit(qos.Ingress), Egress: rateLimit(qos.Egress)}
	limit := model.RateLimit{Kbps: 100000, BurstKbits: 10000}
	rpctest.Expect(t, "limits", limits, model.RateLimits{Ingress: limit, Egress: limit})
	forwarder, forwarding, err := decodePortForwarding(rpctest.Captured[rpc.Object](t, "port_forwarding"))
	if err != nil {
		t.Fatal(err)
	}
	rpctest.Expect(t, "forwarding", forwarding, model.PortForwarding{
		ID: "8083d9cd-164a-49b1-8ade-c0a26b72f733", Protocol: model.TCP, InternalIP: netip.MustParseAddr("10.1.0.251"),
		ExternalPorts: model.PortRange{Min: 8080, Max: 8080}, InternalPorts: model.PortRange{Min: 80, Max: 80},
	})

	w := rpctest.Captured[*wireRouter](t, "router", `"qos_policy_id": null`, `"qos_policy_id": "gold"`)
	w.Forwarders = []wireFloatingIP{{ID: forwarder, Address: "203.0.113.250"}}
	w.FloatingIPs = append(w.FloatingIPs, w.Forwarders...)
	r, err := routerDecoder{
		forwardings: map[string][]model.PortForwarding{forwarder: {forwarding}},
		limits:      map[string]model.RateLimits{"gold": limits},
	}.router(w)
	if err != nil {
		t.Fatal(err)
	}
	rpctest.Expect(t, "gateway", r.Gateway, &model.Gateway{SNAT: true, RouterPort: model.RouterPort{
		ID: "153a0820-aab5-4742-b26f-35a1bce91b50", Network: "610a4d04-16b6-4b09-80ff-ae6b70aa3eee",
		MAC: model.MAC{0xfa, 0x16, 0x3e, 0x4b, 0x3d, 0xae}, MTU: 1500, AdminUp: true,
		Addresses: []netip.Prefix{netip.MustParsePrefix("203.0.113.88/24")},
		Subnets:   []model.Subnet{{Prefix: netip.MustParsePrefix("203.0.113.0/24"), Gateway: netip.MustParseAddr("203.0.113.1")}},
	}})
	rpctest.Expect(t, "interfaces", len(r.Interfaces), len(w.Interfaces))
	rpctest.Expect(t, "floating IPs", r.FloatingIPs, []model.FloatingIP{
		{ID: "74479db7-5654-428d-b022-a8675a093218", Address: netip.MustParseAddr("203.0.113.117"), FixedIP: netip.MustParseAddr("10.1.0.58"),
			Status: model.FloatingIPActive, Limits: limits},
		{ID: model.FloatingIPID(forwarder), Address: netip.MustParseAddr("203.0.113.250"), Forwardings: []model.PortForwarding{forwarding}},
	})
	rpctest.Expect(t, "routes", r.Routes, []model.Route{{Destination: netip.MustParsePrefix("198.51.100.0/24"), NextHop: netip.MustParseAddr("10.1.0.250")}})
}

func TestRouterValuesAreChecked(t *testing.T) {
	for _, edit := range [][]string{
		{"153a0820-aab5", `x\n-A INPUT`}, {"74479db7", "../"}, {"fa:16:3e:4b:3d:ae", "ff:ff:ff:ff:ff:ff"},
		{`"mtu": 1500`, `"mtu": -1`}, {"203.0.113.117", "2001:db8::1"}, {`"203.0.113.88"`, `"::1"`},
		{`"203.0.113.1"`, `"fe80::1%;"`}, {`"ipv6_ra_mode": null`, `"ipv6_ra_mode": "};"`},
		{`"4": null`, `"4": "-j ACCEPT"`}, {`"admin_state_up"`, `"other"`},
	} {
		if _, err := (routerDecoder{}).router(rpctest.Captured[*wireRouter](t, "router", edit...)); err == nil {
			t.Errorf("%s was accepted", edit[1])
		}
	}
}

func TestUnusableRouteOrNameServerSpoilsNoRouter(t *testing.T) {
	w := rpctest.Captured[*wireRouter](t, "router", "198.51.100.0/24", "2001:db8::/32")
	w.Gateway.Subnets[0].Nameservers = []string{"fe80::1%{ }", "192.0.2.53"}
	var skipped int
	r, err := routerDecoder{skip: func(error) { skipped++ }}.router(w)
	if err != nil {
		t.Fatal(err)
	}
	rpctest.Expect(t, "skipped", skipped, 2)
	rpctest.Expect(t, "routes", r.Routes, nil)
	rpctest.Expect(t, "name servers", r.Gateway.Subnets[0].Nameservers, []netip.Addr{netip.MustParseAddr("192.0.2.53")})
}
