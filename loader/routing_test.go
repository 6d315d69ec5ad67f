package loader

import (
	"errors"
	"net/netip"
	"testing"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// The rig's router joins red, blue (renumbered as 10.0.1.0/24) and the flat network public.
var (
	redGateway, blueGateway = at(21, "10.0.0.254"), at(22, "10.0.1.254")
	blueVM, blueRemote      = at(2, "10.0.1.2"), at(4, "10.0.1.4")
	external, upstream      = at(23, "203.0.113.10"), at(24, "203.0.113.1")
	floating1, floating2    = netip.MustParseAddr("203.0.113.21"), netip.MustParseAddr("203.0.113.22")
	internet                = netip.MustParseAddr("198.51.100.7")
)

type routerRig struct {
	*rig
	routers *Routers
	router  *model.Router
	public  maps.Network
}

func newRouterRig(t testing.TB, hook Hook, adjust ...func(*model.FastPathSettings)) routerRig {
	return withRouter(newRig(t, hook, adjust...))
}

func withRouter(r *rig) routerRig {
	t := r.t
	leg := func(network *maps.Network, own endpoint, mtu int) model.RouterPort {
		network.Ports = append(network.Ports, maps.Port{Port: &model.Port{MAC: own.mac}, Transit: true})
		r.write(*network)
		addresses := []netip.Prefix{netip.PrefixFrom(own.ip, 24), netip.PrefixFrom(own.v6().ip, 120)}
		return model.RouterPort{ID: model.PortID(network.ID), Network: network.ID, MAC: own.mac, Addresses: addresses, MTU: mtu, AdminUp: true}
	}
	r.blue.Ports[1].IPs = []netip.Addr{blueVM.ip}
	public := maps.Network{ID: "public", Segment: model.Segment{Type: model.NetworkFlat}, Exit: r.attachment(r.nic, 1500)}
	router := &model.Router{
		ID:          "router",
		Interfaces:  []model.RouterPort{leg(&r.red, redGateway, tenantMTU), leg(&r.blue, blueGateway, 1400)},
		Gateway:     &model.Gateway{RouterPort: leg(&public, external, 1500)},
		FloatingIPs: []model.FloatingIP{{Address: floating1, FixedIP: vm1.ip}, {Address: floating2, FixedIP: remote.ip}},
	}
	routers := NewRouters(r.settings.PinPath)
	t.Cleanup(func() { must(t, routers.Close()) })
	must(t, routers.Add(Router{Router: router}))
	_, err := routers.Refresh()
	must(t, err)
	return routerRig{r, routers, router, public}
}

// hop returns p as a router sends it on.
func hop(p packet, from, to endpoint) packet {
	p.from, p.to, p.ttl = from, to, 63
	return p
}

var (
	eastWest    = packet{from: vm1, to: endpoint{redGateway.mac, blueVM.ip}}
	eastWestOut = hop(eastWest, endpoint{blueGateway.mac, vm1.ip}, blueVM)
)

func TestRoutingBetweenSubnets(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRouterRig(t, hook)
		r.establish(r.red1, eastWest, r.blue2, eastWestOut)
		r.misses(r.red1, eastWest.with(func(p *packet) { p.ttl = 1 }), "ttl")
		r.misses(r.red1, eastWest.with(func(p *packet) { p.ttl, p.port = 1, 5002 }), "ttl")
		r.misses(r.red1, eastWest.with(func(p *packet) { p.size = 1400 - 28 + 1 }), "oversize")

		// A port without security may have the MAC that the router sends from.
		twin := eastWest.with(func(p *packet) { p.from.mac = blueGateway.mac })
		r.establish(r.redOpen, twin.next().next(), r.blue2, eastWestOut.next().next())

		in := packet{from: remote, to: endpoint{redGateway.mac, blueRemote.ip}}
		out := hop(in, endpoint{blueGateway.mac, remote.ip}, blueRemote)
		r.leaseInbound(in.through(fromPeer), r.uplink, out.through(tunnel{from: here, to: peer, vni: blueVNI}))
	})
}

func TestFloatingIPs(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRouterRig(t, hook)
		for _, p := range []packet{{}, {tcp: "A"}, {port: 5002, zeroChecksum: true}} {
			between := func(from, to endpoint) packet { return p.with(func(p *packet) { p.from, p.to = from, to }) }
			far, viaRouter := endpoint{upstream.mac, internet}, endpoint{redGateway.mac, internet}

			r.establish(r.nic, between(far, endpoint{external.mac, floating1}), r.red1, hop(p, viaRouter, vm1))
			r.establish(r.red1, between(vm1, viaRouter), r.nic, hop(p, endpoint{external.mac, floating1}, far))

			r.establish(r.nic, between(far, endpoint{external.mac, floating2}), r.uplink, hop(p, viaRouter, remote).through(toPeer))
			r.leaseInbound(between(remote, viaRouter).through(fromPeer), r.nic, hop(p, endpoint{external.mac, floating2}, far))

			hairpin := hop(p, endpoint{redGateway.mac, floating1}, remote).through(toPeer)
			r.establish(r.red1, between(vm1, endpoint{redGateway.mac, floating2}), r.uplink, hairpin)
		}
	})
}

