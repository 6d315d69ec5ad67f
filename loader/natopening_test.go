package loader

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// natShift is what the router of a natRig adds to a port inside.
const natShift = 10000

// A natRig is a crossingRig at one way through SNAT or port forwarding.
type natRig struct {
	*crossingRig
	sides [2]side
	// inside is the end whose address and port are translated.
	inside int
}

func newNATRig(t *testing.T) natRig {
	r := newCrossingRig(t)
	router := r.routerRig.router
	router.FloatingIPs = []model.FloatingIP{{Address: forwarding, Forwardings: []model.PortForwarding{{InternalIP: vm2.ip}}}}
	rules := "*nat\n"
	for port := r.lastPort; port < r.lastPort+400; port++ {
		rules += fmt.Sprintf("-A POSTROUTING -o qg-public -p tcp --sport %d -j SNAT --to-source %s:%d\n", port, external.ip, port+natShift)
	}
	rules += fmt.Sprintf("-A POSTROUTING -o qg-public -j SNAT --to-source %s\n", external.ip)
	for _, port := range []int{5001 + natShift, 5001 + 2*natShift} {
		rules += fmt.Sprintf("-A PREROUTING -d %s -p tcp --dport %d -j DNAT --to-destination %s:5001\n", forwarding, port, vm2.ip)
	}
	r.shell(fmt.Sprintf("ip address add %s/32 dev qg-public; iptables-restore <<E\n%sCOMMIT\nE", forwarding, rules))
	r.update()
	return natRig{crossingRig: r}
}

func (r natRig) ways() map[string]natRig {
	local, far := side{vm2, viaRed, r.red2}, side{farAway, external, r.nic}
	return map[string]natRig{
		"SNAT":                   {r.crossingRig, [2]side{local, far}, 0},
		"SNAT from another node": {r.crossingRig, [2]side{{remote, viaRed, 0}, far}, 0},
		"port forwarding":        {r.crossingRig, [2]side{{farAway, endpoint{external.mac, forwarding}, r.nic}, local}, 1},
	}
}

func forEachNAT(t *testing.T, test func(natRig)) {
	rig := newNATRig(t)
	for suffix := range rig.withoutAndWithFirewall {
		for name, r := range rig.ways() {
			r.step(t, name+suffix, func() {
				r.pave()
				test(r)
			})
		}
	}
}

func (r natRig) dial() crossing {
	c := r.connect(r.sides)
	c.shifts[r.inside] = natShift
	return c
}

// pave earns the paths with a connection that the router sees all of.
func (r natRig) pave() {
	r.t.Helper()
	c := r.dial()
	r.moveSwitch(Off)
	r.play(c, ">S <SA", nil)
	r.moveSwitch(On)
	r.paveBy(c)
}

// wantBound plays a story that begins with a SYN, and checks that all the rest is forwarded.
func (r natRig) wantBound(story string) crossing {
	r.t.Helper()
	c := r.dial()
	if fast := r.play(c, story, nil); fast[0] || slices.Contains(fast[1:], false) {
		r.t.Fatalf("of %q, these were forwarded: %v; the table has %+v", story, fast, r.entries())
	}
	return c
}

func (r natRig) wantSlow(c crossing, first int, story string) {
	r.t.Helper()
	if fast := r.playFrom(first, c, story, nil); slices.Contains(fast, true) {
		r.t.Fatalf("of %q from move %d on, these were forwarded: %v", story, first, fast)
	}
}

// forget deletes the router's entry for a connection, as conntrack may when it is full.
func (r natRig) forget(c crossing) {
	entry := r.inRouterTable(c)[0]
	r.inRouter(func() error {
		var table conntrack.Table
		defer table.Close()
		return table.Delete(entry)
	})
}

func tcpStories(yield func(string, conntrack.TCPState) bool) {
	for story, state := range stories {
		if state != 0 && !yield(story, state) {
			return
		}
	}
}

func TestOnlyTheSYNOfATranslatedConnectionTakesTheRouter(t *testing.T) {
	forEachNAT(t, func(r natRig) {
		for story, state := range tcpStories {
			c := r.wantBound(story)
			r.round()
			if state == conntrack.Established {
				if e := r.wantInRouter(c, state); e.Replied || e.Timeout < 4*time.Minute {
					r.t.Errorf("before the hand-over, the router has %+v", e)
				}
				r.age(2 * time.Second)
				r.round()
			}
			e, timeouts := r.wantInRouter(c, state), r.routerRig.routers.open.handOver.Timeouts
			want := map[conntrack.TCPState]time.Duration{
				conntrack.Established: timeouts.Established, conntrack.TimeWait: timeouts.TimeWait, conntrack.Closed: timeouts.Closed,
			}[state]
			if e.Timeout > want || e.Timeout < want-9*time.Second || state == conntrack.Established && !e.Assured {
				r.t.Errorf("after %q the router has %+v", story, e)
			}
		}
	})
}

