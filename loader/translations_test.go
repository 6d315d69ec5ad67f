package loader

import (
	"net/netip"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/bpf"
)

var (
	farAway    = endpoint{upstream.mac, internet}
	viaRed     = endpoint{redGateway.mac, internet}
	forwarding = netip.MustParseAddr("203.0.113.30")

	masqueraded    = packet{from: vm2, fromPort: 40000, to: viaRed, port: 443}
	masqueradedOut = packet{from: external, fromPort: 1234, to: farAway, port: 443, ttl: 63}
)

func newSNATRig(t *testing.T, hook Hook) routerRig {
	r := newRouterRig(t, hook)
	r.router.Gateway.SNAT = true
	r.router.FloatingIPs = append(r.router.FloatingIPs, model.FloatingIP{Address: forwarding, Forwardings: make([]model.PortForwarding, 1)})
	must(t, r.routers.Add(Router{Router: r.router}))
	r.misses(r.nic, packet{from: farAway, to: endpoint{external.mac, floating1}, port: 9}, "unconfirmed") // Shows where upstream is.
	return r
}

func (p packet) tuple() model.Tuple {
	tuple := model.Tuple{Protocol: model.UDP, Source: netip.AddrPortFrom(p.from.ip, p.fromPort), Destination: netip.AddrPortFrom(p.to.ip, p.port)}
	if p.tcp != "" {
		tuple.Protocol = model.TCP
	}
	return tuple
}

// serve plays a conntrack that makes out of in and knows nothing else. It returns the number of look-ups.
func (r routerRig) serve(in, out packet, timeout time.Duration) (asked int) {
	r.t.Helper()
	must(r.t, r.routers.ServeNATLookups(time.Now(), 100, func(id model.RouterID, tuples []model.Tuple) (map[model.Tuple]model.Translation, error) {
		if asked += len(tuples); id != r.router.ID {
			r.t.Errorf("asked about router %s", id)
		}
		return map[model.Tuple]model.Translation{
			in.tuple(): {NewSource: out.tuple().Source, NewDestination: out.tuple().Destination, Timeout: timeout},
		}, nil
	}))
	return asked
}

func TestSNATAndPortForwardingFollowConntrack(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		for _, kind := range []packet{{}, {tcp: "A"}, {zeroChecksum: true}} {
			r := newSNATRig(t, hook)
			like := func(p packet) packet {
				return p.with(func(p *packet) { p.tcp, p.zeroChecksum = kind.tcp, kind.zeroChecksum })
			}
			learn := func(in, out packet) (packet, packet) {
				t.Helper()
				input := r.nic
				if in, out = like(in), like(out); in.from == vm2 {
					input = r.red2
				}
				r.misses(input, in, "untranslated")
				if r.serve(in, out, time.Minute) != 0 {
					t.Fatal("a flow's first packet raised a look-up")
				}
				r.misses(input, in, "untranslated")
				r.serve(in, out, time.Minute)
				return in, out
			}

			in, out := learn(masqueraded, masqueradedOut)
			r.establish(r.red2, in, r.nic, out)

			in, out = learn(packet{from: farAway, fromPort: 443, to: external, port: 1234}, packet{from: viaRed, fromPort: 443, to: vm2, port: 40000, ttl: 63})
			r.establish(r.nic, in, r.red2, out)

			in, out = learn(packet{from: farAway, fromPort: 50000, to: endpoint{external.mac, forwarding}, port: 2222},
				packet{from: viaRed, fromPort: 50000, to: remote, port: 22, ttl: 63})
			r.establish(r.nic, in, r.uplink, out.through(toPeer))

			r.establish(r.nic, like(packet{from: farAway, to: endpoint{external.mac, floating1}}), r.red1, like(packet{from: viaRed, to: vm1, ttl: 63}))
		}
	})
}

// ask has the programs ask about the masqueraded flow.
func (r routerRig) ask() {
	r.t.Helper()
	r.misses(r.red2, masqueraded, "untranslated")
	r.misses(r.red2, masqueraded, "untranslated")
}

