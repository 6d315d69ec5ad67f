package loader

import (
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// A step is a segment, with numbers that count from each end's first.
type step struct {
	byServer bool
	flags    string
	seq, ack uint32
	size     int
	// want is forwarded for a segment that passes in its end's role.
	want fate
}

func client(flags string, seq, ack uint32) step { return step{false, flags, seq, ack, 0, forwarded} }
func server(flags string, seq, ack uint32) step { return step{true, flags, seq, ack, 0, forwarded} }

func (s step) is(want fate) step {
	s.want = want
	return s
}

func (s step) carrying(size int) step {
	s.size = size
	return s
}

// on returns the step's packet. The client's numbers soon wrap round, and the server's lie in the upper half.
func (s step) on(p packet) packet {
	own, other := uint32(0xffffff00), uint32(0x90000000)
	if s.byServer {
		p, own, other = p.answer(), other, own
	}
	p.tcp, p.segment = s.flags, &segment{seq: own + s.seq, ack: other + s.ack, size: s.size}
	return p
}

// Each sequence follows the client's SYN. It runs once on the paths, and once on hints alone.
func TestTCPStates(t *testing.T) {
	const far = 1 << 30
	shaken := func(more ...step) []step { return append([]step{server("SA", 0, 1), client("A", 1, 1)}, more...) }
	r := newOpeningRig(t)
	for name, c := range map[string]struct {
		steps      []step
		state      maps.State
		unanswered bool
	}{
		"a repeated SYN":            {steps: []step{client("S", 0, 0)}, state: maps.SynSent},
		"a repeated handshake":      {steps: []step{server("SA", 0, 1), client("S", 0, 0), server("SA", 0, 1), client("A", 1, 1), server("SA", 0, 1)}, state: maps.Established},
		"data in the SYN":           {steps: []step{client("S", 0, 0).carrying(9), server("SA", 0, 10), client("A", 10, 1)}, state: maps.Established},
		"data in the SYN, refused":  {steps: append([]step{client("S", 0, 0).carrying(9)}, shaken()...), state: maps.Established},
		"a wrong SYN-ACK":           {steps: []step{server("SA", 0, 2)}, state: maps.SynSent},
		"the client's SYN-ACK":      {steps: []step{client("SA", 0, 1).is(asInvalid)}, state: maps.SynSent},
		"the server speaks first":   {steps: []step{server("SA", 0, 1), server("A", 1, 1).carrying(9)}, state: maps.SynReceived},
		"an ACK before the SYN-ACK": {steps: []step{client("A", 1, 1).is(unhinted), server("FA", 1, 1).is(unhinted), server("A", 7, 7)}, state: maps.SynSent},
		"a guessed ACK":             {steps: []step{server("SA", 0, 1), client("A", 1, far), client("A", far, 1)}, state: maps.SynReceived},
		"simultaneous opening":      {steps: []step{server("S", 0, 0), client("SA", 0, 1), server("SA", 0, 1), client("A", 1, 1)}, state: maps.Established},
		"simultaneous, one SYN-ACK": {steps: []step{server("S", 0, 0), client("SA", 0, 1), server("A", 1, 1)}, state: maps.Established},
		"another first number":      {steps: []step{server("SA", 0, 1), client("S", 3*far, 0), server("SA", far, 3*far+1), client("A", 3*far+1, far+1)}, state: maps.Established},
		"refusal":                   {steps: []step{server("RA", 0, 1)}, state: maps.Reset},
		"a guessed refusal":         {steps: []step{server("RA", 0, 2), server("R", 0, 1)}, state: maps.SynSent},
		"the client gives up":       {steps: []step{client("R", 1, 0)}, state: maps.Reset},

		"data":                {steps: shaken(client("A", 1, 1).carrying(900), server("A", 1, 901)), state: maps.Established},
		"unanswered data":     {steps: shaken(server("A", 1, 1).carrying(900), server("A", 1, 1).carrying(9), client("A", 1, 10)), state: maps.Established, unanswered: true},
		"an old ACK":          {steps: shaken(client("A", 1, 1).carrying(900), server("A", 1, 901), server("A", 1, 1)), state: maps.Established},
		"one FIN":             {steps: shaken(client("FA", 1, 1), client("FA", 1, 1), server("A", 1, 2).carrying(900)), state: maps.HalfClosed},
		"two FINs":            {steps: shaken(server("FA", 1, 1), client("FA", 1, 2), server("A", 2, 2), client("FA", 1, 2)), state: maps.Closed},
		"a FIN for the ACK":   {steps: []step{server("SA", 0, 1), client("FA", 1, 1)}, state: maps.HalfClosed},
		"guessed FINs":        {steps: shaken(client("FA", far, 1), server("FA", 1, far)), state: maps.Established},
		"an RST":              {steps: shaken(server("R", 1, 0), client("A", 1, 1), server("R", 1, 0)), state: maps.Reset},
		"an RST after data":   {steps: shaken(client("A", 1, 1).carrying(900), client("RA", 901, 1)), state: maps.Reset},
		"an RST at the ACK":   {steps: shaken(client("A", 1, 1).carrying(900), client("R", 1, 0)), state: maps.Reset},
		"guessed RSTs":        {steps: shaken(client("R", 2, 0), server("R", far, 0), server("R", 3*far, 0).is(asInvalid)), state: maps.Established},
		"stray SYNs":          {steps: shaken(server("S", far, 0).is(asInvalid), server("SA", far, far), client("S", far, 0), server("A", 1, 1)), state: maps.Established},
		"both ends forget it": {steps: shaken(client("FA", 1, 1), client("S", 3*far, 0), server("SA", far, 3*far+1), server("FA", far+1, 3*far+1)), state: maps.HalfClosed},
		"impossible flags": {state: maps.Established, steps: shaken(
			client("SF", 1, 1).is(asInvalid), client("F", 1, 1).is(asInvalid), server("SR", 1, 1).is(asInvalid), client("P", 1, 1).is(asInvalid),
			server("FRA", 1, 1).is(asInvalid), server("RU", 1, 1).is(asInvalid), server("SAU", 0, 1).is(asInvalid))},
	} {
		for _, hintsOnly := range []bool{false, true} {
			for _, p := range []packet{datagram(vm1, remote), datagram(vm2, vm1).v6()} {
				t.Run(name, func(t *testing.T) {
					defer r.lendTo(t)()
					r.forgetConnections()
					r.silent = false
					r.want(client("S", 0, 0).on(p), forwarded)
					if r.silent = hintsOnly; hintsOnly {
						r.OpenFor(0)
					}
					for _, s := range c.steps {
						if hintsOnly && s.want == forwarded {
							s.want = map[bool]fate{false: asOriginal, true: asReply}[s.byServer]
						}
						r.want(s.on(p), s.want)
					}
					if got := r.wantState(c.state); c.state == maps.Established && got.Unanswered != c.unanswered {
						t.Fatalf("the connection is %+v", got)
					}
				})
			}
		}
	}
}

// lendTo makes the rig fail a subtest, until the returned function is called.
func (r *rig) lendTo(t *testing.T) func() {
	owner := r.t
	r.t = t
	return func() { r.t = owner }
}

func TestPortsThatAreUsedAgain(t *testing.T) {
	first := datagram(vm1, remote)
	for name, second := range map[string]packet{"by the same end": first, "by the other end": first.answer()} {
		for _, ending := range [][]step{{client("FA", 1, 1), server("FA", 1, 2)}, {client("R", 1, 0)}} {
			t.Run(name, func(t *testing.T) {
				r := newOpeningRig(t)
				openAndClose := func() {
					for _, s := range append([]step{client("S", 0, 0), server("SA", 0, 1), client("A", 1, 1)}, ending...) {
						r.want(s.on(first), forwarded)
					}
				}
				openAndClose()
				r.shakeHands(second)
				if c := r.wantState(maps.Established); c.Source != second.tuple().Source {
					t.Fatalf("the connection is %+v", c)
				}
				r.want(second.withTCP("R", 101, 0), forwarded)

				// Conntrack sees this SYN, so it has to see the rest.
				openAndClose()
				must(t, r.sw.Suspend(r.slots[r.red1]))
				r.want(second.withTCP("S", 100, 0), unhinted)
				r.change(vm1, allowAll)
				r.want(second.answer().withTCP("SA", 500, 101), unhinted)
				r.want(second.withTCP("A", 101, 501), unhinted)
				r.wantState(0)
			})
		}
	}
}

func TestConnectionsExpire(t *testing.T) {
	r, p := newOpeningRig(t), datagram(vm1, remote)
	r.change(vm1, onlyOut)
	r.shakeHands(p)
	for range 2 {
		r.age(testTimeouts.Established - time.Minute)
		r.want(p.answer().withTCP("A", 501, 101), forwarded)
	}
	r.age(testTimeouts.Established + time.Minute)
	r.want(p.answer().withTCP("A", 501, 101), unhinted)
	r.shakeHands(p)
	r.wantState(maps.Established)

	r.forgetConnections()
	r.want(p, forwarded)
	r.age(testTimeouts.UDP + time.Minute)
	r.want(p.answer(), unhinted)
	r.want(p, forwarded)
	r.wantState(maps.UDPUnreplied)
	r.age(testTimeouts.UDP - time.Minute)
	r.want(p.answer(), forwarded)
	r.wantState(maps.UDPReplied)
	r.want(p, forwarded)
	r.age(testTimeouts.UDPStream - time.Minute)
	r.want(p.answer(), forwarded)
	r.wantState(maps.UDPStream)
}

// Each case lets a flow in, in such a way that the table may lack it. The egress rule would allow the answer as a first
// datagram, and the far end would then need no ingress rule.
func TestAnAnswerIsNeverTakenForAFirstDatagram(t *testing.T) {
	in := datagram(remote, vm1)
	imported := func(r *openingRig) {
		r.Distrust(redZone)
		r.want(datagram(vm2, remote), unhinted)
		must(r.t, r.fastPath.Import(redZone, conntrack.Entry{Zone: redZone, Original: in.tuple(), Timeout: testTimeouts.UDP}, testTimeouts))
		r.trust(redZone)
	}
	for name, admit := range map[string]func(*openingRig){
		"during a suspension": func(r *openingRig) {
			must(r.t, r.sw.Suspend(r.slots[r.red1]))
			r.carry(in)
		},
		"while switched off": func(r *openingRig) {
			r.moveSwitch(Off)
			r.carry(in)
			must(r.t, SetMode(r.settings.PinPath, On))
		},
		"beyond the quota": func(r *openingRig) {
			r.setQuota(0)
			r.carry(in)
			r.setQuota(100)
		},
		"from an input without hooks": func(r *openingRig) { r.deliver(in) },
		"almost a timeout ago": func(r *openingRig) {
			r.deliver(in)
			r.age(testTimeouts.UDPStream)
		},
		"with a long timeout for unanswered flows": func(r *openingRig) {
			r.Timeouts.UDP = 2 * r.Timeouts.UDPStream
			r.setQuota(100)
			r.deliver(in)
			r.age(r.Timeouts.UDP)
		},
		"among many others": func(r *openingRig) {
			r.deliver(in)
			for n := range 1500 {
				r.deliver(in.with(func(p *packet) { p.fromPort = uint16(2000 + n) }))
			}
		},
		"in fragments":             func(r *openingRig) { r.run(bpf.ShuntProgShuntConfirm, r.red1, fragment(in, 1, 0)) },
		"before the programs came": imported,
		"and released": func(r *openingRig) {
			r.want(in, forwarded)
			must(r.t, r.Release(func(model.Zone) bool { return true }))
		},
		"and sent to a port without hooks": func(r *openingRig) {
			r.want(in, forwarded)
			r.age(2 * time.Second)
			r.want(in, forwarded)
			must(r.t, r.Round(0))
			r.want(in.with(func(p *packet) { p.to.mac = r.addSlowPort().mac }), unhinted)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newOpeningRig(t)
			admit(r)
			r.change(vm1, onlyOut)
			if got := r.send(in.answer()); got != unhinted && got != asReply {
				t.Errorf("the answer was %s", got)
			}
			if got := r.send(in); got != unhinted && got != asOriginal {
				t.Errorf("without its rule, the flow was %s", got)
			}
		})
	}

	t.Run("an imported flow is fast", func(t *testing.T) {
		r := newOpeningRig(t)
		imported(r)
		r.change(vm1, onlyIn)
		r.want(in.answer(), forwarded)
		r.want(in, forwarded)
	})
	t.Run("a flow that needs conntrack gets no hints", func(t *testing.T) {
		r := newOpeningRig(t)
		for i, entry := range []conntrack.Entry{{Labelled: true}, {Expected: true}, {Helped: true}, {}} {
			p := in.with(func(p *packet) { p.port = []uint16{5001, 5002, 5003, 69}[i] })
			entry.Zone, entry.Original, entry.Timeout = redZone, p.tuple(), testTimeouts.UDP
			must(t, r.fastPath.Import(redZone, entry, testTimeouts))
			r.want(p.answer(), unhinted)
		}
		r.wantState(0)
	})
	t.Run("a stamp ends", func(t *testing.T) {
		r := newOpeningRig(t)
		r.deliver(in)
		r.age(testTimeouts.UDPStream + 2*time.Minute)
		r.want(in.answer(), forwarded)
	})
	t.Run("a flood that OVS drops leaves no stamp", func(t *testing.T) {
		r := newOpeningRig(t)
		r.change(vm1, onlyOut)
		r.want(in, unhinted)
		r.want(in.answer(), forwarded)
	})
}

