package loader

import (
	"bytes"
	"net/netip"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// A talker is one end of a TCP connection through the rig, whose slow path passes everything.
type talker struct {
	r             *rig
	input, output maps.Ifindex
	in, out       packet
	next          uint32
	peer          *talker
}

// connect returns the ends of a connection whose segments from the client enter as in and leave as out.
func (r *rig) connect(input maps.Ifindex, in packet, output maps.Ifindex, out packet) (client, server *talker) {
	answer := func(p packet) packet {
		p.port, p.fromPort, p.ttl = 40000, p.port, 0
		return p.reply()
	}
	client = &talker{r: r, input: input, output: output, in: in, out: out, next: 0xffffff00}
	server = &talker{r: r, input: output, output: input, in: answer(out), out: answer(in), next: 0x70000000, peer: client}
	client.peer, server.out.ttl = server, out.ttl
	return client, server
}

// local connects red1 to a port of red2, and gives both directions a lease.
func (r *rig) local(port uint16) (client, server *talker) {
	r.t.Helper()
	p := packet{from: vm1, to: vm2, port: port}
	client, server = r.connect(r.red1, p, r.red2, p)
	client.wantSlow("A")
	server.wantSlow("A")
	return client, server
}

// transmit reports whether a segment took the fast path.
func (t *talker) transmit(flags string, s segment) (hit bool) {
	t.r.t.Helper()
	t.in.id++
	in, out := t.in, t.out
	in.tcp, in.segment, out.tcp, out.segment, out.id = flags, &s, flags, &s, in.id
	if t.r.receive(t.input, in.bytes()) != nil {
		return true
	}
	t.r.sent(t.output, out)
	return false
}

// send transmits the next segment, which acknowledges all that the peer has sent.
func (t *talker) send(flags string, size int) (hit bool) {
	t.r.t.Helper()
	hit = t.transmit(flags, segment{seq: t.next, ack: t.peer.next, size: size})
	t.next += uint32(size)
	return hit
}

func (t *talker) wantSlow(flags string) {
	t.r.t.Helper()
	if t.send(flags, 0) {
		t.r.t.Fatalf("a segment with the flags %s took the fast path", flags)
	}
}

func (t *talker) wantFast(flags string, size int) {
	t.r.t.Helper()
	if !t.send(flags, size) {
		t.r.t.Fatalf("a segment with the flags %s took the slow path", flags)
	}
}

// repeat sends the last bytes again.
func (t *talker) repeat(size int) {
	t.r.t.Helper()
	t.transmit("A", segment{seq: t.next - uint32(size), ack: t.peer.next, size: size})
}

func (r *rig) viewStreams(use func(StreamView)) {
	r.t.Helper()
	streams, err := OpenStreams(r.settings.PinPath)
	must(r.t, err)
	defer streams.Close()
	use(streams.View())
}

// connection returns the open connection that the talker's direction belongs to, with that direction first.
func (t *talker) connection() (found maps.Connection, open bool) {
	t.r.t.Helper()
	t.r.viewStreams(func(view StreamView) {
		for _, c := range view.Connections {
			for range 2 {
				c.Directions[0], c.Directions[1] = c.Directions[1], c.Directions[0]
				if d := c.Directions[0]; d.Source.Addr() == t.in.from.ip && d.Destination == netip.AddrPortFrom(t.in.to.ip, t.in.port) {
					found, open = c, true
				}
			}
		}
	})
	return found, open
}

// wantSeen compares all that does not identify the connection or tell the time.
func (t *talker) wantSeen(want maps.Connection) {
	t.r.t.Helper()
	got, open := t.connection()
	got.ID, got.Progress, got.Directions, got.Idle = 0, 0, want.Directions, 0
	if !open || got != want {
		t.r.t.Fatalf("the connection is open: %t, and looks like\n%+v, want\n%+v", open, got, want)
	}
}

func (t *talker) wantOpen(want bool) {
	t.r.t.Helper()
	if _, open := t.connection(); open != want {
		t.r.t.Fatalf("the connection is open: %t, want %t", open, want)
	}
}

func (r *rig) track(userspace bool) {
	r.red.Ports[0].Zone, r.red.Ports[0].Userspace = 7, userspace
	r.write(r.red)
}

func (r *rig) forgetFlows() {
	r.eachFlow(func(flow *bpf.ShuntFlow) { *flow = bpf.ShuntFlow{} })
}

func TestStreamsFollowDataOnBothPaths(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		for i, mode := range []Mode{On, Off} {
			must(t, SetMode(r.settings.PinPath, On))
			client, server := r.local(uint16(1000 + i))
			must(t, SetMode(r.settings.PinPath, mode))
			if hit := client.send("A", 500); hit != (mode == On) {
				t.Fatalf("in mode %d, a hit: %t", mode, hit)
			}
			client.wantSeen(maps.Connection{})
			client.repeat(500)
			client.send("A", 0)
			client.wantSeen(maps.Connection{Unanswered: true})
			server.send("A", 0)
			client.repeat(1)
			client.wantSeen(maps.Connection{})

			server.transmit("A", segment{seq: server.next, ack: client.next, windowClosed: true})
			client.wantSeen(maps.Connection{WindowClosed: true})
			// A segment without ACK says nothing, and nor does a datagram between the same ports.
			server.transmit("P", segment{seq: server.next, ack: client.next})
			r.receive(r.red2, server.in.bytes())
			client.wantSeen(maps.Connection{WindowClosed: true})
		}
	})
}