func TestAnySegmentOfABoundConnectionMayTakeTheRouter(t *testing.T) {
	forEachNAT(t, func(r natRig) {
		for story, state := range tcpStories {
			for first := 1; first < len(strings.Fields(story)); first++ {
				c := r.dial()
				fast := r.play(c, story, func(i int) { r.moveSwitch(map[bool]Mode{true: Off, false: On}[i == first]) })
				r.moveSwitch(On)
				if slices.Contains(fast[1:first], false) || slices.Contains(fast[first:], true) {
					r.t.Fatalf("of %q, these were forwarded: %v; want those after the SYN and before move %d", story, fast, first)
				}
				r.round()
				r.wantInRouter(c, state)
			}
		}
	})
}

func TestABoundConnectionNeedsNeitherTheHooksNorTheAgent(t *testing.T) {
	forEachNAT(t, func(r natRig) {
		var rests []func()
		for story := range tcpStories {
			moves := strings.Fields(story)
			for first := 1; first < len(moves); first++ {
				c := r.wantBound(strings.Join(moves[:first], " "))
				rests = append(rests, func() { r.wantSlow(c, first, story) })
			}
		}
		must(r.t, detachFromRouters(r.settings.PinPath))
		r.moveSwitch(Off)
		defer r.moveSwitch(On)
		for _, rest := range rests {
			rest()
		}
	})
}

func TestAStrayResetLeavesABindingInPlace(t *testing.T) {
	forEachNAT(t, func(r natRig) {
		for from := range r.sides {
			c := r.wantBound(exchange)
			in, out := c.packets(from, "R", 7, 0)
			r.pass(r.sides[from], in.bytes(), out.bytes())
			r.wantInRouter(c, conntrack.Established)
		}
	})
}

// The disguised SYN acknowledges zero, and conntrack takes half of all numbers for older than that.
func TestAGenuineResetPassesAfterTheHandOver(t *testing.T) {
	forEachNAT(t, func(r natRig) {
		const high = 3 << 30
		c := r.wantBound(">S")
		send := func(from int, flags string, seq, ack uint32) {
			r.t.Helper()
			in, out := c.packets(from, flags, seq, ack)
			r.pass(r.sides[from], in.bytes(), out.bytes())
		}
		send(1, "SA", high, 101)
		send(0, "A", 101, high+1)
		r.age(2 * time.Second)
		r.round()
		send(1, "R", high+1, 0)
	})
}

func TestAStraySYNLeavesALastingConnectionItsEntry(t *testing.T) {
	forEachNAT(t, func(r natRig) {
		for _, strays := range [][]string{{"S"}, {"S", "R"}} {
			c := r.wantBound(exchange)
			r.age(2 * time.Second)
			r.round()
			r.discard(func(model.Zone) bool { return true })
			opened := r.counters().Opened
			for i, flags := range strays {
				in, out := c.packets(0, flags, uint32(7+i+len(strays)), 0)
				r.pass(r.sides[0], in.bytes(), out.bytes())
			}
			if r.counters().Opened == opened {
				r.t.Fatal("the SYN was not bound")
			}
			r.age(2 * time.Second)
			r.round()
			if e := r.wantInRouter(c, conntrack.Established); e.Timeout < time.Hour {
				r.t.Errorf("after %v the router has %+v", strays, e)
			}
		}
	})
}

func TestBoundConnectionsCountAgainstTheirRoutersQuota(t *testing.T) {
	r := newNATRig(t).ways()["SNAT from another node"]
	r.pave()
	r.setQuota(1)
	r.wantBound(exchange + " >FA <FA >A")
	r.wantBound(exchange)
	r.wantSlow(r.dial(), 0, exchange)
	r.age(2 * time.Second)
	r.round()
	r.wantBound(exchange)
}

// The answers to a forwarded port are translated, but not what the same guest opens to the same address.
func TestAGuestThatIsExemptFromSNATLosesNoSYN(t *testing.T) {
	r := newNATRig(t).ways()["port forwarding"]
	router := r.routerRig.router
	router.Gateway.ScopeIPv4, router.Interfaces[0].ScopeIPv4 = "routable", "routable"
	r.shell("iptables -t nat -I POSTROUTING -o qg-public -j ACCEPT")
	r.update()
	r.pave()
	r.wantSlow(r.connect([2]side{r.sides[1], {farAway, endpoint{external.mac, vm2.ip}, r.nic}}), 0, exchange)
}

