package loader

import (
	"math"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func TestOnePacketRenewsALease(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		r.establish(r.red1, localUDP, r.red2, localUDP)
		r.eachFlow(func(flow *bpf.ShuntFlow) { flow.RenewalMargin = math.MaxUint32 })
		r.misses(r.red1, localUDP, "renewal")
		r.hits(r.red1, localUDP.next(), r.red2, localUDP.next())
		r.sent(r.red2, localUDP)
		if leases := r.counters().Leases; leases != 2 {
			t.Fatalf("%d leases were granted, want 2", leases)
		}
		r.sent(r.red2, localUDP)
		if r.counters().Leases != 2 {
			t.Fatal("one note was confirmed twice")
		}
	})
}

func TestAnOverloadedOVSSeesALeasesPacketsOften(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		r.establish(r.red1, localUDP, r.red2, localUDP)
		const period = 1 << 25 * time.Nanosecond
		renewals := func() (count, periods uint64) {
			before, first := r.counters().MissReasons["renewal"], monotonic()/period
			for range 3 {
				time.Sleep(2 * period)
				for range 20 {
					r.receive(r.red1, localUDP.bytes())
				}
			}
			return r.counters().MissReasons["renewal"] - before, uint64(monotonic()/period - first)
		}
		for _, overloaded := range []bool{false, true, false} {
			must(t, r.fastPath.SetOverloaded(overloaded))
			if count, periods := renewals(); overloaded && (count < 3 || count > periods) || !overloaded && count > 0 {
				t.Errorf("with overloaded %t, there were %d renewals in %d periods", overloaded, count, periods)
			}
		}
	})
}

func TestALeaseThatIsNotRenewedEnds(t *testing.T) {
	r := newRig(t, TC, func(s *model.FastPathSettings) { s.Lease = 400 * time.Millisecond })
	await(t, "the flow hits", func() bool {
		r.receive(r.red1, localUDP.bytes())
		r.sent(r.red2, localUDP)
		return r.counters().Hits > 0
	})
	before := r.counters().MissReasons["unconfirmed"]
	await(t, "the lease has ended", func() bool {
		r.receive(r.red1, localUDP.bytes())
		return r.counters().MissReasons["unconfirmed"] > before
	})
	r.misses(r.red1, localUDP, "unconfirmed")
}

func TestAnOldNoteConfirmsNothing(t *testing.T) {
	r := newRig(t, TC)
	r.misses(r.red1, localUDP, "unconfirmed")
	written := monotonic()
	await(t, "the note is old", func() bool { return monotonic() > written+50*time.Millisecond })
	r.fastPath.node.LeaseJiffies = 2
	must(t, r.fastPath.writeNode())
	r.sent(r.red2, localUDP)
	if r.counters().Leases != 0 {
		t.Fatal("the flow got a lease")
	}
}

func TestSuspendingEitherEndRevokes(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		r.establish(r.blue1, localUDP, r.blue2, localUDP)
		r.establish(r.red1, localUDP, r.red2, localUDP)

		must(t, r.sw.Suspend(r.slots[r.red1]))
		r.misses(r.red1, localUDP, "suspended")
		must(t, r.sw.Renew(r.slots[r.red1]))
		r.establish(r.red1, localUDP, r.red2, localUDP)

		must(t, r.sw.Suspend(r.slots[r.red2]))
		r.misses(r.red1, localUDP, "unconfirmed")
		r.sent(r.red2, localUDP)
		r.misses(r.red1, localUDP, "unconfirmed")
		r.hits(r.blue1, localUDP, r.blue2, localUDP)
	})
}

func TestAPacketThatMetTheOldPolicyEarnsNothing(t *testing.T) {
	r := newRig(t, TC)
	for _, end := range []maps.Ifindex{r.red1, r.red2} {
		r.misses(r.red1, localUDP, "unconfirmed")
		must(t, r.sw.Renew(r.slots[end]))
		r.sent(r.red2, localUDP)
	}
	r.establish(r.red1, localUDP, r.red2, localUDP)
}

// A program reads the newest generation first, and may then find that the agent has gone on meanwhile.
func TestAGenerationThatIsNewerThanThePacketEarnsNothing(t *testing.T) {
	r := newRig(t, TC)
	must(t, r.fastPath.collection.Maps[bpf.ShuntMapGenerations].Put(bpf.ShuntSlotSLOT_NEWEST, uint32(0)))
	r.misses(r.red1, localUDP, "suspended")
}