func TestAConnectionNamesItsEntries(t *testing.T) {
	r := newRouterRig(t, TC)
	r.red.Ports[0].Zone, r.blue.Ports[1].Zone = 7, 8
	r.write(r.red)
	r.write(r.blue)
	at := func(port uint16) func(*packet) { return func(p *packet) { p.port = port } }
	client, server := r.connect(r.red1, eastWest.with(at(80)), r.blue2, eastWestOut.with(at(80)))
	client.wantSlow("A")
	from, to := netip.AddrPortFrom(vm1.ip, 40000), netip.AddrPortFrom(blueVM.ip, 80)
	want := [2]maps.Direction{
		{Tuple: model.Tuple{Protocol: model.TCP, Source: from, Destination: to}, Zone: 7, Router: maps.KeyOfRouter("router")},
		{Tuple: model.Tuple{Protocol: model.TCP, Source: to, Destination: from}, Zone: 8},
	}
	if c, _ := client.connection(); c.Directions != want || c.Idle > time.Minute {
		t.Fatalf("got %+v, want the directions %+v", c, want)
	}
	// The server has not been heard, but the client has said where it stands.
	server.wantSlow("R")
	client.wantSeen(maps.Connection{Reset: true})
}

func TestAConnectionWithoutALeaseIsFollowedToo(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRouterRig(t, hook)
		r.track(false)
		r.router.Gateway.SNAT, r.router.FloatingIPs = true, nil
		must(t, r.routers.Add(Router{Router: r.router}))
		for i, mode := range []Mode{On, Off} {
			must(t, SetMode(r.settings.PinPath, mode))
			in := packet{from: vm1, to: endpoint{redGateway.mac, internet}, port: uint16(80 + i)}
			client, server := r.connect(r.red1, in, r.nic, hop(in, external, endpoint{upstream.mac, internet}))
			client.wantSlow("A")
			if c, _ := client.connection(); c.Directions[0].Zone != 7 || c.Directions[0].Router != maps.KeyOfRouter("router") {
				t.Fatalf("in mode %d the connection looks like %+v", mode, c)
			}
			server.transmit("R", segment{seq: server.next + 1})
			client.wantSeen(maps.Connection{Strays: 1})
		}
		if leases := r.counters().Leases; leases != 0 {
			t.Fatalf("%d leases were granted", leases)
		}
	})
}

func TestOnlyTCPBetweenKnownPlacesHasStreams(t *testing.T) {
	r := newRig(t, TC)
	r.establish(r.red1, localUDP, r.red2, localUDP)
	must(t, SetMode(r.settings.PinPath, Off))
	r.receive(r.blue1, localUDP.bytes())
	r.sent(r.blue2, localUDP)
	r.receive(r.red1, localTCP.bytes())
	r.sent(r.nic, localTCP)
	r.viewStreams(func(view StreamView) {
		for _, c := range view.Connections {
			t.Errorf("there is the connection %+v", c)
		}
	})
}

// So it is with distributed routers, and after a migration.
func TestAnAnswerMayComeByAnotherWay(t *testing.T) {
	r := newRig(t, TC)
	client, server := r.local(1000)
	client.next += 1 << 29
	client.wantFast("A", 100)
	server.input, server.in.from.mac, server.out.from.mac = r.redOpen, open.mac, open.mac
	server.wantSlow("A")
	client.repeat(100)
	client.wantSeen(maps.Connection{Bulk: true})
}

