package loader

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/conntrack"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/bpf"
	"shunt/maps"
)

const exchange = ">S <SA >A >PA <PA"

// stories has the state in which each leaves a router's entry, if that is not to be gone at once.
var stories = map[string]conntrack.TCPState{
	exchange:                  conntrack.Established,
	exchange + " >FA <FA >A":  conntrack.TimeWait,
	">S <SA >A <FA >A >FA <A": conntrack.TimeWait,
	">S <SA >A >R":            conntrack.Closed,
	">S <SA >A <RA":           conntrack.Closed,
	">S <RA":                  conntrack.Closed,
	"> < > <":                 0,
}

func forEachCrossing(t *testing.T, test func(*crossingRig, [2]side)) {
	r := newCrossingRig(t)
	for suffix := range r.withoutAndWithFirewall {
		for name, sides := range r.crossings() {
			r.step(t, name+suffix, func() {
				r.paveCrossing(sides)
				test(r, sides)
			})
		}
	}
}

func (r *crossingRig) wantFast(c crossing, story string, want bool) {
	r.t.Helper()
	if fast := r.play(c, story, nil); slices.Contains(fast, !want) {
		r.t.Fatalf("of %q, these were forwarded: %v; the table has %+v", story, fast, r.entries())
	}
}

// wantInRouter checks that the router has one entry for a connection, with the right translation.
func (r *crossingRig) wantInRouter(c crossing, state conntrack.TCPState) conntrack.Entry {
	r.t.Helper()
	entries := r.inRouterTable(c)
	in, out := c.packets(0, "A", 0, 0)
	there := in.tuple()
	if state == 0 {
		there.Protocol = model.UDP
	}
	back := model.Tuple{Protocol: there.Protocol, Source: out.tuple().Destination, Destination: out.tuple().Source}
	if len(entries) != 1 || entries[0].State != state ||
		!slices.Contains([][2]model.Tuple{{there, back}, {back, there}}, [2]model.Tuple{entries[0].Original, entries[0].Reply}) {
		r.t.Fatalf("the router has %+v, want one entry in state %d that makes %v of %v", entries, state, out.tuple(), there)
	}
	if (r.policy.Directed || r.policy.Filters != nil) && entries[0].Original != there {
		r.t.Fatalf("behind a firewall, the router has %+v, which runs backwards", entries)
	}
	return entries[0]
}

func TestRoutedConnectionsOpen(t *testing.T) {
	forEachCrossing(t, func(r *crossingRig, sides [2]side) {
		for story := range stories {
			c := r.connect(sides)
			r.wantFast(c, story, true)
			if entries := r.inRouterTable(c); entries != nil {
				r.t.Errorf("after %q the router has %+v", story, entries)
			}
		}
	})
}

func TestRoutedConnectionsOpenOverIPv6(t *testing.T) {
	r := newCrossingRig(t)
	r.blue.Ports[1].IPs = []netip.Addr{blueVM.v6().ip}
	r.write(r.blue)
	sides := r.crossings()["between subnets"]
	for i, s := range sides {
		sides[i].self, sides[i].other = s.self.v6(), s.other.v6()
	}
	r.paveCrossing(sides)
	c := r.connect(sides)
	r.wantFast(c, exchange, true)
	must(t, HandOverAll(r.withoutL3Agent()))
	r.wantInRouter(c, conntrack.Established)
}

// withoutL3Agent lets the time that the agent has granted run out, and returns the pin path.
func (r *crossingRig) withoutL3Agent() string {
	grant(&r.opening.RoutedUntil, 0)
	return r.settings.PinPath
}

// The router must translate each packet as if it had seen them all, and the agent must then set its entry right.
func TestAnyPacketOfAnOpenedConnectionMayTakeTheRouter(t *testing.T) {
	forEachCrossing(t, func(r *crossingRig, sides [2]side) {
		for story, state := range stories {
			for first := 1; first < len(strings.Fields(story)); first++ {
				c := r.connect(sides)
				// The switch is on again after one packet, but the router has to see the rest.
				fast := r.play(c, story, func(i int) { r.moveSwitch(map[bool]Mode{true: Off, false: On}[i == first]) })
				r.moveSwitch(On)
				if slices.Index(fast, false) != first || slices.Contains(fast[first:], true) {
					r.t.Fatalf("of %q, these were forwarded: %v; want the first %d", story, fast, first)
				}
				r.round()
				r.wantInRouter(c, state)
			}
		}
	})
}

