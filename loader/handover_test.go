package loader

import (
	"errors"
	"testing"
	"time"

	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
	"shunt/maps"
)

func everyZone(model.Zone) bool { return true }

// wantTracked checks conntrack's one entry. Its timeout may be up to two minutes off.
func (r *openingRig) wantTracked(first packet, want conntrack.Entry) {
	r.t.Helper()
	all := r.tracked()
	if len(all) != 1 {
		r.t.Fatalf("conntrack has %+v, want one entry", all)
	}
	got := all[0]
	if got.Zone != r.network.Zone || got.Original != first.tuple() || got.Reply != first.answer().tuple() || got.State != want.State ||
		got.Replied != want.Replied || got.Assured != want.Assured || (got.Timeout-want.Timeout).Abs() > 2*time.Minute {
		r.t.Fatalf("conntrack has %+v, want %+v for %v", got, want, first.tuple())
	}
}

// sweep is a round that covers the whole table.
func (r *openingRig) sweep() {
	r.t.Helper()
	must(r.t, r.Round(longestSweep))
}

func establishedFor(timeout time.Duration) conntrack.Entry {
	return conntrack.Entry{State: conntrack.Established, Replied: true, Assured: true, Timeout: timeout}
}

func TestTCPIsHandedOverAndKeptTrue(t *testing.T) {
	forEachVersion(t, datagram(remote, vm1), func(r *openingRig, p packet) {
		first := p.withTCP("S", 0, 0)
		r.shakeHands(p)
		r.age(time.Second)
		must(r.t, r.Round(0))
		r.wantTracked(first, establishedFor(testTimeouts.Established))
		if c := r.wantState(maps.Established); !c.HandedOver || c.Due {
			r.t.Fatalf("the connection is %+v", c)
		}

		// Data that is never acknowledged shortens the entry's life, and the ACK restores it.
		r.want(p.withTCP("A", 101, 501).with(func(p *packet) { p.segment.size = 10 }), forwarded)
		r.age(10 * time.Minute)
		r.sweep()
		r.wantTracked(first, establishedFor(testTimeouts.Unacknowledged-10*time.Minute))
		r.want(p.answer().withTCP("A", 501, 111).with(func(p *packet) { p.segment.windowClosed = true }), forwarded)
		r.age(time.Minute)
		r.sweep()
		r.wantTracked(first, establishedFor(testTimeouts.Retransmitting-time.Minute))
		r.want(p.answer().withTCP("A", 501, 111), forwarded)
		r.sweep()
		r.wantTracked(first, establishedFor(testTimeouts.Established))

		r.want(p.withTCP("FA", 111, 501), forwarded)
		r.want(p.answer().withTCP("FA", 501, 112), forwarded)
		must(r.t, r.Round(0))
		r.wantTracked(first, conntrack.Entry{State: conntrack.TimeWait, Replied: true, Assured: true, Timeout: testTimeouts.TimeWait})
		r.wantState(0)
	})
}

func TestWhatEndsYoungNeverMeetsConntrack(t *testing.T) {
	r, p := newOpeningRig(t), datagram(vm1, remote)
	r.shakeHands(p)
	r.want(p.withTCP("R", 101, 0), forwarded)
	r.want(p, forwarded)
	r.age(time.Minute)
	r.sweep()
	r.age(testTimeouts.UDP)
	r.sweep()
	if all := r.tracked(); len(all) > 0 || r.zones[redZone].Untracked != 0 {
		t.Fatalf("conntrack has %+v, and the table %+v", all, r.entries())
	}
}

func TestUDPThatSendsAgainIsHandedOver(t *testing.T) {
	forEachVersion(t, datagram(vm1, vm2), func(r *openingRig, p packet) {
		r.want(p, forwarded)
		r.age(3 * time.Second)
		r.want(p, forwarded)
		must(r.t, r.Round(0))
		r.wantTracked(p, conntrack.Entry{Timeout: testTimeouts.UDP})
		r.want(p.answer(), forwarded)
		r.want(p, forwarded)
		must(r.t, r.Round(0))
		stream := conntrack.Entry{Replied: true, Assured: true, Timeout: testTimeouts.UDPStream}
		r.wantTracked(p, stream)

		// The entry of a busy flow does not run out.
		r.age(testTimeouts.UDPStream - time.Minute)
		r.want(p, forwarded)
		r.age(90 * time.Second)
		must(r.t, r.table.Delete(r.tracked()[0]))
		r.sweep()
		stream.Timeout -= 90 * time.Second
		r.wantTracked(p, stream)
		r.wantState(maps.UDPStream)

		// The maps may lack a source that the port owns, and conntrack then has to see the flow's packets.
		r.want(p.with(func(p *packet) { p.from.mac, p.to.mac = vm2.mac, vm1.mac }), unhinted)
	})
}

