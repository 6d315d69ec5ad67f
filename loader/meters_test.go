package loader

import (
	"errors"
	"net/netip"
	"slices"
	"testing"

	"shunt/agent/model"
)

// meter gives the rig's router labels, whose counters are numbered from 1. It returns what reads those.
func (r routerRig) meter(labels ...[]model.MeteringRule) (read func() []model.Traffic) {
	counts, err := OpenMeterCounts(r.settings.PinPath)
	must(r.t, err)
	r.t.Cleanup(counts.Close)
	var meters []model.Meter
	var ids []model.CounterID
	for i, rules := range labels {
		ids = append(ids, model.CounterID(i+1))
		meters = append(meters, model.Meter{Counter: ids[i], Rules: rules})
	}
	must(r.t, counts.Keep(ids))
	must(r.t, r.routers.Add(Router{Router: r.router, Meters: meters}))
	return func() (all []model.Traffic) {
		for _, id := range ids {
			traffic, err := counts.Read(id)
			must(r.t, err)
			all = append(all, traffic)
		}
		return all
	}
}

var (
	meteredIn     = packet{from: endpoint{upstream.mac, internet}, to: endpoint{external.mac, floating1}, size: 1}
	meteredInOut  = hop(meteredIn, endpoint{redGateway.mac, internet}, vm1)
	meteredOut    = packet{from: vm1, to: endpoint{redGateway.mac, internet}, size: 72}
	meteredOutOut = hop(meteredOut, endpoint{external.mac, floating1}, endpoint{upstream.mac, internet})
)

func TestMeteringCountsAsIPTablesWould(t *testing.T) {
	host := func(a netip.Addr) netip.Prefix { return netip.PrefixFrom(a, 32) }
	type rules = []model.MeteringRule
	const in, out = model.Ingress, model.Egress
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRouterRig(t, hook)
		read := r.meter(
			rules{{Direction: in}},
			rules{{Direction: out, Source: netip.PrefixFrom(vm1.ip, 8), Destination: host(internet)}},
			rules{{Direction: in, Destination: host(floating1)}, {Direction: out, Source: host(floating1)}},
			rules{{Direction: in, Destination: host(vm1.ip), Excluded: true}, {Direction: in}, {Direction: out}},
			rules{{Direction: in}, {Direction: in, Source: host(internet)}},
		)
		// Each of these sends one packet by the slow path, and one by its lease.
		r.establish(r.nic, meteredIn, r.red1, meteredInOut)
		r.establish(r.red1, meteredOut, r.nic, meteredOutOut)
		r.establish(r.red1, eastWest, r.blue2, eastWestOut)
		far := endpoint{upstream.mac, internet}.v6()
		ipv6 := packet{from: far, to: endpoint{external.mac, vm1.v6().ip}}
		r.establish(r.nic, ipv6, r.red1, hop(ipv6, endpoint{redGateway.mac, far.ip}, vm1.v6()))
		// The inbound frame is padded.
		small, large := model.Traffic{Packets: 1, Bytes: 29}, model.Traffic{Packets: 1, Bytes: 100}
		if got, want := read(), []model.Traffic{small, large, {}, large, small.Plus(small)}; !slices.Equal(got, want) {
			t.Errorf("counted %v, want %v", got, want)
		}
	})
}

func TestARouterThatCannotBeMeteredStaysSlow(t *testing.T) {
	r := newRouterRig(t, TC)
	most := slices.Repeat([]model.MeteringRule{{Direction: model.Ingress}}, 120)
	read := r.meter(most)
	r.establish(r.nic, meteredIn, r.red1, meteredInOut)
	if got := read()[0].Packets; got != 120 {
		t.Errorf("120 rules have counted %d packets", got)
	}
	for name, meter := range map[string]model.Meter{
		"no counter":     {Counter: 2, Rules: most[:1]},
		"too many rules": {Counter: 1, Rules: append(most, most[0])},
	} {
		if err := r.routers.Add(Router{Router: r.router, Meters: []model.Meter{meter}}); !errors.Is(err, errUnmetered) {
			t.Errorf("%s: %v", name, err)
		}
		r.misses(r.nic, meteredIn.next(), "slow_destination")
	}
}

func TestMeterCountsOutlastThePrograms(t *testing.T) {
	r := newRouterRig(t, TC)
	r.meter([]model.MeteringRule{{Direction: model.Ingress}})
	r.establish(r.nic, meteredIn, r.red1, meteredInOut)
	must(t, Unload(r.settings.PinPath))
	next, err := Load(r.settings, TC)
	must(t, err)
	defer next.Close()
	counts, err := OpenMeterCounts(r.settings.PinPath)
	must(t, err)
	defer counts.Close()
	if got, err := counts.Read(1); got.Packets != 1 || err != nil {
		t.Errorf("after an upgrade the counter has %v (%v)", got, err)
	}
	must(t, errors.Join(counts.Keep(nil), Unload(r.settings.PinPath)))
	if _, err := OpenMeterCounts(r.settings.PinPath); !errors.Is(err, ErrNotLoaded) {
		t.Errorf("without counters, the map is still pinned: %v", err)
	}
}