func TestARoutedHandshakeMayBeRepeatedOnTheSlowPath(t *testing.T) {
	forEachCrossing(t, func(r *crossingRig, sides [2]side) {
		c := r.connect(sides)
		send := func(from int, flags string, seq, ack uint32) {
			r.t.Helper()
			in, out := c.packets(from, flags, seq, ack)
			r.pass(sides[from], in.bytes(), out.bytes())
		}
		send(0, "S", 100, 0)
		r.moveSwitch(Off)
		defer r.moveSwitch(On)
		send(1, "SA", 500, 101)
		send(0, "S", 100, 0)
		send(1, "SA", 500, 101)
		send(0, "R", 101, 0)
		// The ports are used again before the agent's round, and once more after it.
		for range 2 {
			r.play(c, exchange+" >FA <FA >A", nil)
			r.round()
			r.wantInRouter(c, conntrack.TimeWait)
		}
	})
}

// Conntrack would wait for the answer to the first SYN, and refuse the client's ACK meanwhile.
func TestASYNThatTheRouterHasSeenHarmsNoOpenedConnection(t *testing.T) {
	forEachCrossing(t, func(r *crossingRig, sides [2]side) {
		slowSYN := func(c crossing, seq uint32) {
			r.moveSwitch(Off)
			in, out := c.packets(0, "S", seq, 0)
			r.pass(sides[0], in.bytes(), out.bytes())
			r.moveSwitch(On)
		}
		repeated, reused := r.connect(sides), r.connect(sides)
		slowSYN(repeated, 100)
		r.wantFast(repeated, exchange, false)

		slowSYN(reused, 7)
		r.wantFast(reused, ">S <SA", true)
		r.moveSwitch(Off)
		defer r.moveSwitch(On)
		in, out := reused.packets(0, "A", 101, 501)
		if got := r.route(in.bytes()); got != nil && !bytes.Equal(got, out.bytes()) {
			r.t.Errorf("the router has sent %x", got)
		}
		r.round()
		r.pass(sides[0], in.bytes(), out.bytes())
	})
}

func TestRoutedConnectionsSurviveADetach(t *testing.T) {
	forEachCrossing(t, func(r *crossingRig, sides [2]side) {
		// Each connection waits for the detach at another of its packets.
		var rests []func()
		for story := range stories {
			moves := strings.Fields(story)
			for first := 1; first < len(moves); first++ {
				c := r.connect(sides)
				r.wantFast(c, strings.Join(moves[:first], " "), true)
				rests = append(rests, func() { r.playFrom(first, c, story, nil) })
			}
		}
		must(r.t, SetMode(r.withoutL3Agent(), Detached))
		for _, rest := range rests {
			rest()
		}
		must(r.t, SetMode(r.settings.PinPath, On))
		r.trust(redZone)
		r.trust(blueZone)
		r.update()
		r.paveCrossing(sides)
		r.wantFast(r.connect(sides), exchange, true)
	})
}

func TestALastingRoutedConnectionGoesToTheRouter(t *testing.T) {
	forEachCrossing(t, func(r *crossingRig, sides [2]side) {
		tcp, unanswered, udp := r.connect(sides), r.connect(sides), r.connect(sides)
		r.wantFast(tcp, exchange, true)
		r.wantFast(unanswered, ">S", true)
		r.wantFast(udp, "> <", true)
		r.round()
		if entries := r.inRouterTable(tcp); entries != nil {
			r.t.Fatalf("the router has %+v at once", entries)
		}
		r.age(2 * time.Second)
		r.wantFast(udp, ">", true)
		r.round()
		first, _ := tcp.packets(0, "A", 0, 0)
		if e := r.wantInRouter(tcp, conntrack.Established); e.Original != first.tuple() || !e.Assured || e.Timeout < time.Hour {
			r.t.Errorf("the router has %+v", e)
		}
		if e := r.wantInRouter(unanswered, conntrack.Established); e.Replied || e.Timeout > 2*time.Minute {
			r.t.Errorf("for a SYN without an answer, the router has %+v", e)
		}
		r.wantInRouter(udp, 0)

		// They earn leases of their own from here on, and do not open again.
		for range 2 {
			r.wantFast(udp, "> <", false)
			r.round()
		}
		for _, from := range []int{1, 0} {
			in, out := tcp.packets(from, "FA", []uint32{101, 501}[from], []uint32{502, 101}[from])
			if r.pass(sides[from], in.bytes(), out.bytes()) {
				r.t.Error("a FIN was hidden from the router")
			}
		}
	})
}