func TestATornEntryIsAMiss(t *testing.T) {
	r := newRig(t, TC)
	r.establish(r.red1, localUDP, r.red2, localUDP)
	r.eachFlow(func(flow *bpf.ShuntFlow) { flow.Plan.Ifindex = uint32(r.blue2) })
	// A core that has copied the plan while it was whole does not read it again.
	wipe(t, r.fastPath.collection.Maps[bpf.ShuntMapWork])
	r.establish(r.red1, localUDP, r.red2, localUDP)

	// The plan of one flow under the key of another.
	r.eachFlow(func(flow *bpf.ShuntFlow) { flow.Key.Tuple.Dscp = 4 })
	r.misses(r.red1, localUDP.with(func(p *packet) { p.tos = 4 << 2 }), "unconfirmed")
}

func TestAFullCacheEvictsNoLease(t *testing.T) {
	r := newRig(t, TC, func(s *model.FastPathSettings) { s.MaxFlows = 2 })
	r.establish(r.red1, localUDP, r.red2, localUDP)
	r.establish(r.red1, localTCP, r.red2, localTCP)
	r.misses(r.blue1, localUDP, "unconfirmed")
	r.sent(r.blue2, localUDP)
	r.misses(r.blue1, localUDP, "unconfirmed")
	r.hits(r.red1, localUDP, r.red2, localUDP)
	r.hits(r.red1, localTCP, r.red2, localTCP)
	if full := r.counters().CacheFull; full != 1 {
		t.Fatalf("cache_full is %d, want 1", full)
	}
}

func TestASYNEndsItsDirectionsLeasesAndConfirmsNothing(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		marked := localTCP.with(func(p *packet) { p.tos = 0x10 })
		r.establish(r.red1, localTCP, r.red2, localTCP)
		r.establish(r.red1, marked, r.red2, marked)

		syn := localTCP.with(func(p *packet) { p.tcp = "SA" })
		r.misses(r.red1, syn, "tcp_control")
		r.misses(r.red1, marked, "unconfirmed")
		r.misses(r.red1, localTCP, "unconfirmed")
		r.sent(r.red2, syn)
		r.establish(r.red1, localTCP, r.red2, localTCP)
	})
}

func TestNoLeaseWithoutALivingAgent(t *testing.T) {
	r := newRig(t, TC)
	r.fastPath.node.AliveUntil = uint64(monotonic() - time.Second)
	must(t, r.fastPath.writeNode())
	r.misses(r.red1, localUDP, "agent_silent")
	must(t, r.sw.KeepAlive())
	r.establish(r.red1, localUDP, r.red2, localUDP)
}

func TestTCPNeedsItsConntrackSettings(t *testing.T) {
	r := newRig(t, TC)
	must(t, r.sw.AllowTCP(false))
	r.misses(r.red1, localTCP, "conntrack_settings")
	r.establish(r.red1, localUDP, r.red2, localUDP)
}

func TestTheKillSwitchActsAtOnce(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		inbound := remoteUDP.reply()
		r.establish(r.red1, localUDP, r.red2, localUDP)
		r.leaseInbound(inbound.through(fromPeer), r.red1, inbound)

		r.misses(r.red1, localTCP, "unconfirmed")
		must(t, SetMode(r.settings.PinPath, Off))
		r.sent(r.red2, localTCP)
		r.misses(r.red1, localUDP, "switched_off")
		if r.receive(r.uplink, inbound.through(fromPeer).bytes()) != nil {
			t.Fatal("the uplink still forwards")
		}
		must(t, SetMode(r.settings.PinPath, On))
		r.hits(r.red1, localUDP, r.red2, localUDP)
		r.misses(r.red1, localTCP, "unconfirmed")
	})
}

// FuzzInput holds the hooks to their promise: a frame is forwarded or passed on untouched, never dropped.
func FuzzInput(f *testing.F) {
	inbound := remoteUDP.reply()
	for _, p := range []packet{localUDP, localTCP, remoteUDP, inbound.through(fromPeer)} {
		for frame := p.bytes(); len(frame) >= 34; frame = frame[:len(frame)-1] {
			f.Add(frame)
		}
	}
	var rigs []*rig
	for _, hook := range []Hook{TC, XDP} {
		r := newRig(f, hook)
		r.establish(r.red1, localUDP, r.red2, localUDP)
		r.establish(r.red1, localTCP, r.red2, localTCP)
		r.establish(r.red1, remoteUDP, r.uplink, remoteUDP.through(toPeer))
		r.leaseInbound(inbound.through(fromPeer), r.red1, inbound)
		rigs = append(rigs, r)
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		// The kernel test-runs only frames that have room for an IPv6 header if they claim one, and fit a page.
		frame = append(frame, make([]byte, max(0, 34-len(frame)))...)
		if frame[12] == 0x86 {
			frame = append(frame, make([]byte, 20)...)
		}
		for _, shared := range rigs {
			r := *shared
			r.t = t
			r.receive(r.red1, frame[:min(len(frame), 3000)])
			r.receive(r.uplink, frame[:min(len(frame), 3000)])
		}
	})
}
