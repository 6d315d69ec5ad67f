package loader

import "testing"

func (p packet) asPing(kind string) packet {
	p.ping = kind
	return p
}

func TestEachPingNeedsALeaseOfItsOwn(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		for _, ping := range []packet{localUDP.asPing("request"), localUDP.v6().asPing("request")} {
			r.establish(r.red1, ping, r.red2, ping)
			r.establish(r.red2, ping.reply().asPing("reply"), r.red1, ping.reply().asPing("reply"))
			r.misses(r.red2, ping.reply(), "unconfirmed")
			r.misses(r.red1, ping.asPing("reply"), "unconfirmed")

			// An identifier is no service port.
			ping.fromPort = 21
			r.establish(r.red1, ping, r.red2, ping)
			typeAt := len(ping.bytes()) - 32 - 8
			for _, at := range []int{typeAt, typeAt + 1} {
				frame := ping.bytes()
				frame[at] += 3
				r.frameMisses(r.red1, frame, "protocol")
			}
		}
	})
}

func TestAPingCrossesARouterButNotSNAT(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRouterRig(t, hook)
		r.establish(r.red1, eastWest.asPing("request"), r.blue2, eastWestOut.asPing("request"))
		r.establish(r.nic, packet{from: endpoint{upstream.mac, internet}, to: endpoint{external.mac, floating1}, ping: "request"},
			r.red1, packet{from: endpoint{redGateway.mac, internet}, to: vm1, ttl: 63, ping: "request"})

		r.router.Gateway.SNAT = true
		must(t, r.routers.Add(Router{Router: r.router}))
		r.misses(r.red2, packet{from: vm2, to: endpoint{redGateway.mac, internet}, ping: "request"}, "protocol")
	})
}

func TestAPingNeitherTakesNorMakesAPath(t *testing.T) {
	r := newOpeningRig(t)
	r.want(datagram(open, remote), forwarded)
	r.want(datagram(open, remote).asPing("request"), unhinted)

	r.setRules(vm1, allowAll, nil)
	ping := datagram(vm1, vm2).asPing("request")
	r.carry(ping)
	r.want(ping.next(), forwarded)
	r.want(datagram(vm1, vm2), unhinted)
}