func TestErrorsAboutAnOpenedConnectionAreTranslated(t *testing.T) {
	const unreachable = 3
	forEachCrossing(t, func(r *crossingRig, sides [2]side) {
		for _, flags := range []string{"", "S"} {
			c := r.connect(sides)
			r.wantFast(c, ">"+flags, true)
			for from := range sides {
				// The receiver of a packet complains to its sender.
				sent, received := c.packets(from, flags, 100, 0)
				sent.ttl = received.ttl
				want := errorAbout(sent, sides[from].other, sides[from].self, unreachable)
				ip := &layers.IPv4{}
				must(r.t, ip.DecodeFromBytes(want[ethernetSize:], nil))
				ip.TTL--
				want = append(want[:ethernetSize:ethernetSize], serialize(ip, gopacket.Payload(ip.Payload))...)
				r.pass(sides[from^1], errorAbout(received, sides[from^1].self, sides[from^1].other, unreachable), want)
			}
		}
	})
}

func TestAPortBehindTheRouterGetsItsHints(t *testing.T) {
	r := newCrossingRig(t)
	crossings := r.crossings()
	r.paveCrossing(crossings["to a floating IP"])
	inbound, outbound := r.connect(crossings["to a floating IP"]), r.connect(crossings["from a floating IP"])
	r.wantFast(inbound, ">", true)
	r.wantFast(outbound, ">", true)
	_, original := inbound.packets(0, "", 0, 0)
	sent, _ := outbound.packets(0, "", 0, 0)
	_, reply := outbound.packets(1, "", 0, 0)
	_, unknown := r.connect(inbound.sides).packets(0, "", 0, 0)
	for want, frame := range map[fate][]byte{
		asOriginal: original.bytes(), asReply: reply.bytes(), unhinted: unknown.bytes(), asRelated: errorAbout(sent, redGateway, vm1, 3),
	} {
		if got := r.hintBehindRouter(frame); got != want {
			t.Errorf("the frame was %s, want %s:\n%x", got, want, frame)
		}
	}
	// Another network has the same MAC and addresses.
	if got := r.hintBehindRouter(reply.with(func(p *packet) { p.from.mac = blueGateway.mac }).bytes()); got != unhinted {
		t.Errorf("on the other network, the reply was %s", got)
	}
}

// An entry that was handed over knows no sequence numbers, so conntrack would believe any RST or FIN.
func TestAStrayIsKeptFromThePortsEntryOfARoutedConnection(t *testing.T) {
	r := newCrossingRig(t)
	sides := r.crossings()["to a floating IP"]
	r.paveCrossing(sides)
	c := r.connect(sides)
	r.wantFast(c, ">S <SA >A", true)
	r.age(2 * time.Second)
	must(t, r.Round(0))
	r.round()
	const far = 1 << 30
	for _, segment := range []struct {
		from     int
		flags    string
		seq, ack uint32
		want     fate
	}{
		{1, "R", 456, 0, asInvalid}, {1, "R", far, 0, asReply}, {1, "FA", far, 101, asReply},
		{0, "R", 56, 0, asInvalid}, {0, "R", far, 0, asOriginal}, {0, "FA", far, 501, asOriginal},
		{1, "A", 501, 101, unhinted},
	} {
		in, out := c.packets(segment.from, segment.flags, segment.seq, segment.ack)
		var got fate
		if segment.from == 0 {
			got = r.hintBehindRouter(out.bytes())
		} else {
			got = r.sendBy(r.doorAt(sides[1]), in.bytes())
		}
		if got != segment.want {
			t.Errorf("%+v was %s", segment, got)
		}
	}
}

func TestTheRulesOfBothEndsOfARoutedPathCount(t *testing.T) {
	r := newCrossingRig(t)
	oneNetwork := [2]side{{vm2, endpoint{redGateway.mac, vm1.ip}, r.red2}, {vm1, endpoint{redGateway.mac, vm2.ip}, r.red1}}
	r.shell("sysctl net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.qr-red.send_redirects=0")
	for _, sides := range [][2]side{r.crossings()["between subnets"], oneNetwork} {
		setRules := func(client, server policy.Port) {
			for i, rules := range []policy.Port{client, server} {
				r.network = map[bool]*maps.Network{true: &r.blue, false: &r.red}[sides[i].device == r.blue2]
				r.setRules(sides[i].self, rules, nil)
			}
			r.paveCrossing(sides)
		}
		setRules(onlyOut, onlyIn)
		c := r.connect(sides)
		r.wantFast(c, "> <", true)
		r.wantFast(r.connect(sides), "<", false)
		for _, rules := range [][2]policy.Port{{onlyIn, onlyIn}, {onlyOut, onlyOut}} {
			setRules(onlyOut, onlyIn)
			there, back := r.connect(sides), r.connect(sides)
			r.wantFast(there, ">", true)
			r.wantFast(back, ">", true)
			setRules(rules[0], rules[1])
			r.wantFast(there, ">", false)
			r.wantFast(back, "<", false)
			r.wantFast(r.connect(sides), ">", false)
		}
	}
}