func TestTheHandOverBringsBackABindingThatConntrackHasDropped(t *testing.T) {
	forEachNAT(t, func(r natRig) {
		c := r.wantBound(exchange)
		r.forget(c)
		r.age(2 * time.Second)
		r.round()
		r.wantInRouter(c, conntrack.Established)
	})
}

func TestAPortThatConntrackGivesAwayIsLostToItsConnection(t *testing.T) {
	ways := newNATRig(t).ways()
	r, neighbour := ways["SNAT"], ways["SNAT from another node"]
	neighbour.pave()
	r.pave()
	old := r.wantBound(exchange)
	r.forget(old)
	heir := old
	heir.sides = neighbour.sides
	if fast := r.play(heir, exchange, nil); slices.Contains(fast[1:], false) {
		t.Fatalf("these were forwarded: %v", fast)
	}
	in, _ := old.packets(0, "A", 101, 501)
	if r.receive(r.red2, in.bytes()) != nil {
		t.Error("the old connection still sends from the port")
	}
	r.age(2 * time.Second)
	r.round()
	r.wantInRouter(heir, conntrack.Established)
}

func TestOneServerAnswersSeveralGuestsThroughSNAT(t *testing.T) {
	ways := newNATRig(t).ways()
	local, far := ways["SNAT"], ways["SNAT from another node"]
	local.pave()
	far.pave()
	local.wantBound(exchange)
	far.wantBound(exchange)

	// Each segment must fit the path of its own guest, whichever the server has taken last.
	blue := natRig{local.crossingRig, [2]side{{blueVM, endpoint{blueGateway.mac, internet}, local.blue2}, local.sides[1]}, 0}
	blue.pave()
	far.pave()
	const size = 1400 - 40
	for extra, want := range []bool{true, false} {
		in, _ := blue.wantBound(exchange).packets(1, "A", 501, 101)
		in.segment.size = size + extra
		if got := blue.receive(blue.nic, in.bytes()) != nil; got != want {
			t.Errorf("a segment of %d bytes was forwarded: %t", in.segment.size, got)
		}
	}

	c := local.wantBound(">S")
	must(t, local.sw.Suspend(local.slots[local.red2]))
	local.wantSlow(c, 1, ">S <SA")
	far.wantBound(exchange)
}

func TestThePortsRulesCountThroughSNATAndPortForwarding(t *testing.T) {
	ways := newNATRig(t).ways()
	for _, r := range []natRig{ways["SNAT"], ways["port forwarding"]} {
		allowing, denying := onlyOut, onlyIn
		if r.inside == 1 {
			allowing, denying = onlyIn, onlyOut
		}
		r.setRules(vm2, allowing, nil)
		r.pave()
		there, back := r.wantBound(">S <SA"), r.wantBound(">S")
		r.setRules(vm2, denying, nil)
		r.pave()
		r.wantSlow(there, 2, ">S <SA >A")
		r.wantSlow(back, 1, ">S <SA")
		opened := r.counters().Opened
		if r.wantSlow(r.dial(), 0, exchange); r.counters().Opened != opened {
			t.Error("a SYN that the rules deny was bound")
		}
	}
}

func TestASYNAfterAnUnansweredOneIsNotDisguised(t *testing.T) {
	forEachNAT(t, func(r natRig) {
		slowSYN := func(c crossing, seq uint32) {
			r.moveSwitch(Off)
			defer r.moveSwitch(On)
			in, out := c.packets(0, "S", seq, 0)
			r.pass(r.sides[0], in.bytes(), out.bytes())
		}
		repeated, unanswered, abandoned := r.dial(), r.dial(), r.dial()
		slowSYN(repeated, 100)
		r.wantSlow(repeated, 0, exchange)

		slowSYN(unanswered, 7)
		slowSYN(unanswered, 7)
		r.wantSlow(unanswered, 0, exchange)

		// Nothing shows that this one had no answer. The next must not leave untranslated, and passes at its second try.
		slowSYN(abandoned, 7)
		syn, _ := abandoned.packets(0, "S", 100, 0)
		r.doorAt(r.sides[0]).forwards(r.t, syn.bytes())
		if got := r.route(syn.bytes()); got != nil && r.inside == 0 {
			r.t.Errorf("the router has sent %x", got)
		}
		r.wantSlow(abandoned, 0, exchange)
	})
}