func TestANeighboursTranslatedPacketConfirmsNothing(t *testing.T) {
	r := newSNATRig(t, TC)
	neighbours := masqueradedOut.with(func(p *packet) { p.fromPort++ })
	r.ask()
	r.sent(r.nic, neighbours)
	r.serve(masqueraded, masqueradedOut, time.Minute)
	r.misses(r.red2, masqueraded, "unconfirmed")
	r.sent(r.nic, neighbours)
	r.establish(r.red2, masqueraded, r.nic, masqueradedOut)
}

// Linux forwards a packet with a bad checksum, but does not translate it.
func TestAnUntranslatedPacketConfirmsNothing(t *testing.T) {
	r := newSNATRig(t, TC)
	r.ask()
	r.sent(r.nic, masqueraded.with(func(p *packet) { p.from.mac, p.to, p.ttl = external.mac, farAway, 63 }))
	r.misses(r.red2, masqueraded, "untranslated")
}

func TestATranslationEndsWithItsConntrackEntryOrItsRouter(t *testing.T) {
	r := newSNATRig(t, TC)
	r.ask()
	r.serve(masqueraded, masqueradedOut, -time.Second)
	r.misses(r.red2, masqueraded, "untranslated")

	must(t, r.routers.Add(Router{Router: r.router}))
	r.serve(packet{}, packet{}, 0)
	r.ask()
	r.serve(masqueraded, masqueradedOut, time.Minute)
	r.establish(r.red2, masqueraded, r.nic, masqueradedOut)
	must(t, r.routers.Add(Router{Router: r.router}))
	r.misses(r.red2, masqueraded, "untranslated")
}

func TestATranslationInUseIsAskedForAgainBeforeItEnds(t *testing.T) {
	r := newSNATRig(t, TC)
	r.ask()
	r.serve(masqueraded, masqueradedOut, time.Minute)
	r.eachTranslation(func(entry *bpf.ShuntTranslation) { entry.RenewAt = 0 })
	r.misses(r.red2, masqueraded, "unconfirmed")
	if asked := r.serve(masqueraded, masqueradedOut, time.Minute); asked != 1 {
		t.Fatalf("%d look-ups, want 1", asked)
	}
}

func (r routerRig) eachTranslation(change func(*bpf.ShuntTranslation)) {
	kernel := r.fastPath.collection.Maps[bpf.ShuntMapTranslations]
	must(r.t, scan(kernel, func(lookup bpf.ShuntNatLookup, entry *bpf.ShuntTranslation) {
		change(entry)
		must(r.t, kernel.Put(lookup, entry))
	}))
}

func TestAPortThatIsForwardedToFTPStaysSlow(t *testing.T) {
	r := newSNATRig(t, TC)
	in := packet{from: farAway, fromPort: 50000, to: endpoint{external.mac, forwarding}, port: 2121, tcp: "A"}
	r.misses(r.nic, in, "untranslated")
	r.misses(r.nic, in, "untranslated")
	r.serve(in, packet{from: viaRed, fromPort: 50000, to: vm2, port: 21}, time.Minute)
	r.misses(r.nic, in, "service_port")

	r.ask()
	r.serve(masqueraded, masqueradedOut.with(func(p *packet) { p.fromPort = 21 }), time.Minute)
	r.misses(r.red2, masqueraded, "service_port")
}

func TestAHairpinWithoutAFloatingSourceIsMasqueraded(t *testing.T) {
	r := newSNATRig(t, TC)
	r.misses(r.red2, packet{from: vm2, to: endpoint{redGateway.mac, floating1}}, "untranslated")
}

func TestARateLimitKeepsSNATAndPortForwardingSlow(t *testing.T) {
	r := newSNATRig(t, TC)
	for _, limits := range []*model.RateLimits{&r.router.Gateway.Limits, &r.router.FloatingIPs[2].Limits} {
		limits.Ingress.Kbps = 1000
		must(t, r.routers.Add(Router{Router: r.router}))
		r.misses(r.red2, masqueraded, "slow_destination")
		r.misses(r.nic, packet{from: farAway, to: external}, "slow_destination")
		r.misses(r.nic, packet{from: farAway, to: endpoint{external.mac, forwarding}}, "slow_destination")
		r.establish(r.red1, packet{from: vm1, to: viaRed}, r.nic, packet{from: endpoint{external.mac, floating1}, to: farAway, ttl: 63})
		limits.Ingress.Kbps = 0
	}
}