func TestWhatDoesNotOpenThroughARouter(t *testing.T) {
	ofOnePath := []string{"the gateway without NAT", "a link-local address"}
	for name, change := range map[string]func(*crossingRig, *[2]side){
		"the gateway without NAT": func(r *crossingRig, sides *[2]side) {
			r.routerRig.router.Gateway.SNAT, r.routerRig.router.FloatingIPs = false, nil
			sides[0].self, sides[0].device, sides[1].other.ip = vm2, r.red2, vm2.ip
		},
		"a link-local address": func(_ *crossingRig, sides *[2]side) {
			sides[0].other.ip = netip.MustParseAddr("169.254.0.7")
			sides[1].self.ip = sides[0].other.ip
		},
		"floating IPs without SNAT": func(r *crossingRig, _ *[2]side) { r.routerRig.router.Gateway.SNAT = false },
		"a forwarding to a floating IP's address": func(r *crossingRig, _ *[2]side) {
			forwarding := model.FloatingIP{Address: netip.MustParseAddr("203.0.113.23"), Forwardings: []model.PortForwarding{{InternalIP: vm1.ip}}}
			r.routerRig.router.FloatingIPs = append(r.routerRig.router.FloatingIPs, forwarding)
		},
		"selective rules":    func(r *crossingRig, _ *[2]side) { r.selective = true },
		"two address scopes": func(r *crossingRig, _ *[2]side) { r.routerRig.router.Gateway.ScopeIPv4 = "outside" },
		"a gateway without hooks": func(r *crossingRig, _ *[2]side) {
			r.shell("ip link set qg-public down; ip link set qg-public name other; ip link set other up")
			r.shell(fmt.Sprintf(`ip route add default via %[1]s; ip neigh replace %[1]s lladdr %[2]s dev other
				iptables -t nat -A POSTROUTING -s %[3]s -j SNAT --to-source %[4]s`, upstream.ip, upstream.mac, vm1.ip, floating1))
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newCrossingRig(t)
			sides := r.crossings()["from a floating IP"]
			r.paveCrossing(sides)
			r.wantFast(r.connect(sides), exchange, true)
			change(r, &sides)
			r.update()
			r.paveCrossing(sides)
			r.wantFast(r.connect(sides), exchange, false)
			if reason := r.routerRig.routers.NotOpening("router"); (reason == nil) != slices.Contains(ofOnePath, name) {
				t.Errorf("the reason is %v", reason)
			}
		})
	}
}

func TestARoutedPathNeedsBothAgentsAndIsRenewedByANewConnection(t *testing.T) {
	r := newCrossingRig(t)
	sides := r.crossings()["to a floating IP"]
	r.paveCrossing(sides)
	syn, _ := r.connect(sides).packets(0, "S", 100, 0)
	if r.withoutL3Agent(); r.receive(r.nic, syn.bytes()) != nil {
		t.Error("a connection has opened while the L3 agent is silent")
	}

	c := r.connect(sides)
	r.wantFast(c, ">", true)
	r.eachFlow(func(flow *bpf.ShuntFlow) { flow.RenewalMargin = 1 << 31 })
	r.wantFast(c, "< >", true)
	r.wantFast(r.connect(sides), ">", false)
	r.paveCrossing(sides)
	r.wantFast(r.connect(sides), exchange, true)
}