func TestOnlyAnRSTThatFitsResets(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		client, server := r.local(1000)
		client.wantFast("A", 100)
		server.wantFast("A", 0)
		r.forgetFlows()
		for i, offset := range []uint32{1, 1 << 20, 1 << 31, ^uint32(0)} {
			client.transmit("R", segment{seq: client.next + offset})
			client.wantSeen(maps.Connection{Strays: uint32(i + 1)})
		}
		// Another port's word counts for nothing, and nor do numbers from nowhere.
		r.receive(r.redOpen, client.in.with(func(p *packet) { p.tcp, p.segment = "R", &segment{seq: client.next} }).bytes())
		r.receive(r.red1, client.in.with(func(p *packet) { p.tcp, p.segment = "A", &segment{seq: 1 << 30, ack: server.next, windowClosed: true} }).bytes())
		r.receive(r.red1, client.in.with(func(p *packet) { p.tcp, p.segment = "A", &segment{seq: client.next, ack: 1, windowClosed: true} }).bytes())
		server.transmit("R", segment{seq: 1})
		client.wantSeen(maps.Connection{Strays: 5})
		client.wantSlow("R")
		client.transmit("R", segment{seq: 12345678})
		client.wantSeen(maps.Connection{Strays: 5, Reset: true})

		// With data in flight, an RST may have the number before it or after it.
		for i, back := range []uint32{0, 100} {
			client, _ = r.local(uint16(1001 + i))
			client.wantFast("A", 100)
			client.transmit("R", segment{seq: client.next - back})
			client.wantSeen(maps.Connection{Reset: true})
		}
		client, _ = r.local(1003)
		client.next += 1 << 27
		client.wantFast("A", 100)
		client.wantSlow("R")
		client.wantSeen(maps.Connection{})
	})
}

// Either end may be far ahead of the other's last word, and of its own.
func TestASlowSegmentFitsByEitherEndsNumbers(t *testing.T) {
	r := newRig(t, TC)
	const far = 1 << 27
	for i, s := range []struct{ seq, ack uint32 }{{0, 0}, {far, 0}, {0, far}} {
		client, server := r.local(uint16(1000 + i))
		client.transmit("A", segment{seq: client.next + far, ack: server.next, size: 10})
		server.transmit("A", segment{seq: server.next + far, ack: client.next, size: 10})
		client.transmit("FA", segment{seq: client.next + s.seq, ack: server.next + s.ack})
		client.wantSeen(maps.Connection{Finishing: true})
	}
}

func TestAStrayFINCountsOnlyIfItIsSentAgain(t *testing.T) {
	r := newRig(t, TC)
	client, server := r.local(1000)
	server.transmit("FA", segment{ack: client.next})
	server.transmit("FA", segment{seq: 1 << 30, ack: client.next})
	client.wantFast("A", 0)
	r.receive(r.red2, server.in.with(func(p *packet) { p.tcp, p.segment = "A", &segment{seq: 1 << 30, ack: client.next, windowClosed: true} }).bytes())
	client.wantSeen(maps.Connection{Strays: 2})
	server.transmit("FA", segment{seq: 1 << 30, ack: client.next})
	client.wantSeen(maps.Connection{Strays: 2, Finishing: true})
}

func TestConntrackSeesTheACKOfEachFIN(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook, func(s *model.FastPathSettings) { s.MaxFlows = 2 })
		client, server := r.local(1000)
		server.wantSlow("FA")
		client.wantSlow("A")
		client.wantFast("A", 100)
		server.wantSlow("A")
		server.wantFast("A", 0)
		client.wantSeen(maps.Connection{Finishing: true})
		client.wantSlow("FA")
		server.wantSlow("A")
		client.wantOpen(false)

		// A SYN ends the old connection's leases, and its streams.
		client.next += 1 << 30
		client.wantSlow("S")
		server.wantSlow("A")
		client.wantSlow("A")
		client.wantSeen(maps.Connection{})
		// The two flows share the cache's only bucket.
		client.wantSlow("S")
		client.wantOpen(false)
	})
}

func TestAnRSTThatConntrackWouldTakeForOldGoesByItsLease(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		after := func(port uint16, bytes uint32) *talker {
			client, server := r.local(port)
			client.next += bytes
			client.wantFast("A", 100)
			server.wantFast("A", 0)
			return client
		}
		after(1000, 1<<29).wantSlow("RA")
		after(1001, 1<<31).wantSlow("FA")
		if client := after(1002, 1<<31); client.transmit("R", segment{seq: client.next + 1}) {
			t.Fatal("a stray RST took the fast path")
		}
		client := after(1003, 1<<31)
		client.wantFast("R", 0)
		if c, _ := client.connection(); !c.Reset || !c.Bulk {
			t.Fatalf("the connection looks like %+v", c)
		}

		// A stream that has given way to another is left alone.
		client = after(1004, 1<<31)
		r.viewStreams(func(view StreamView) {
			for i := range view.streams {
				view.streams[i].Tuple.SourcePort++
			}
		})
		for range 2 {
			client.transmit("A", segment{seq: client.next, size: 100})
		}
		if client.send("R", 0) {
			t.Fatal("an RST was judged by another connection's stream")
		}
		client.wantSeen(maps.Connection{Reset: true, Bulk: true})

		r.track(true)
		after(1005, 1<<31).wantSlow("R")
	})
}