// A UDP checksum that comes out as zero is sent as all ones.
func TestTranslationKeepsEveryChecksumRight(t *testing.T) {
	in := packet{from: endpoint{upstream.mac, internet}, to: endpoint{external.mac, floating1}}
	out := hop(in, endpoint{redGateway.mac, internet}, vm1)
	const checksum = 40
	port := uint16(1024)
	for ; string(out.with(func(p *packet) { p.port, p.id = port, 1 }).bytes()[checksum:][:2]) != "\xff\xff"; port++ {
		if port == 0 {
			t.Fatal("no port gives that checksum")
		}
	}
	in.port, out.port = port, port
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRouterRig(t, hook)
		r.establish(r.nic, in, r.red1, out)
	})
}

func TestWhatTheRouterDoesOtherwiseIsNeverConfirmed(t *testing.T) {
	r := newRouterRig(t, TC)
	far := endpoint{upstream.mac, internet}
	r.misses(r.nic, packet{from: far, to: external}, "unconfirmed")

	snat := packet{from: vm2, to: endpoint{redGateway.mac, internet}}
	r.misses(r.red2, snat, "unconfirmed")
	r.sent(r.nic, hop(snat, external, far))

	if r.counters().Leases != 0 {
		t.Fatal("a flow got a lease")
	}
}

func TestAFloatingIPWithARateLimitStaysSlow(t *testing.T) {
	r := newRouterRig(t, TC)
	r.router.FloatingIPs[0].Limits.Egress.Kbps = 1000
	must(t, r.routers.Add(Router{Router: r.router}))
	r.misses(r.red1, packet{from: vm1, to: endpoint{redGateway.mac, internet}}, "slow_destination")
	r.misses(r.nic, packet{from: endpoint{upstream.mac, internet}, to: endpoint{external.mac, floating1}}, "slow_destination")
	r.establish(r.red1, eastWest, r.blue2, eastWestOut)
}

func TestEitherAgentRevokesRoutedFlows(t *testing.T) {
	r := newRouterRig(t, TC)
	r.establish(r.red1, eastWest, r.blue2, eastWestOut)

	must(t, r.routers.Remove(r.router.ID))
	r.misses(r.red1, eastWest, "slow_destination")
	must(t, r.routers.Add(Router{Router: r.router}))
	r.establish(r.red1, eastWest, r.blue2, eastWestOut)

	r.blue.Ports[2].Transit = false
	r.write(r.blue)
	must(t, r.sw.RenewTransit())
	r.misses(r.red1, eastWest, "slow_destination")
}

func TestNoRoutedLeaseWithoutALivingL3Agent(t *testing.T) {
	r := newRouterRig(t, TC)
	must(t, r.routers.open.setAliveUntil(0))
	r.misses(r.red1, eastWest, "agent_silent")
	r.establish(r.red1, packet{from: vm1, to: open}, r.redOpen, packet{from: vm1, to: open})
}

func TestUnloadRoutersEndsRoutedLeases(t *testing.T) {
	r := newRouterRig(t, TC)
	r.establish(r.red1, eastWest, r.blue2, eastWestOut)
	must(t, UnloadRouters(r.settings.PinPath))
	r.misses(r.red1, eastWest, "slow_destination")
}

func TestRoutersFillMapsThatAreMadeLateOrAgain(t *testing.T) {
	settings := newSettings(t)
	routers := NewRouters(settings.PinPath)
	defer routers.Close()
	must(t, routers.Add(Router{Router: &model.Router{ID: "router", Interfaces: []model.RouterPort{{Network: "red", MAC: redGateway.mac, AdminUp: true}}}}))
	for range 2 {
		if _, err := routers.Refresh(); !errors.Is(err, ErrNotLoaded) {
			t.Fatalf("got %v, want ErrNotLoaded", err)
		}
		ports := load(t, settings, XDP).collection.Maps[bpf.ShuntMapRouterPorts]
		_, err := routers.Refresh()
		must(t, err)
		must(t, ports.Lookup(bpf.ShuntEntrance{Port: bpf.ShuntMacKey{Network: uint64(maps.KeyOf("red")), Mac: redGateway.mac}}, new(bpf.ShuntRouterPort)))
		must(t, Unload(settings.PinPath))
	}
}