// The stock agent gives a floating IP's connections random ports, and they keep those after a takeover.
func TestAFlowThatTheRouterTranslatesOtherwiseDoesNotOpen(t *testing.T) {
	r := newCrossingRig(t)
	outside := r.crossings()["to another node's floating IP"]
	c := r.connect([2]side{outside[1], outside[0]})
	const otherPort = 1234
	r.shell(fmt.Sprintf("iptables -t nat -I POSTROUTING -p udp --sport %d -j SNAT --to-source %s:%d", c.port, floating2, otherPort))
	exchange := func() {
		t.Helper()
		in, out := c.packets(0, "", 0, 0)
		answer, delivered := c.packets(1, "", 0, 0)
		out.fromPort, answer.port = otherPort, otherPort
		r.pass(c.sides[0], in.bytes(), out.bytes())
		r.pass(c.sides[1], answer.bytes(), delivered.bytes())
	}
	exchange()
	r.update()
	r.paveCrossing(c.sides)
	r.wantFast(r.connect(c.sides), "> <", true)
	// Each packet keeps the flow from opening for a while longer.
	for range 3 {
		exchange()
		r.age(testTimeouts.UDPStream / 2)
	}

	// Nor are the answers to a packet for the fixed address translated.
	direct := r.connect(outside)
	direct.sides[0].other.ip = remote.ip
	r.wantFast(direct, "> <", false)
}

func TestNoConnectionOpensOnAPortThatTheRouterHasGivenAnother(t *testing.T) {
	r := newCrossingRig(t)
	sides := r.crossings()["from a floating IP"]
	old, clashing := r.connect(sides), r.connect(sides)
	r.shell(fmt.Sprintf("iptables -t nat -I POSTROUTING -p tcp --sport %d -j SNAT --to-source %s:%d", old.port, floating1, clashing.port))
	in, out := old.packets(0, "S", 100, 0)
	out.fromPort = clashing.port
	r.pass(sides[0], in.bytes(), out.bytes())
	r.update()
	r.paveCrossing(sides)
	for range 2 {
		syn, _ := clashing.packets(0, "S", 100, 0)
		r.wantFast(r.connect(sides), exchange, true)
		if r.receive(r.red1, syn.bytes()) != nil {
			t.Fatal("the connection has opened")
		}
		// The old connection outlasts its stamp.
		r.age(2 * testTimeouts.UDPStream)
		r.routerRig.routers.open.routers["router"].importedAt = time.Time{}
		r.round()
	}
}

func TestRoutedConnectionsWhoseNamespaceIsOutOfSight(t *testing.T) {
	r := newCrossingRig(t)
	sides := r.crossings()["to a floating IP"]
	r.paveCrossing(sides)
	c := r.connect(sides)
	r.wantFast(c, exchange, true)
	inTable := func() bool {
		return slices.ContainsFunc(r.entries(), func(c maps.Opened) bool { return maps.IsRouterZone(c.Zone) })
	}

	must(t, unix.Mount("tmpfs", netns.Dir, "tmpfs", 0, ""))
	if err := HandOverAll(r.withoutL3Agent()); !errors.Is(err, errInRouters) || !inTable() {
		t.Errorf("a hand-over has returned %v, and left %+v", err, r.entries())
	}
	if _, err := r.fastPath.Reset(); err != nil {
		t.Errorf("the L2 agent cannot start: %v", err)
	}
	// The router is about to change, so no later round may write the connection.
	if err := r.routerRig.routers.Suspend("router"); err == nil || inTable() {
		t.Errorf("a suspension has returned %v, and left %+v", err, r.entries())
	}
	must(t, unix.Unmount(netns.Dir, 0))
	r.round()
	if entries := r.inRouterTable(c); entries != nil {
		t.Errorf("the router has %+v", entries)
	}
}

func TestASuspendedRouterGetsItsConnections(t *testing.T) {
	r := newCrossingRig(t)
	sides := r.crossings()["to a floating IP"]
	routers, id := r.routerRig.routers, r.routerRig.router.ID
	for _, end := range []func() error{
		func() error { return routers.Suspend(id) },
		func() error { return routers.Remove(id) },
		func() error {
			closeErr := routers.Close()
			_, err := routers.Refresh()
			return errors.Join(closeErr, err)
		},
	} {
		r.paveCrossing(sides)
		c := r.connect(sides)
		r.wantFast(c, exchange, true)
		must(t, end())
		r.wantInRouter(c, conntrack.Established)
		if slices.ContainsFunc(r.entries(), func(c maps.Opened) bool { return maps.IsRouterZone(c.Zone) }) {
			t.Fatalf("the table still has %+v", r.entries())
		}
		r.update()
	}
}

func TestHooksThatWereRemovedFromARouterComeBack(t *testing.T) {
	r := newCrossingRig(t)
	sides := r.crossings()["to a floating IP"]
	for _, notice := range []func(){
		func() { must(t, r.routerRig.routers.CheckHooks("router")) },
		func() { r.moveSwitch(On) }, // The end of a detach that no round has seen.
	} {
		r.moveSwitch(On)
		r.round()
		must(t, detachFromRouters(r.settings.PinPath))
		notice()
		r.round()
		r.paveCrossing(sides)
		fast := r.play(r.connect(sides), ">S <SA", func(i int) { r.moveSwitch([]Mode{On, Off}[i]) })
		if !slices.Equal(fast, []bool{true, false}) {
			t.Errorf("these were forwarded: %v", fast)
		}
	}
}