func TestTheUserspaceDatapathIsToldOfStrays(t *testing.T) {
	r := newRig(t, XDP)
	marked := func(from *talker, flags string, offset uint32) bool {
		t.Helper()
		with := func(flags string) []byte {
			return from.in.with(func(p *packet) { p.tcp, p.segment = flags, &segment{seq: from.next + offset, ack: from.peer.next} }).bytes()
		}
		const flagsAt = 14 + 20 + 13
		verdict, out := r.run(bpf.ShuntProgShuntXdp, from.input, with(flags))
		changed := out[flagsAt] == with(flags + "S")[flagsAt]
		if out[flagsAt] = with(flags)[flagsAt]; verdict != xdpPass || !bytes.Equal(out, with(flags)) {
			t.Fatalf("the segment got verdict %d and became %x", verdict, out)
		}
		return changed
	}
	r.track(false)
	if client, _ := r.local(1000); marked(client, "R", 1<<30) {
		t.Error("a stray was marked for the kernel's conntrack")
	}
	r.track(true)
	client, server := r.local(1001)
	if !marked(client, "R", 1<<30) || !marked(server, "R", 1) || !marked(server, "FA", 1<<30) {
		t.Error("a stray was not marked")
	}
	must(t, SetMode(r.settings.PinPath, Off))
	if marked(client, "R", 1<<30) {
		t.Error("a segment was changed with the fast path off")
	}
	must(t, SetMode(r.settings.PinPath, On))
	if marked(client, "R", 0) {
		t.Error("a genuine RST was marked")
	}
}

func TestStreamsThatHaveMissedSegmentsJudgeNothing(t *testing.T) {
	r := newRig(t, TC)
	client, _ := r.local(1000)
	must(t, SetMode(r.settings.PinPath, Detached))
	must(t, SetMode(r.settings.PinPath, On))
	client.wantOpen(true)
	client.next += 1 << 30
	client.wantSlow("R")
	client.wantOpen(false)
	client.wantSlow("A")
	client.wantSeen(maps.Connection{})

	// The same goes for one whose other direction has given way.
	for _, lose := range []func(*bpf.ShuntStream){func(s *bpf.ShuntStream) { s.Tag = 0 }, func(s *bpf.ShuntStream) { s.Peer++ }} {
		r.viewStreams(func(view StreamView) {
			for i := range view.streams {
				if view.streams[i].Tag != 0 && view.streams[i].Tuple.SourcePort == 1000 {
					lose(&view.streams[i])
				}
			}
		})
		client.wantSlow("R")
		client.wantSlow("A")
		client.wantSeen(maps.Connection{})
	}
}

func TestAStreamGivesWayOnlyOnceItHasBeenRead(t *testing.T) {
	r := newRig(t, TC)
	const second = 60
	now := uint32(monotonic() >> 24)
	port := uint16(1000)
	leased := func(occupant func(way int) bpf.ShuntStream) bool {
		r.viewStreams(func(view StreamView) {
			for i := range view.streams {
				view.streams[i] = occupant(i % 4)
				view.streams[i].Tag ^= 1
			}
		})
		port++
		p := packet{from: vm1, to: vm2, port: port}
		client, _ := r.connect(r.red1, p, r.red2, p)
		client.wantSlow("A")
		return client.send("A", 0)
	}
	oneIs := func(special bpf.ShuntStream) func(int) bpf.ShuntStream {
		return func(way int) bpf.ShuntStream {
			if way == 1 {
				return special
			}
			return bpf.ShuntStream{Seen: now}
		}
	}
	if leased(oneIs(bpf.ShuntStream{Seen: now})) || r.counters().CacheFull == 0 {
		t.Error("a stream that no agent has read gave way, or the refusal was not counted")
	}
	if !leased(oneIs(bpf.ShuntStream{Seen: now, Tag: 1})) { // The tag is flipped to zero.
		t.Error("a free entry was not taken")
	}
	if !leased(oneIs(bpf.ShuntStream{Seen: now - 60*second})) {
		t.Error("a silent stream did not give way")
	}
	if !leased(oneIs(bpf.ShuntStream{Seen: now, Flags: uint8(bpf.ShuntStreamFlagSTREAM_CLOSED)})) {
		t.Error("a closed stream did not give way")
	}

	var greedy uint32
	for i := range uint16(100) {
		p := packet{from: vm1, to: vm2, port: 2000 + i}
		r.receive(r.blue1, p.bytes())
		r.sent(r.blue2, p)
	}
	r.eachFlow(func(flow *bpf.ShuntFlow) {
		if flow.Key.Input.Ifindex == int32(r.blue1) {
			greedy = uint32(flow.Sender)
		}
	})
	if !leased(oneIs(bpf.ShuntStream{Seen: now - second, Sender: greedy})) {
		t.Error("a sender with far more than its share has locked another out")
	}
}

