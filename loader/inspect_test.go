package loader

import (
	"context"
	"errors"
	"math"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

func (r *rig) inspect() *Inspector {
	inspector, err := Inspect(r.settings.PinPath)
	must(r.t, err)
	r.t.Cleanup(inspector.Close)
	return inspector
}

func probeOf(input maps.Place, p packet, output maps.Place) maps.Probe {
	return maps.Probe{
		Input: input, Output: output, SourceMAC: p.from.mac, DestinationMAC: p.to.mac, Protocol: model.UDP,
		Source: netip.AddrPortFrom(p.from.ip, 40000), Destination: netip.AddrPortFrom(p.to.ip, 5001),
	}
}

func TestFlowsAndTalliesCountHits(t *testing.T) {
	r := newRouterRig(t, TC)
	r.establish(r.red2, packet{from: vm2, to: remote}, r.uplink, packet{from: vm2, to: remote}.through(toPeer))
	r.establish(r.red1, eastWest, r.blue2, eastWestOut)
	r.hits(r.red1, eastWest, r.blue2, eastWestOut)
	r.misses(r.red1, eastWest.with(func(p *packet) { p.tcp = "S" }), "tcp_control")

	size := uint64(len(eastWest.bytes()))
	want := []maps.Flow{
		{Probe: probeOf(maps.Place{Ifindex: r.red2}, packet{from: vm2, to: remote}, maps.Place{Tunnel: model.NetworkVXLAN, Segment: redVNI, Peer: peer.ip}), Packets: 1, Bytes: size},
		{
			Probe:  probeOf(maps.Place{Ifindex: r.red1}, eastWest, maps.Place{Ifindex: r.blue2}),
			Routed: true, NewSource: netip.AddrPortFrom(vm1.ip, 40000), NewDestination: netip.AddrPortFrom(blueVM.ip, 5001),
			Packets: 2, Bytes: 2 * size,
		},
	}
	inspector := r.inspect()
	check := func(want []maps.Flow) {
		t.Helper()
		got, err := inspector.Flows()
		must(t, err)
		slices.SortFunc(got, func(a, b maps.Flow) int { return int(a.Packets) - int(b.Packets) })
		if diff := cmp.Diff(want, got, cmpopts.EquateComparable(netip.Addr{}, netip.AddrPort{})); diff != "" {
			t.Fatal(diff)
		}
	}
	check(want)
	if port, router := r.fastPath.Tally(r.slots[r.red1]), r.routers.Tally(r.router.ID); port != (maps.Tally{Hits: 2, Misses: 2}) ||
		router != (maps.Tally{Hits: 2, Misses: 1}) || r.counters().Bytes != 3*size {
		t.Fatalf("port %+v, router %+v, %d bytes", port, router, r.counters().Bytes)
	}
	fills, err := inspector.Fill()
	must(t, err)
	for _, want := range []Fill{{"flows", 2, int(r.settings.MaxFlows)}, {"devices", 5, 8192}} {
		if !slices.Contains(fills, want) {
			t.Errorf("%v lacks %v", fills, want)
		}
	}

	must(t, r.routers.Suspend(r.router.ID))
	check(want[:1])
}

func TestExplainAgreesWithPacketsAndChangesNothing(t *testing.T) {
	r := newRig(t, TC)
	inspector := r.inspect()
	red1, red2 := maps.Place{Ifindex: r.red1}, maps.Place{Ifindex: r.red2}
	check := func(probe maps.Probe, want maps.Explanation) {
		t.Helper()
		before, tally := r.counters(), r.fastPath.Tally(r.slots[r.red1])
		got, err := inspector.Explain(probe)
		must(t, err)
		if tally != r.fastPath.Tally(r.slots[r.red1]) {
			t.Fatal("the probe was tallied")
		}
		if got != want || !cmp.Equal(before, r.counters()) {
			t.Fatalf("got %+v, want %+v; counters went from %v to %v", got, want, before, r.counters())
		}
	}
	check(probeOf(red1, localUDP, red2), maps.Explanation{})
	r.sent(r.red2, localUDP)
	r.establish(r.red1, localUDP, r.red2, localUDP)
	check(probeOf(red1, localUDP, red2), maps.Explanation{Leased: true})
	check(probeOf(red1, localUDP.reply(), red2), maps.Explanation{Miss: "foreign_source"})
	check(probeOf(red1, remoteUDP, maps.Place{Ifindex: r.nic}), maps.Explanation{Miss: "slow_destination"})
	check(probeOf(red1, packet{from: at(1, "fd00::1"), to: at(2, "fd00::2")}, red2), maps.Explanation{})
	check(probeOf(red1, packet{from: at(1, "fd00::2"), to: at(2, "fd00::1")}, red2), maps.Explanation{Miss: "foreign_source"})

	r.eachFlow(func(flow *bpf.ShuntFlow) { flow.RenewalMargin = math.MaxUint32 })
	check(probeOf(red1, localUDP, red2), maps.Explanation{Leased: true})
	for protocol, miss := range map[model.Protocol]string{model.TCP: "", model.ICMP: "", model.ICMPv6: "protocol"} {
		probe := probeOf(red1, localUDP, red2)
		probe.Protocol = protocol
		check(probe, maps.Explanation{Miss: miss})
	}
	check(probeOf(red1, localUDP.with(func(p *packet) { p.to.mac[0] |= 1 }), red2), maps.Explanation{Miss: "multicast"})

	stranger := packet{from: at(99, "10.0.0.99"), to: vm1}
	check(probeOf(maps.Place{Tunnel: model.NetworkVXLAN, Segment: redVNI, Peer: peer.ip}, stranger, red1), maps.Explanation{})
	r.misses(r.red1, stranger.reply(), "unknown_destination")

	must(t, r.sw.Suspend(r.slots[r.red2]))
	check(probeOf(red1, localUDP, red2), maps.Explanation{Miss: "suspended"})
	must(t, SetMode(r.settings.PinPath, Off))
	check(probeOf(red1, localUDP, red2), maps.Explanation{Miss: "switched_off"})
}

func TestARollOutStaysOffUntilTheAgentHasFollowed(t *testing.T) {
	r := newRig(t, TC)
	must(t, SetMode(r.settings.PinPath, Off))
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if err := SetPort(ctx, r.settings.PinPath, "vm1", true); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("got %v without an agent", err)
	}
	r.misses(r.red1, localUDP, "switched_off")

	done := make(chan error, 1)
	go func() { done <- SetPort(t.Context(), r.settings.PinPath, "vm2", true) }()
	var state KillSwitch
	await(t, "the port is switched on", func() bool {
		finished := len(done) > 0
		state, _ = r.fastPath.KillSwitch()
		must(t, r.sw.Followed(state))
		return finished
	})
	must(t, <-done)
	switches, err := r.fastPath.PortSwitches()
	must(t, err)
	if state.Mode != On || !state.OnlyChosen || !cmp.Equal(switches, map[model.PortID]bool{"vm1": true, "vm2": true}) {
		t.Fatalf("got %+v and %v", state, switches)
	}
}