// A router takes no hint and gives none, so an answer that comes through it has to find its connection in conntrack.
func TestNothingOpensWhoseAnswersMayMissTheHooks(t *testing.T) {
	r, far := newOpeningRig(t), endpoint{remote.mac, internet}
	r.SetDetour(redZone, true)
	r.want(datagram(vm1, far).withTCP("S", 1, 0), unhinted)
	r.want(datagram(far, vm1).withTCP("SA", 1, 2), unhinted)
	r.shakeHands(datagram(vm1, far).with(func(p *packet) { p.port++ }))
	r.want(datagram(vm2, far), unhinted)
	r.want(datagram(far, vm2).with(func(p *packet) { p.port++ }), forwarded)
	r.want(datagram(vm2, far).with(func(p *packet) { p.port++ }), forwarded)
}

func TestAFloodTakesNoEntryFromAnOpenConnection(t *testing.T) {
	numbered := func(p packet, n int) packet { return p.with(func(p *packet) { p.fromPort = uint16(2000 + n) }) }
	for name, flood := range map[string]packet{"from a guest": datagram(vm1, remote), "at a guest": datagram(remote, vm1)} {
		t.Run(name, func(t *testing.T) {
			r, kept := newOpeningRig(t), datagram(vm2, remote)
			const keptCount, floodCount = 20, 1200
			for n := range keptCount {
				r.shakeHands(numbered(kept, n))
				r.want(numbered(kept, n), forwarded)
			}
			// openSome returns how many of 50 new connections open. The others must be left to OVS.
			openSome := func(first int) (opened int) {
				for n := range 50 {
					switch p := numbered(kept, first+n); r.send(p.withTCP("S", 1, 0)) {
					case forwarded:
						opened++
						r.want(p.withTCP("R", 2, 0), forwarded)
					case unhinted:
						r.want(p.answer().withTCP("SA", 1, 2), unhinted)
					default:
						t.Fatal("a connection that did not open got a hint")
					}
				}
				return opened
			}
			for i, quota := range []int{r.Capacity() / 3, 2 * r.Capacity()} {
				r.setQuota(quota)
				r.network = &r.red
				for n := range floodCount {
					r.send(numbered(flood, n).withTCP("S", 1, 0))
				}
				if count := r.Untracked(slices.Values([]model.Zone{redZone})); count > quota || count < min(quota, r.Capacity()*9/10) || r.counters().TableFull == 0 {
					t.Fatalf("%d connections are open under a quota of %d", count, quota)
				}
				for n := range keptCount {
					r.want(numbered(kept, n).answer().withTCP("A", 501, 101), forwarded)
					r.want(numbered(kept, n).answer(), forwarded)
				}
				openSome(100 * (i + 1))
				r.network = &r.blue
				if opened := openSome(100 * (i + 1)); i == 0 && opened < 45 {
					t.Fatalf("%d of another network's 50 connections opened", opened)
				}
				r.wantCounted()
			}
		})
	}
}

