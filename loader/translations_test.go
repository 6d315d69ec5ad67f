package loader

import (
	"errors"
	"net/netip"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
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

// routerContext is struct __sk_buff as a router's shared programs get it.
type routerContext struct {
	_                       [9]uint32
	IngressIfindex, Ifindex uint32
	_                       uint32
	Device                  [bpf.ShuntRouterDeviceDEVICE_IS_GATEWAY + 1]uint32
	_                       [31]uint32
}

// A hookRun is a packet at one hook of a router.
type hookRun struct {
	at    bpf.ShuntSharedProgram
	frame []byte
	// from is the device by which it has entered.
	from    maps.Ifindex
	gateway bool
	slot    maps.Slot
}

func (r routerRig) entering(p packet) hookRun {
	s := hookRun{at: bpf.ShuntSharedProgramPROGRAM_ROUTER_IN, frame: p.bytes(), from: r.red1, slot: r.routers.open.routers[r.router.ID].slot}
	if p.to.mac == external.mac {
		s.from, s.gateway = r.nic, true
	}
	return s
}

func (s hookRun) leaving(p packet) hookRun {
	s.at, s.frame, s.gateway = bpf.ShuntSharedProgramPROGRAM_ROUTER_OUT, p.bytes(), p.from.mac == external.mac
	return s
}

// watch runs the router's hooks on one core, as the kernel would.
func (r routerRig) watch(runs ...hookRun) {
	r.t.Helper()
	m := r.routers.open
	slot := m.routers[r.router.ID].slot
	must(r.t, m.watch(slot, m.generations.Generation(slot)))

	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all, one unix.CPUSet
	must(r.t, unix.SchedGetaffinity(0, &all))
	for cpu := 0; one.Count() == 0; cpu++ {
		if all.IsSet(cpu) {
			one.Set(cpu)
		}
	}
	must(r.t, unix.SchedSetaffinity(0, &one))
	defer func() { must(r.t, unix.SchedSetaffinity(0, &all)) }()

	for _, s := range runs {
		context := routerContext{IngressIfindex: uint32(s.from), Ifindex: uint32(s.from)}
		context.Device[bpf.ShuntRouterDeviceDEVICE_ZONE] = uint32(maps.RouterZone(s.slot))
		context.Device[bpf.ShuntRouterDeviceDEVICE_ROUTER] = uint32(maps.KeyOfRouter(r.router.ID))
		if s.gateway {
			context.Device[bpf.ShuntRouterDeviceDEVICE_IS_GATEWAY] = 1
		}
		var program *ebpf.Program
		must(r.t, m.kernel[bpf.ShuntMapPrograms].Lookup(s.at, &program))
		_, err := program.Run(&ebpf.RunOptions{Data: s.frame, Context: context})
		must(r.t, errors.Join(err, program.Close()))
	}
}

// translates plays a router that makes out of in.
func (r routerRig) translates(in, out packet) {
	r.t.Helper()
	r.watch(r.entering(in), r.entering(in).leaving(out))
}

var (
	answer    = packet{from: farAway, fromPort: 443, to: external, port: 1234}
	answerOut = packet{from: viaRed, fromPort: 443, to: vm2, port: 40000, ttl: 63}
)

func TestSNATAndPortForwardingFollowConntrack(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		for _, kind := range []packet{{}, {tcp: "A"}, {zeroChecksum: true}} {
			r := newSNATRig(t, hook)
			like := func(p packet) packet {
				return p.with(func(p *packet) { p.tcp, p.zeroChecksum = kind.tcp, kind.zeroChecksum })
			}
			r.misses(r.red2, like(masqueraded), "untranslated")
			r.misses(r.nic, like(answer), "untranslated")
			r.translates(like(masqueraded), like(masqueradedOut))
			r.establish(r.red2, like(masqueraded), r.nic, like(masqueradedOut))
			r.establish(r.nic, like(answer), r.red2, like(answerOut))

			in := like(packet{from: farAway, fromPort: 50000, to: endpoint{external.mac, forwarding}, port: 2222})
			out := like(packet{from: viaRed, fromPort: 50000, to: remote, port: 22, ttl: 63})
			r.misses(r.nic, in, "untranslated")
			r.translates(in, out)
			r.establish(r.nic, in, r.uplink, out.through(toPeer))

			r.establish(r.nic, like(packet{from: farAway, to: endpoint{external.mac, floating1}}), r.red1, like(packet{from: viaRed, to: vm1, ttl: 63}))
		}
	})
}

func TestANeighboursTranslatedPacketConfirmsNothing(t *testing.T) {
	r := newSNATRig(t, TC)
	neighbours := masqueradedOut.with(func(p *packet) { p.fromPort++ })
	r.misses(r.red2, masqueraded, "untranslated")
	r.sent(r.nic, neighbours)
	r.translates(masqueraded, masqueradedOut)
	r.misses(r.red2, masqueraded, "unconfirmed")
	r.sent(r.nic, neighbours)
	r.establish(r.red2, masqueraded, r.nic, masqueradedOut)
}

