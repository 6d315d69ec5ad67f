package loader

import (
	"net/netip"
	"testing"

	"github.com/cilium/ebpf"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// limitAddress plays the part of the router's namespace, in which the agent would find the policer.
func (r routerRig) limitAddress(address netip.Addr, outward bool, policer model.Policer) {
	m := r.routers.open
	written := m.routers[r.router.ID]
	written.limits.entries = map[bpf.ShuntAddressKey]bpf.ShuntBudget{}
	maps.AddAddressBudget(written.limits.entries, maps.KeyOfRouter(r.router.ID), address, outward, policer)
	must(r.t, m.writeLimits(r.router, written))
}

// policed shows a packet to the filter that follows a router's policers.
func (r routerRig) policed(router model.RouterID, at point, p packet) uint32 {
	program, err := stub{router: maps.KeyOfRouter(router), at: at, pays: true}.load(r.fastPath.collection.Maps[bpf.ShuntMapPrograms])
	must(r.t, err)
	defer program.Close()
	// Only with a context does the kernel give the packet a length on the wire.
	verdict, err := program.Run(&ebpf.RunOptions{Data: p.bytes(), Context: skbContext{Ifindex: uint32(r.nic)}})
	must(r.t, err)
	return verdict
}

func TestAnAddressHasOneBudgetForBothPaths(t *testing.T) {
	const frameSize, fit = 1250, 10
	r := newRouterRig(t, TC)
	sized := func(from, to endpoint) packet { return packet{from: from, to: to, size: frameSize - 42} }
	far, viaRouter, public := endpoint{upstream.mac, internet}, endpoint{redGateway.mac, internet}, endpoint{external.mac, floating1}
	type way struct {
		at                    point
		input, output         maps.Ifindex
		in, out, onTheGateway packet
	}
	inward := way{tcIngress, r.nic, r.red1, sized(far, public), hop(sized(far, far), viaRouter, vm1), sized(far, public)}
	outward := way{tcEgress, r.red1, r.nic, sized(vm1, viaRouter), hop(sized(far, far), public, far), sized(public, far)}
	for _, w := range []way{inward, outward} {
		r.establish(w.input, w.in, w.output, w.out)
	}
	for _, c := range [][2]way{{inward, outward}, {outward, inward}} {
		limited, free := c[0], c[1]
		// At this rate a packet takes ten seconds.
		r.limitAddress(floating1, limited.at == tcEgress, model.Policer{BytesPerSecond: frameSize / 10, BurstBytes: fit*frameSize + 100})
		for range fit / 2 {
			r.hits(limited.input, limited.in, limited.output, limited.out)
			if r.policed(r.router.ID, limited.at, limited.onTheGateway) != tcPass {
				t.Fatalf("%s: a slow packet within the limit was dropped", limited.at)
			}
		}
		fast, _ := r.run(bpf.ShuntProgShuntPort, limited.input, limited.in.bytes())
		if slow := r.policed(r.router.ID, limited.at, limited.onTheGateway); fast != tcDrop || slow != tcDrop {
			t.Errorf("%s: packets beyond the limit got the verdicts %d and %d", limited.at, fast, slow)
		}
		r.hits(free.input, free.in, free.output, free.out)
		if r.policed(r.router.ID, free.at, free.onTheGateway) != tcPass || r.policed("other", limited.at, limited.onTheGateway) != tcPass {
			t.Errorf("%s: the limit concerns the other direction, or another router", limited.at)
		}
	}
	if dropped := r.counters().OverLimit; dropped != 4 {
		t.Errorf("%d packets were counted as over a limit", dropped)
	}

	must(t, SetMode(r.settings.PinPath, Off))
	if r.policed(r.router.ID, tcEgress, outward.onTheGateway) != tcPass {
		t.Error("the limit outlasts the kill switch")
	}
	must(t, SetMode(r.settings.PinPath, On))
	must(t, r.routers.open.setAliveUntil(0))
	if r.policed(r.router.ID, tcEgress, outward.onTheGateway) != tcPass {
		t.Error("the limit outlasts its agent")
	}
}

func TestEachSegmentsHeadersCountAgainstAnAddress(t *testing.T) {
	const segments, segmentSize, headers = 10, 300, 54
	r := newRouterRig(t, TC)
	r.receive(r.nic, packet{from: upstream, to: endpoint{external.mac, floating1}}.bytes()) // It shows where the next hop is.
	in := packet{from: vm1, to: endpoint{redGateway.mac, internet}, tcp: "A"}
	r.establish(r.red1, in, r.nic, hop(in, endpoint{external.mac, floating1}, endpoint{upstream.mac, internet}))
	in.size, r.gsoSize = segments*segmentSize, segmentSize
	for spare, want := range map[int]uint32{-1: tcDrop, 1: tcRedirect} {
		r.limitAddress(floating1, true, model.Policer{BytesPerSecond: 1, BurstBytes: uint32(segments*(segmentSize+headers) + spare)})
		if verdict, _ := r.run(bpf.ShuntProgShuntPort, r.red1, in.bytes()); verdict != want {
			t.Errorf("with %d bytes to spare the verdict is %d", spare, verdict)
		}
	}
}

// A router's counters stand between its two policers.
func TestAPacketOverALimitIsMeteredOnlyOnItsWayOut(t *testing.T) {
	r := newRouterRig(t, TC)
	read := r.meter([]model.MeteringRule{{Direction: model.Ingress}}, []model.MeteringRule{{Direction: model.Egress}})
	r.establish(r.nic, meteredIn, r.red1, meteredInOut)
	r.establish(r.red1, meteredOut, r.nic, meteredOutOut)
	for input, p := range map[maps.Ifindex]packet{r.nic: meteredIn, r.red1: meteredOut} {
		r.limitAddress(floating1, input == r.red1, model.Policer{BytesPerSecond: 1, BurstBytes: 1})
		for range 3 {
			r.run(bpf.ShuntProgShuntPort, input, p.bytes())
		}
	}
	// Each direction has had one hit before.
	if got, dropped := read(), r.counters().OverLimit; dropped != 6 || got[0].Packets != 1 || got[1].Packets != 1+3 {
		t.Errorf("%d packets were dropped, and the labels have counted %v", dropped, got)
	}
}