func TestConnectionsOpenThroughADistributedRouter(t *testing.T) {
	r := newCrossingRig(t)
	_, err := r.sw.SetDVRMACs(&model.DVRMACs{Local: ownDVRMAC, Remote: []model.MAC{peerDVRMAC}})
	must(t, err)
	leg := r.red.Ports[len(r.red.Ports)-1]
	leg.Owner, leg.Subnets = model.OwnerDistributedInterface, []model.PortSubnet{{Prefix: netip.MustParsePrefix("10.0.0.0/24"), Gateway: true}}
	r.write(r.red)
	r.routerRig.router.Distributed = true
	r.filterInterfaces(nil) // They do not see what stays inside.
	r.update()

	// The two directions take different routers, so each is a crossing of its own.
	client := side{vm1, endpoint{redGateway.mac, blueRemote.ip}, r.red1}
	there := crossing{sides: [2]side{client, {blueRemote, endpoint{ownDVRMAC, vm1.ip}, 0}}}
	send := func(from int, port uint16, flags string, seq, ack uint32) bool {
		t.Helper()
		there.port = port
		in, out := there.packets(from, flags, seq, ack)
		sender, output, sent := client, r.uplink, out.through(tunnel{from: here, to: peer, vni: blueVNI})
		if from == 1 {
			in, sender, output, sent = out.with(func(p *packet) { p.from.mac = peerDVRMAC }), side{}, r.red1, out
		}
		r.OpenFor(9 * time.Second)
		grant(&r.opening.RoutedUntil, 9*time.Second)
		if !r.doorAt(sender).forwards(t, in.bytes()) {
			r.sent(output, sent)
			return false
		}
		return true
	}
	if send(0, 1000, "A", 1, 1) || send(0, 1001, "S", 100, 0) {
		t.Fatal("a connection has opened before an answer was heard")
	}
	send(1, 1000, "A", 1, 1)
	if !send(0, 1002, "S", 100, 0) || !send(1, 1002, "SA", 500, 101) || !send(0, 1002, "A", 101, 501) || !send(1, 1002, "A", 501, 101) {
		t.Fatalf("the connection was not forwarded; the table has %+v", r.entries())
	}
	if c := r.wantState(maps.Established); c.Zone != redZone {
		t.Errorf("the table has %+v", c)
	}

	r.policy.Excluded = []policy.Match{{Protocol: model.UDP}}
	r.update()
	if send(0, 1003, "A", 1, 1); !send(0, 1003, "A", 1, 1) || send(0, 1004, "S", 100, 0) {
		t.Error("beside an exclusion, want leases and no opening")
	}
}

func TestOperatorsSeeRoutedConnections(t *testing.T) {
	r := newCrossingRig(t)
	sides := r.crossings()["to a floating IP"]
	r.paveCrossing(sides)
	c := crossing{sides: sides, port: 40000}
	in, out := c.packets(0, "", 0, 0)
	inspector := r.inspect()
	explains := func(want maps.Admission) {
		t.Helper()
		got, err := inspector.Explain(probeOf(maps.Place{Ifindex: r.nic}, in, maps.Place{Ifindex: r.red1}))
		if must(t, err); got.Admission != want || !got.PathLeased {
			t.Errorf("got %+v, want admission %d", got, want)
		}
	}
	r.filterInterfaces(nil)
	r.update()
	r.paveCrossing(sides)
	explains(maps.Filtered)
	r.filterInterfaces(everything)
	r.update()
	r.paveCrossing(sides)
	explains(maps.Opens)
	r.wantFast(c, "> < >", true)
	explains(maps.Follows)

	flows, err := inspector.Flows()
	must(t, err)
	flows = slices.DeleteFunc(flows, func(f maps.Flow) bool { return f.Connection == nil })
	i := slices.IndexFunc(flows, func(f maps.Flow) bool { return !f.Reply })
	if len(flows) != 2 || i < 0 || flows[i].Packets != 2 || flows[i].Destination != in.tuple().Destination ||
		flows[i].NewDestination != out.tuple().Destination || flows[i].Output.Ifindex != r.red1 {
		t.Errorf("got %+v", flows)
	}
}