func TestOnlyThePacketThatHasEnteredARouterShowsItsTranslation(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newSNATRig(t, hook)
		in, out := r.entering(masqueraded), r.entering(masqueraded).leaving(masqueradedOut)
		changed := func(s hookRun, change func(*hookRun)) hookRun {
			s.frame = slices.Clone(s.frame)
			change(&s)
			return s
		}
		flipped := func(s hookRun, at int, bits byte) hookRun {
			return changed(s, func(s *hookRun) { s.frame[at] ^= bits })
		}
		const etherType, ipHeader = 12, 14
		for name, runs := range map[string][]hookRun{
			"nothing has entered":        {out},
			"it has waited for ARP":      {in, flipped(in, etherType+1, 6), out},
			"it has left already":        {in, in.leaving(masqueraded), out},
			"the router's own":           {in, in.leaving(masqueraded), changed(out, func(s *hookRun) { s.from = 0 })},
			"from another device":        {in, changed(out, func(s *hookRun) { s.from = r.red2 })},
			"out of another router":      {in, changed(out, func(s *hookRun) { s.slot++ })},
			"another IP id":              {in, flipped(out, ipHeader+4, 1)},
			"another length":             {in, flipped(out, ipHeader+3, 1)},
			"a fragment":                 {flipped(in, ipHeader+6, 0x20), flipped(out, ipHeader+6, 0x20)},
			"IP options":                 {flipped(in, ipHeader, 3), flipped(out, ipHeader, 3)},
			"conntrack finds it invalid": {in, in.leaving(masqueraded)},
		} {
			t.Log(name)
			r.watch(runs...)
			r.misses(r.red2, masqueraded, "untranslated")
		}
		r.watch(in, out)
		r.misses(r.red2, masqueraded, "unconfirmed")
	})
}

// The packet from outside may be an invalid one, which the router forwards as it is.
func TestOnlyASourceThatIsExemptFromSNATKeepsItsAddress(t *testing.T) {
	r := newSNATRig(t, TC)
	direct := answer.with(func(p *packet) { p.to.ip, p.port = vm2.ip, masqueraded.fromPort })
	r.translates(direct, answerOut)
	r.misses(r.red2, masqueraded, "untranslated")

	r.router.Gateway.ScopeIPv4, r.router.Interfaces[0].ScopeIPv4 = "routable", "routable"
	must(t, r.routers.Add(Router{Router: r.router}))
	r.translates(direct, answerOut)
	r.establish(r.red2, masqueraded, r.nic, hop(masqueraded, endpoint{external.mac, vm2.ip}, farAway))
}

func TestATranslationEndsWithItsPortItsTimeOrItsRouter(t *testing.T) {
	r := newSNATRig(t, TC)
	for name, end := range map[string]func(){
		"a neighbour gets the port": func() {
			r.translates(masqueraded.with(func(p *packet) { p.from = open }), masqueradedOut)
		},
		"the answers' entry is overwritten": func() {
			r.eachTranslation(func(entry *bpf.ShuntTranslation) {
				if entry.Key.Ends.Source == internet.As4() {
					entry.Key.Router.Slot++
				}
			})
		},
		"time passes": func() {
			r.eachTranslation(func(entry *bpf.ShuntTranslation) { entry.Seen -= maps.Coarse(11 * time.Second) })
		},
		"the router changes": func() { must(t, r.routers.Add(Router{Router: r.router})) },
	} {
		t.Log(name)
		r.translates(masqueraded, masqueradedOut)
		r.misses(r.red2, masqueraded, "unconfirmed")
		end()
		r.misses(r.red2, masqueraded, "untranslated")
	}

	// The connection gets another port.
	r.translates(masqueraded, masqueradedOut)
	r.translates(masqueraded, masqueradedOut.with(func(p *packet) { p.fromPort++ }))
	r.misses(r.nic, answer, "untranslated")
}

func (r *rig) eachTranslation(change func(*bpf.ShuntTranslation)) {
	kernel := r.fastPath.collection.Maps[bpf.ShuntMapTranslations]
	must(r.t, scan(kernel, func(index uint32, entry *bpf.ShuntTranslation) {
		if entry.Key.Protocol != 0 {
			change(entry)
			must(r.t, kernel.Put(index, entry))
		}
	}))
}

func TestAPortThatIsForwardedToFTPStaysSlow(t *testing.T) {
	r := newSNATRig(t, TC)
	in := packet{from: farAway, fromPort: 50000, to: endpoint{external.mac, forwarding}, port: 2121, tcp: "A"}
	r.translates(in, packet{from: viaRed, fromPort: 50000, to: vm2, port: 21, tcp: "A"})
	r.misses(r.nic, in, "service_port")

	r.translates(masqueraded, masqueradedOut.with(func(p *packet) { p.fromPort = 21 }))
	r.misses(r.red2, masqueraded, "service_port")
}

func TestAHairpinWithoutAFloatingSourceIsMasqueraded(t *testing.T) {
	r := newSNATRig(t, TC)
	r.misses(r.red2, packet{from: vm2, to: endpoint{redGateway.mac, floating1}}, "untranslated")
}

// The rig's router has no namespace, and so no policers to share a budget with.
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