// Two forwarded ports lead to one, so conntrack has to change the client's port too.
func TestAConnectionThatIsTranslatedTwiceIsNotBound(t *testing.T) {
	r := newNATRig(t).ways()["port forwarding"]
	r.pave()
	first := r.dial()
	second := first
	first.shifts[1] += natShift
	r.wantSlow(first, 0, exchange)
	syn, _ := second.packets(0, "S", 100, 0)
	for try, passes := range []bool{false, true} {
		r.doorAt(r.sides[0]).forwards(t, syn.bytes())
		if got := r.route(syn.bytes()); (got != nil) != passes {
			t.Errorf("at try %d the router has sent %x", try, got)
		}
	}
}

func TestWhatDoesNotOpenThroughSNATOrPortForwarding(t *testing.T) {
	ways := newNATRig(t).ways()
	r := ways["port forwarding"]
	r.pave()
	opened := r.counters().Opened
	closed := r.dial()
	closed.shifts[1]++
	syn, _ := closed.packets(0, "S", 100, 0)
	refusal := packet{from: syn.to, to: syn.from, fromPort: syn.port, port: syn.fromPort}.withTCP("RA", 0, 101)
	r.receive(r.nic, syn.bytes())
	const numbersAndFlags = ethernetSize + 20 + 14
	if got := r.route(syn.bytes()); got == nil || !slices.Equal(got[ethernetSize+20:numbersAndFlags], refusal.bytes()[ethernetSize+20:numbersAndFlags]) {
		t.Errorf("for a port that is not forwarded, the router has sent %x", got)
	}

	r = ways["SNAT"]
	r.pave()
	r.wantSlow(r.connect(r.sides), 0, "> < > <")
	probe, _ := r.dial().packets(0, "", 0, 0)
	for flags, want := range map[string]maps.Admission{"": maps.TranslatedUDP, "S": maps.Opens} {
		probe.tcp = flags
		asked := probeOf(maps.Place{Ifindex: r.red2}, probe, maps.Place{Ifindex: r.nic})
		asked.Protocol, asked.Source, asked.Destination = probe.tuple().Protocol, probe.tuple().Source, probe.tuple().Destination
		got, err := r.inspect().Explain(asked)
		if must(t, err); got.Admission != want {
			t.Errorf("for %q got %+v, want admission %d", flags, got, want)
		}
	}
	r.eachFlow(func(flow *bpf.ShuntFlow) { flow.RenewalMargin = 1 << 31 })
	r.wantSlow(r.dial(), 0, exchange)

	r.selective = true
	r.update()
	r.pave()
	r.wantSlow(r.dial(), 0, exchange)
	if got := r.counters().Opened; got != opened {
		t.Errorf("%d connections have opened", got-opened)
	}

	// Such a router's flows still get leases.
	c := r.dial()
	r.play(c, ">S <SA", nil)
	r.paveBy(c)
	r.wantFast(c, "<A >A", true)
}

func TestNothingIsTranslatedWhileAConnectionHasAHelper(t *testing.T) {
	r := newNATRig(t).ways()["SNAT"]
	routers, helped := r.routerRig.routers, r.dial()
	r.shell("iptables -t raw -A PREROUTING -p tcp -j CT --helper ftp")
	r.play(helped, ">S <SA", nil)
	r.shell("iptables -t raw -F")
	r.update()
	r.paveBy(helped)
	r.wantSlow(helped, 0, "<A >A")
	if routers.NotWatched("router") == nil {
		t.Error("no reason is given")
	}

	r.forget(helped)
	routers.open.routers["router"].importedAt = time.Time{}
	r.round()
	must(t, routers.NotWatched("router"))
	r.pave()
	r.wantBound(exchange)
}

func TestOperatorsSeeBoundConnections(t *testing.T) {
	forEachNAT(t, func(r natRig) {
		c := r.wantBound(exchange)
		flows, err := r.inspect().Flows()
		must(r.t, err)
		for from := range r.sides {
			in, out := c.packets(from, "A", 0, 0)
			if !slices.ContainsFunc(flows, func(f maps.Flow) bool {
				return f.Connection != nil && f.Packets == 2 && f.Source == in.tuple().Source && f.Destination == in.tuple().Destination &&
					f.NewSource == out.tuple().Source && f.NewDestination == out.tuple().Destination
			}) {
				r.t.Errorf("%v is not among %+v", in.tuple(), flows)
			}
		}
	})
}
