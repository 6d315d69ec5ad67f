package loader

import (
	"net/netip"
	"testing"

	"github.com/gopacket/gopacket/layers"
)

func TestTheSlowPathKeepsOfIPv6(t *testing.T) {
	udp := localUDP.v6()
	next := func(protocol layers.IPProtocol) []byte {
		return udp.with(func(p *packet) { p.edit6 = func(ip *layers.IPv6) { ip.NextHeader = protocol } }).bytes()
	}
	cases := []struct {
		reason string
		frame  []byte
	}{
		{"fragment", next(layers.IPProtocolIPv6Fragment)},
		{"ip_options", next(layers.IPProtocolIPv6HopByHop)},
		{"ip_options", next(layers.IPProtocolIPv6Routing)},
		{"ip_options", next(layers.IPProtocolIPv6Destination)},
		{"protocol", next(layers.IPProtocolICMPv6)},
		{"service_port", udp.with(func(p *packet) { p.port = 547 }).bytes()},
		{"oversize", udp.with(func(p *packet) { p.size = tenantMTU - 48 + 1 }).bytes()},
		{"malformed", udp.with(func(p *packet) { p.edit6 = func(ip *layers.IPv6) { ip.Version = 4 } }).bytes()},
		{"malformed", udp.bytes()[:80]},
		{"malformed", append(udp.bytes(), 0)},
		{"foreign_source", packet{from: endpoint{vm1.mac, open.v6().ip}, to: vm2.v6()}.bytes()},
		// These addresses begin with the bytes of the IPv4 flow's.
		{"foreign_source", packet{from: at(1, "a00:1::"), to: at(2, "a00:2::")}.bytes()},
		{"unconfirmed", udp.with(func(p *packet) { p.to.ip = netip.MustParseAddr("fd00::1:0:0:2") }).bytes()},
	}
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		r.establish(r.red1, localUDP, r.red2, localUDP)
		r.establish(r.red1, udp, r.red2, udp)
		for _, c := range cases {
			r.frameMisses(r.red1, c.frame, c.reason)
		}
		largest := udp.with(func(p *packet) { p.size = tenantMTU - 48 })
		r.hits(r.red1, largest, r.red2, largest)
	})
}

func TestEncapsulationOfEitherVersionInEither(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		for _, ends := range [][3]endpoint{{here, peer, farPeer}, {here.v6(), peer.v6(), farPeer.v6()}} {
			here, peer, farPeer := ends[0], ends[1], ends[2]
			r.useUnderlay(here, peer)
			must(t, r.sw.SetTunnel(vxlanTo(farPeer.ip), true))
			for _, p := range []packet{remoteUDP, remoteUDP.v6()} {
				r.misses(r.red1, p, "unconfirmed")
				r.sent(r.uplink, p.through(tunnel{from: here, to: farPeer, vni: redVNI}))
				r.establish(r.red1, p, r.uplink, p.through(tunnel{from: here, to: peer, vni: redVNI, tos: 0x28}))

				r.leaseInbound(p.reply().through(tunnel{from: peer, to: here, vni: redVNI}), r.red1, p.reply())
				for _, other := range []tunnel{
					{from: farPeer, to: here, vni: redVNI},
					{from: peer, to: endpoint{here.mac, farPeer.ip}, vni: redVNI},
					{from: peer, to: here, vni: redVNI, tos: 3},
				} {
					if r.receive(r.uplink, p.reply().through(other).bytes()) != nil {
						t.Errorf("forwarded through %+v", other)
					}
				}
			}
		}
	})
}

func TestRoutingIPv6(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRouterRig(t, hook)
		in := eastWest.v6()
		r.establish(r.red1, in, r.blue2, eastWestOut.v6())
		r.misses(r.red1, in.with(func(p *packet) { p.ttl = 1 }), "ttl")

		// This address begins with the bytes of a floating IP, which is no reason to translate it.
		far := endpoint{upstream.mac, netip.MustParseAddr("cb00:7115::7")}
		in = packet{from: far, to: endpoint{external.mac, vm1.v6().ip}}
		r.establish(r.nic, in, r.red1, hop(in, endpoint{redGateway.mac, far.ip}, vm1.v6()))
		out := packet{from: vm1.v6(), to: endpoint{redGateway.mac, far.ip}}
		r.establish(r.red1, out, r.nic, hop(out, endpoint{external.mac, out.from.ip}, far))
	})
}