// The cores take turns from one list, which has each packet twice, and more connections than the table has entries.
func TestTwoCoresOpenAndCloseTheSameConnections(t *testing.T) {
	type knock struct {
		door  door
		frame []byte
	}
	r := newOpeningRig(t)
	var knocks []knock
	tuples := map[model.Tuple]bool{}
	for n := range 2 * r.Capacity() {
		r.network = []*maps.Network{&r.red, &r.blue}[n%2]
		p := datagram(vm1, vm2).with(func(p *packet) { p.fromPort, p.port = uint16(2000+n), uint16(9000+n) })
		tuples[p.tuple()] = true
		for _, s := range []step{client("S", 0, 0), server("SA", 0, 1), client("FA", 1, 1), server("FA", 1, 2), client("R", 2, 0)} {
			k := knock{r.doorOf(s.on(p).from.mac), s.on(p).bytes()}
			knocks = append(knocks, k, k)
		}
	}
	cores := allowedCores(t)
	for range 10 {
		for part := range slices.Chunk(knocks, len(knocks)/8) {
			var next atomic.Int32
			r.OpenFor(9 * time.Second)
			onCores(t, cores[:min(2, len(cores))], func(int) (err error) {
				for i := int(next.Add(1)) - 1; i < len(part) && err == nil; i = int(next.Add(1)) - 1 {
					_, _, err = part[i].door.knock(part[i].frame)
				}
				return err
			})
			r.wantCounted()
			for _, bucket := range r.buckets {
				for way, status := range bucket.Status {
					twin := slices.ContainsFunc(bucket.Status[:way], func(other bpf.ShuntStatus) bool { return other.Tag == status.Tag })
					if maps.State(status.State) == bpf.ShuntStateSTATE_CLAIMED || status.Tag != 0 && twin {
						t.Fatalf("a bucket has %+v", bucket.Status)
					}
				}
			}
			for _, c := range r.entries() {
				if c.Protocol = model.UDP; !tuples[c.Tuple] || c.Zone != redZone+model.Zone(c.Source.Port()%2) {
					t.Fatalf("nobody opened %+v", c)
				}
			}
		}
	}
	if opened := r.counters().Opened; opened < uint64(5*len(tuples)) {
		t.Fatalf("only %d connections opened", opened)
	}
}

func TestAnRSTEndsAnOpenedConnectionThatHasCarriedGigabytes(t *testing.T) {
	const stride, steps = 3 << 20, 1 << 10
	r, p := newOpeningRig(t), datagram(vm1, remote)
	r.shakeHands(p)
	next := uint32(101)
	for range steps {
		next += stride
		r.want(p.withTCP("A", next, 501), forwarded)
		r.want(p.answer().withTCP("A", 501, next), forwarded)
	}
	r.want(p.withTCP("R", next, 0), forwarded)
	r.wantState(maps.Reset)
}