func TestConntrackSeesAUDPConnectionMature(t *testing.T) {
	r := newRouterRig(t, TC)
	tick, err := tickLength()
	must(t, err)
	node := &r.fastPath.node
	node.UdpYouthJiffies = uint32(10 * time.Minute / tick)
	must(t, r.fastPath.writeNode())
	each := func(port uint16, visit func(*bpf.ShuntFlow)) {
		r.eachFlow(func(flow *bpf.ShuntFlow) {
			if flow.Key.Tuple.DestinationPort == port {
				visit(flow)
			}
		})
	}
	renewsAfter := func(port uint16, want time.Duration) {
		t.Helper()
		var got time.Duration
		each(port, func(flow *bpf.ShuntFlow) { got = time.Duration(node.LeaseJiffies-flow.RenewalMargin) * tick })
		if (got - want).Abs() > 30*time.Second {
			t.Fatalf("the flow to port %d is renewed after %s, want %s", port, got, want)
		}
	}
	age := func(port uint16, by time.Duration) {
		each(port, func(flow *bpf.ShuntFlow) { flow.Stream -= uint32(by / tick) })
	}
	pass := func(input maps.Ifindex, p packet, output maps.Ifindex) {
		each(p.port, func(flow *bpf.ShuntFlow) { flow.Plan.Expires = 0 })
		r.misses(input, p, "unconfirmed")
		r.sent(output, p)
	}
	question := func(port uint16) packet { return packet{from: vm1, to: vm2, port: port, fromPort: port + 1} }
	answer := func(port uint16) packet { return packet{from: vm2, to: vm1, port: port + 1, fromPort: port} }
	const usual = 45 * time.Minute

	pass(r.red1, question(1000), r.red2)
	renewsAfter(1000, 10*time.Minute)
	age(1000, 4*time.Minute)
	pass(r.red2, answer(1000), r.red1)
	renewsAfter(1001, 6*time.Minute)
	age(1000, 7*time.Minute)
	pass(r.red1, question(1000), r.red2)
	renewsAfter(1000, usual)

	// After a silence, the connection may be a new one.
	lapse := func(flow *bpf.ShuntFlow) { flow.ConfirmedAt -= 1 << 12 }
	each(1000, lapse)
	each(1001, lapse)
	pass(r.red1, question(1000), r.red2)
	renewsAfter(1000, 10*time.Minute)

	pass(r.red1, question(2000), r.red2)
	age(2000, 11*time.Minute)
	pass(r.red2, answer(2000), r.red1)
	renewsAfter(2000, 0)
	renewsAfter(2001, 0)

	r.establish(r.red1, eastWest, r.blue2, eastWestOut)
	renewsAfter(5001, time.Hour/16)
	age(5001, 11*time.Minute)
	each(5001, func(flow *bpf.ShuntFlow) { flow.Plan.Expires = 0 })
	r.establish(r.red1, eastWest, r.blue2, eastWestOut)
	renewsAfter(5001, usual)

	// A packet may wait in OVS before conntrack sees it.
	const wait = 100 * time.Millisecond
	r.misses(r.red1, question(2500), "unconfirmed")
	time.Sleep(wait + 2*tick)
	r.sent(r.red2, question(2500))
	var renewal time.Duration
	each(2500, func(flow *bpf.ShuntFlow) { renewal = time.Duration(node.LeaseJiffies-flow.RenewalMargin) * tick })
	if renewal < 10*time.Minute+wait {
		t.Errorf("a flow whose first packet has waited is renewed after %s", renewal)
	}

	// Maturity puts no renewal off.
	node.UdpYouthJiffies = uint32(50 * time.Minute / tick)
	must(t, r.fastPath.writeNode())
	pass(r.red1, question(3000), r.red2)
	renewsAfter(3000, usual)
}