func TestAReleaseGivesConntrackEveryState(t *testing.T) {
	steps := []step{client("S", 0, 0), server("SA", 0, 1), client("A", 1, 1), client("FA", 1, 1), server("FA", 1, 2)}
	for last, want := range []conntrack.Entry{
		{State: conntrack.SynSent, Timeout: testTimeouts.SynSent},
		{State: conntrack.SynReceived, Replied: true, Timeout: testTimeouts.SynReceived},
		establishedFor(testTimeouts.Established),
		{State: conntrack.CloseWait, Replied: true, Assured: true, Timeout: testTimeouts.CloseWait},
	} {
		t.Run(steps[last].flags, func(t *testing.T) {
			r, p := newOpeningRig(t), datagram(vm1, remote)
			for _, r.network = range []*maps.Network{&r.blue, &r.red} {
				for _, s := range steps[:last+1] {
					r.want(s.on(p), forwarded)
				}
			}
			must(t, r.Release(func(zone model.Zone) bool { return zone == redZone }))
			r.wantTracked(steps[0].on(p), want)
			r.wantCounted()
			r.want(steps[last+1].on(p), unhinted)
			r.want(datagram(vm1, vm2), unhinted)
			r.network = &r.blue
			r.want(steps[last+1].on(p), forwarded)
			r.want(datagram(vm1, vm2), forwarded)
		})
	}
}

func TestAReleaseKeepsAClosedConnectionThatLacksItsLastACK(t *testing.T) {
	r, p := newOpeningRig(t), datagram(vm1, remote)
	done := p.with(func(p *packet) { p.fromPort++ })
	for _, p := range []packet{p, done} {
		r.shakeHands(p)
		r.want(p.withTCP("FA", 101, 501), forwarded)
		r.want(p.answer().withTCP("FA", 501, 102), forwarded)
	}
	r.want(done.withTCP("A", 102, 502), forwarded)
	r.age(time.Minute)
	must(t, r.Release(everyZone))
	r.wantTracked(p.withTCP("S", 0, 0), conntrack.Entry{State: conntrack.TimeWait, Replied: true, Timeout: testTimeouts.TimeWait})
}

func TestConntrackHasEveryConnectionBeforeTheProgramsGo(t *testing.T) {
	for name, stop := range map[string]func(*openingRig) error{
		"off":     func(r *openingRig) error { return SetMode(r.settings.PinPath, Off) },
		"detach":  func(r *openingRig) error { return SetMode(r.settings.PinPath, Detached) },
		"unload":  func(r *openingRig) error { return Unload(r.settings.PinPath) },
		"by hand": func(r *openingRig) error { return HandOverAll(r.settings.PinPath) },
		"restart": func(r *openingRig) error {
			_, err := r.fastPath.Reset()
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			r, p := newOpeningRig(t), datagram(remote, vm1)
			r.shakeHands(p)
			timeouts, err := conntrack.ReadTimeouts()
			must(t, errors.Join(err, stop(r)))
			r.wantTracked(p.withTCP("S", 0, 0), establishedFor(timeouts.Established))
			r.wantState(0)
		})
	}
}

func TestAHandOverMeetsAnEntryOfConntracks(t *testing.T) {
	p := datagram(remote, vm1)
	syn := p.withTCP("S", 100, 0)
	start := func(t *testing.T, first packet, state conntrack.TCPState) *openingRig {
		r := newOpeningRig(t)
		old := conntrack.Connection{Zone: redZone, Tuple: first.tuple(), State: state, Replied: true, Assured: true, Timeout: time.Hour}
		must(t, r.table.Put([]conntrack.Connection{old})[0])
		return r
	}
	t.Run("picked up backwards", func(t *testing.T) {
		r := start(t, syn.answer(), conntrack.Established)
		r.shakeHands(p)
		must(t, r.Release(everyZone))
		r.wantTracked(syn, establishedFor(testTimeouts.Established))
	})
	t.Run("of an earlier connection", func(t *testing.T) {
		r := start(t, syn, conntrack.TimeWait)
		r.shakeHands(p)
		must(t, r.Release(everyZone))
		r.wantTracked(syn, establishedFor(testTimeouts.Established))
	})
	t.Run("in which the SYN is a stray", func(t *testing.T) {
		r := start(t, syn.answer(), conntrack.Established)
		r.want(syn, forwarded)
		r.age(time.Second)
		must(t, r.Round(0))
		r.wantTracked(syn.answer(), establishedFor(time.Hour))
		r.wantState(0)
	})
}

// The next packet arrives after the connection has been read, and before conntrack has it.
func TestAConnectionThatMovesOnWhileItIsWrittenIsWrittenAgain(t *testing.T) {
	r, p := newOpeningRig(t), datagram(vm1, remote)
	r.want(p.withTCP("S", 100, 0), forwarded)
	for bucket := range r.buckets {
		r.visit(bucket, monotonic(), openEntry, r.keep)
	}
	r.want(p.answer().withTCP("SA", 500, 101), forwarded)
	must(t, r.finish())
	r.want(p.withTCP("A", 101, 501), forwarded)
	must(t, r.Round(0))
	r.wantTracked(p.withTCP("S", 0, 0), establishedFor(testTimeouts.Established))
	r.wantState(maps.Established)
}
