//go:build e2e

package traffic_test

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/mdlayher/packet"
	"github.com/vishvananda/netlink"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

var (
	equalSeed   = flag.Uint64("equal.seed", 1, "the first seed of TestFastPathEqualsSlowPath; even ones have an IPv6 underlay")
	equalSeeds  = flag.Uint64("equal.seeds", 1, "how many seeds it tries, each in a lab of its own")
	equalRounds = flag.Int("equal.rounds", 1, "how often it opens connections and changes the policy under them")
)

// Every packet is sent twice, with the fast path on and with it off. The same frames must then be seen in every VM,
// in the outside, on the underlay and on the physical network.
func TestFastPathEqualsSlowPath(t *testing.T) {
	for seed := *equalSeed; seed < *equalSeed+*equalSeeds; seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			d := newDuel(t, newSite(seed))
			for range *equalRounds {
				if d.round(); t.Failed() {
					return
				}
			}
		})
	}
}

// A duel sets the two paths against each other on a site.
type duel struct {
	cloud
	site               *site
	watch              *watch
	hosts              map[string]*lookout
	underlay, physical *lookout
	// routerMACs are by network.
	routerMACs map[string]model.MAC
	knownMACs  map[model.MAC]bool
	lastNumber uint16
}

// A direction is one of a connection's two.
type direction struct {
	name     string
	from, to *lookout
	tcp      bool
	dscp     int
	// sequence and acknowledged stay as the handshake left them, so every segment is a retransmission.
	sequence, acknowledged uint32
	source, destination    identity
	ports                  [2]uint16

	// nodes is how often a packet enters a node, and mtu the least on its way.
	nodes uint64
	mtu   int
	// wires says on which network frames for a MAC are on their way to it.
	wires map[model.MAC]*lookout

	// sample is a sound packet, and tunnelled the same on the underlay, if it goes there.
	sample    anatomy
	tunnelled *anatomy
	oddities  []oddity
}

// A dialogue is a connection's directions: from the client, and back.
type dialogue [2]*direction

func newDuel(t *testing.T, s *site) *duel {
	text := s.nextRound()
	d := &duel{
		cloud: cloud{labtest.NewCluster(t, text, s.options())}, site: s,
		watch: &watch{seen: map[uint16][]sighting{}, news: make(chan struct{}, 1)},
		hosts: map[string]*lookout{}, routerMACs: map[string]model.MAC{}, knownMACs: map[model.MAC]bool{},
	}
	t.Cleanup(func() {
		if text, err := d.Topology.Marshal(); t.Failed() && err == nil {
			t.Logf("the topology of round %d:\n%s", s.round, text)
		}
	})
	d.Must(d.Outside.AddAddress(lab.GuestNIC, siteOutsideIPv6))
	d.addHost("outside", d.Outside)
	for _, vm := range s.vms {
		ns := d.VM(vm.name).Namespace
		link, err := ns.Link(lab.GuestNIC)
		d.Must(err)
		d.Must(ns.Netlink.LinkSetMTU(link, 2000)) // A guest is free to exceed its network's.
		d.addHost(vm.name, ns)
	}
	d.underlay, d.physical = d.wiretap(lab.UnderlayNIC), d.wiretap(lab.ExternalNIC)

	router := d.Topology.Desired(d.Topology.Router("r1"))
	for _, port := range append(router.Interfaces, router.Gateway.RouterPort) {
		d.routerMACs[string(port.Network)], d.knownMACs[port.MAC] = port.MAC, true
	}
	// What the router does must not depend on the clock: it reports every error, and keeps the ports that it has drawn.
	ns, err := d.Members[s.routerNode-1].OpenNamespace("qrouter-r1")
	d.Must(err)
	for key, value := range map[string]string{
		"ipv4/icmp_ratemask": "0", "ipv6/icmp/ratemask": "\n",
		"netfilter/nf_conntrack_udp_timeout": "3600", "netfilter/nf_conntrack_udp_timeout_stream": "3600",
		"netfilter/nf_conntrack_generic_timeout": "3600",
	} {
		d.Must(ns.Sysctl("net/"+key, value))
	}
	d.Must(d.AwaitFastPath(d.Deadline(), true))
	return d
}

// addHost takes a host's routes away, so that its kernel answers nothing but ARP and neighbour discovery.
func (d *duel) addHost(name string, ns *lab.Namespace) {
	d.Must(ns.Sysctl("net/ipv6/conf/"+lab.GuestNIC+"/accept_ra", "0"))
	link, err := ns.Link(lab.GuestNIC)
	d.Must(err)
	routes, err := ns.Netlink.RouteList(link, netlink.FAMILY_ALL)
	d.Must(err)
	for _, route := range routes {
		d.Must(ns.Netlink.RouteDel(&route))
	}
	conn, err := ns.ListenFrames(lab.GuestNIC)
	d.Must(err)
	mac := model.MAC(link.Attrs().HardwareAddr)
	d.hosts[name], d.knownMACs[mac] = d.watch.add(d.cloud, name, mac, conn), true
}

func (d *duel) wiretap(network string) *lookout {
	conn, err := d.Wiretap(network)
	d.Must(err)
	return d.watch.add(d.cloud, network, model.MAC{}, conn)
}

func (d *duel) round() {
	var dialogues []dialogue
	var oddities int
	for _, plan := range d.site.itineraries() {
		dialogue := d.openDialogue(plan)
		if plan.tcp && plan.isTranslated() && d.Datapath == model.KernelDatapath {
			dialogue = d.boundDialogue(plan)
		}
		for _, way := range dialogue {
			way.oddities = d.odditiesOf(way)
			oddities += len(way.oddities)
		}
		dialogues = append(dialogues, dialogue)
	}
	hits := d.hits()
	// OVS may treat a packet otherwise the first time, as when it has yet to learn a MAC.
	d.FastPath("off")
	first, _ := d.playAndListen(dialogues, d.playUnderLeases, false, firstQuiet)
	d.FastPath("on")
	frames := d.compare(dialogues, d.playUnderLeases, first)
	d.Logf("round %d: %d variants of %d connections' packets came to %d frames, with %d hits", d.site.round, oddities, len(dialogues), frames, d.hits()-hits)
	if d.Failed() {
		return
	}

	d.priorityTags(dialogues)
	d.changePolicy(dialogues)
	for _, dialogue := range dialogues {
		for _, way := range dialogue {
			sound := d.packet(way, 64)
			way.oddities = []oddity{{name: "a sound packet after a change", number: sound.number(), from: way.from, frames: [][]byte{sound.frame}}}
		}
	}
	d.compare(dialogues, d.playInTurn, nil)
}

func (d *duel) nextNumber() uint16 {
	d.lastNumber = d.lastNumber%0xffff + 1
	d.watch.take(d.lastNumber)
	return d.lastNumber
}

// packet returns a sound one with a new number.
func (d *duel) packet(way *direction, size int) anatomy { return d.segment(way, size, false, true) }

func (d *duel) segment(way *direction, size int, syn, ack bool) anatomy {
	number, payload := d.nextNumber(), make([]byte, size)
	for i := range payload {
		payload[i] = byte(i*7) + byte(number)
	}
	protocol := layers.IPProtocolUDP
	var transport gopacket.SerializableLayer = &layers.UDP{SrcPort: layers.UDPPort(way.ports[0]), DstPort: layers.UDPPort(way.ports[1])}
	if way.tcp {
		tcp := &layers.TCP{
			SrcPort: layers.TCPPort(way.ports[0]), DstPort: layers.TCPPort(way.ports[1]),
			Seq: way.sequence, Ack: way.acknowledged, SYN: syn, ACK: ack, Window: 60000,
		}
		if protocol, transport = layers.IPProtocolTCP, tcp; syn {
			tcp.Seq--
		}
	}
	a, _ := dissect(d.ipFrame(way.source, way.destination, protocol, transport, gopacket.Payload(payload)))
	a.setNumber(number)
	a.setTOS(0xff, way.dscp<<2)
	if *a.ttlField() = 64; !a.ipv6 {
		a.ip()[6] = 0x40 // Don't fragment.
	}
	a.sumHeader()
	return a
}

func (d *duel) transmit(from *lookout, frame []byte) error {
	_, err := from.conn.WriteTo(frame, &packet.Addr{HardwareAddr: net.HardwareAddr(frame[:6])})
	return err
}

// deliver sends a packet until it arrives, and returns where it was seen.
func (d *duel) deliver(way *direction, a anatomy) []sighting {
	d.Helper()
	for limit := 20 * time.Millisecond; limit < labtest.Patience/2; limit *= 2 {
		d.Must(d.transmit(way.from, a.frame))
		if route, arrived := d.watch.arrival(a.number(), way.to, limit); arrived {
			return route
		}
	}
	d.Fatalf("%s: this does not arrive: %x", way.name, a.frame)
	return nil
}

func (d *duel) address(name string, ipv6 bool) netip.Addr {
	switch {
	case name == "outside" && ipv6:
		return siteOutsideIPv6.Addr()
	case name == "outside":
		return lab.OutsideAddress.Addr()
	case ipv6:
		return d.VM(name).IPv6()
	}
	return d.VM(name).IPv4()
}

// path returns a direction with all that the topology says about it.
func (d *duel) path(plan itinerary, from, to string) *direction {
	a, b := d.site.vm(from), d.site.vm(to)
	way := &direction{
		name: fmt.Sprintf("%s, from %s to %s (TCP: %t, IPv6: %t)", plan.kind, from, to, plan.tcp, plan.ipv6),
		from: d.hosts[from], to: d.hosts[to], tcp: plan.tcp, dscp: d.site.random.IntN(2) * d.site.random.IntN(64),
		nodes: 1, mtu: 1500, wires: map[model.MAC]*lookout{},
	}
	leg := func(vm siteVM, otherNode int, otherMAC model.MAC) {
		network, wire := d.Topology.Network(vm.network), d.physical
		if way.mtu = min(way.mtu, network.EffectiveMTU()); network.Type.Tunnelled() {
			wire = d.underlay
		}
		if vm.node != otherNode {
			way.wires[d.hosts[vm.name].mac], way.wires[otherMAC] = wire, wire
		}
		if vm.node != otherNode && vm.name != "outside" {
			way.nodes++
		}
	}
	if a.network == b.network {
		leg(a, b.node, way.to.mac)
	} else {
		leg(a, d.site.routerNode, d.routerMACs[a.network])
		leg(b, d.site.routerNode, d.routerMACs[b.network])
	}
	return way
}

// openDialogue makes a handshake. The server answers to whatever addresses and ports it has been shown.
func (d *duel) openDialogue(plan itinerary) dialogue {
	out, back := d.path(plan, plan.client, plan.server), d.path(plan, plan.server, plan.client)
	out.sequence, out.acknowledged = d.site.random.Uint32(), d.site.random.Uint32()
	back.sequence, back.acknowledged = out.acknowledged, out.sequence

	dialled := plan.via
	if !dialled.IsValid() {
		dialled = netip.AddrPortFrom(d.address(plan.server, plan.ipv6), d.site.servicePort())
	}
	out.source, out.destination = identity{out.from.mac, d.address(plan.client, plan.ipv6)}, identity{out.to.mac, dialled.Addr()}
	if network := d.site.vm(plan.client).network; network != d.site.vm(plan.server).network {
		out.destination.mac = d.routerMACs[network]
	}
	out.ports = [2]uint16{plan.clientPort, dialled.Port()}

	route := d.deliver(out, d.segment(out, 0, true, false))
	shown := route[len(route)-1]
	back.destination, back.source = shown.ends()
	back.ports = [2]uint16{uint16(word(shown.transport()[2:])), uint16(word(shown.transport()))}
	d.deliver(back, d.segment(back, 0, true, true))

	for _, way := range (dialogue{out, back}) {
		way.sample = d.packet(way, 64)
		if !slices.Contains(slices.Collect(maps.Values(way.wires)), d.underlay) {
			d.deliver(way, way.sample)
			continue
		}
		// The underlay's lookout may be behind the receiver's.
		d.Await(func() error {
			for _, seen := range d.deliver(way, way.sample) {
				if seen.at == d.underlay && !d.isFloodedCopy(way, seen) {
					way.tunnelled = &seen.anatomy
					return nil
				}
			}
			return fmt.Errorf("%s: nothing crosses the underlay", way.name)
		})
	}
	return dialogue{out, back}
}

// boundDialogue follows one that has earned the paths of its itinerary. Its handshake opens on the router's node.
func (d *duel) boundDialogue(plan itinerary) (bound dialogue) {
	opened := func() uint64 { return d.Status(d.Members[d.site.routerNode-1]).FastPath.Opening.Opened }
	d.Await(func() error {
		plan.clientPort += uint16(*equalRounds)
		before := opened()
		if bound = d.openDialogue(plan); opened() == before {
			return fmt.Errorf("%s has not opened", bound[0].name)
		}
		return nil
	})
	return bound
}

// isFloodedCopy says whether a frame was seen off the way to its destination. The fast path repeats no such copy.
func (d *duel) isFloodedCopy(way *direction, seen sighting) bool {
	mac := seen.tenants().destinationMAC()
	return d.knownMACs[mac] && seen.at.mac != mac && way.wires[mac] != seen.at
}

// hitsOnEveryNode sends oddities and then a sound packet, and checks that all which are fit to hit have done so.
func (d *duel) hitsOnEveryNode(way *direction, oddities []oddity) error {
	before, packets := d.hits(), uint64(0)
	d.sendPaced(way, oddities)
	d.deliver(way, d.packet(way, 64))
	for _, o := range oddities {
		if o.fit {
			packets += uint64(len(o.frames))
		}
	}
	// Among several, the last packet makes up for a renewal.
	if hits := d.hits() - before; hits < max(packets, 1)*way.nodes {
		return fmt.Errorf("%s: %d hits for %d packets on %d nodes; node1 has %+v", way.name, hits, packets+1, way.nodes, d.lastStatus())
	}
	return nil
}

func (d *duel) awaitLease(way *direction) {
	d.deliver(way, d.packet(way, 64))
	d.Await(func() error { return d.hitsOnEveryNode(way, nil) })
}

// sendPaced sends no more at once than the userspace datapath's queues hold. An oversize frame goes alone: that
// datapath sorts a batch by flow, and drops the rest of it when a device refuses a frame.
//
// A sound packet goes first. If a malformed one were the first to miss the kernel datapath's cache, ovs-vswitchd would
// file what it makes of that under the connection's key, for all packets until it next revalidates.
func (d *duel) sendPaced(way *direction, oddities []oddity) {
	const burst = 24
	d.deliver(way, d.packet(way, 64).keptSlow())
	for len(oddities) > 0 {
		size := min(burst, len(oddities))
		if i := slices.IndexFunc(oddities[:size], func(o oddity) bool { return len(o.frames[0]) > ethernetSize+way.mtu }); i >= 0 {
			size = max(i, 1)
		}
		d.sendOddities(way, oddities[:size])
		d.deliver(way, d.packet(way, 64).keptSlow())
		oddities = oddities[size:]
	}
}

func (d *duel) sendOddities(way *direction, oddities []oddity) {
	for _, oddity := range oddities {
		for _, frame := range oddity.frames {
			if err := d.transmit(oddity.from, frame); err != nil {
				d.Fatalf("%s: %s: %v", way.name, oddity.name, err)
			}
		}
	}
}

// A duelPlay sends the dialogues' oddities. It returns the directions in which the play does not count, and why.
type duelPlay func(dialogues []dialogue, fast bool, quiet time.Duration) (void map[*direction]error)

// playUnderLeases sends a direction's oddities once it holds its leases. Those that are fit to hit must then do so.
func (d *duel) playUnderLeases(dialogues []dialogue, fast bool, _ time.Duration) map[*direction]error {
	void := map[*direction]error{}
	for _, dialogue := range dialogues {
		for _, way := range dialogue {
			if !fast {
				d.sendPaced(way, way.oddities)
				continue
			}
			d.awaitLease(way)
			void[way] = d.hitsOnEveryNode(way, way.oddities)
		}
	}
	return void
}

// playInTurn has the clients speak first, since a reply's fate can depend on that.
func (d *duel) playInTurn(dialogues []dialogue, _ bool, quiet time.Duration) map[*direction]error {
	for turn := range 2 {
		for _, dialogue := range dialogues {
			d.sendOddities(dialogue[turn], dialogue[turn].oddities)
		}
		d.watch.settle(quiet)
	}
	return nil
}

// changePolicy applies the next round's policy while all directions hold leases and keep renewing them.
func (d *duel) changePolicy(dialogues []dialogue) {
	var ways []*direction
	for _, dialogue := range dialogues {
		ways = append(ways, dialogue[:]...)
	}
	for _, way := range ways {
		d.awaitLease(way)
	}
	ctx, stop := context.WithCancel(d.Deadline())
	var sending sync.WaitGroup
	defer sending.Wait()
	defer stop()
	sending.Go(func() {
		for i, pace := 0, time.Tick(25*time.Millisecond); ctx.Err() == nil; i++ {
			if way := ways[i%len(ways)]; d.transmit(way.from, way.sample.frame) != nil {
				d.Errorf("%s: cannot send", way.name)
			}
			<-pace
		}
	})
	next, err := topology.Parse("the next round", []byte(d.site.nextRound()))
	d.Must(err)
	d.Must(d.Apply(d.Deadline(), next))
}

// An echo is what came of one oddity: how often each frame was seen, as text that begins with the place. A frame that
// the other path need not repeat has a count of zero.
type echo map[string]int

func (e echo) equal(other echo) bool {
	for _, frames := range []echo{e, other} {
		for frame := range frames {
			if e[frame] != other[frame] {
				return false
			}
		}
	}
	return true
}

func (e echo) String() string {
	var text strings.Builder
	for _, frame := range slices.Sorted(maps.Keys(e)) {
		fmt.Fprintf(&text, "\n  %d at %.360s", e[frame], frame)
	}
	return text.String()
}

func (d *duel) describe(o oddity, seen sighting) string {
	if seen.at != d.underlay {
		return fmt.Sprintf("%s: %x", seen.at.name, seen.withoutFreedoms().frame)
	}
	// The kernel takes the outer port from a hash. That covers the flow label, which here is new in every packet,
	// and an odd packet may bring it along from another node, since the lab's nodes share a kernel.
	anyPort := d.Datapath == model.KernelDatapath && (seen.tenants().ipv6 || !o.fit)
	return fmt.Sprintf("%s: %x", seen.at.name, seen.tunnelWithoutFreedoms(anyPort).frame)
}

// isTunnelsComplaint knows the ICMP errors that the kernel's VXLAN device returns, in the receiver's name, for some
// of the packets that are too big for it.
func isTunnelsComplaint(way *direction, seen sighting) bool {
	if !seen.isICMP() {
		return false
	}
	from, _ := seen.ends()
	return seen.at == way.from && from.ip == way.destination.ip
}

// echoOf collects what has been seen of an oddity.
//
// The fast path may forward a packet with a bad checksum that the slow path drops. It must then treat it as it does
// the sound one, and leave it bad. So such a frame is left out if it equals the sound one's but for its checksum, and
// a mended one counts as the sound one's double.
func (d *duel) echoOf(way *direction, o oddity) echo {
	sound, bad := echo{}, map[string]string{}
	for _, seen := range d.watch.take(o.number) {
		switch {
		case d.isFloodedCopy(way, seen), isTunnelsComplaint(way, seen):
		case o.badChecksum && !seen.tenants().keeps(anatomy.sumTransport):
			mended := sighting{seen.at, seen.clone()}
			mended.tenants().sumTransport()
			if seen.at == d.underlay && !seen.isGRE() && word(seen.checksumField()) != 0 && seen.keeps(anatomy.sumTransport) {
				mended.sumTransport()
			}
			bad[d.describe(o, seen)] = d.describe(o, mended)
		default:
			sound[d.describe(o, seen)]++
		}
	}
	for frame, mended := range bad {
		if sound[mended] == 0 {
			sound[frame] = 0
		}
	}
	return sound
}

const (
	// duelAttempts is how often a connection's oddities may be played before the paths have to agree.
	duelAttempts = 5
	// firstQuiet is the silence that ends a play at the first attempt.
	firstQuiet = 100 * time.Millisecond
)

// compare plays the dialogues' oddities on both paths, and returns the number of frames that they agree on.
//
// Nothing says when OVS has finished with a packet, and a busy one drops some. So a connection on which the paths
// differ is played again, with more labtest.Patience. That forgives only loss and delay: any frame that was ever seen with
// the fast path on must also have been seen with it off, here or earlier.
func (d *duel) compare(dialogues []dialogue, play duelPlay, earlier map[uint16]echo) (frames int) {
	slowFrames, fastFrames := map[string]bool{}, map[string]string{}
	for _, echo := range earlier {
		for frame := range echo {
			slowFrames[frame] = true
		}
	}
	var complaints []string
	for attempt, quiet := 0, firstQuiet; attempt < duelAttempts && len(dialogues) > 0; attempt, quiet = attempt+1, quiet*5/2 {
		if len(complaints) > 0 {
			d.Logf("playing %d connections again, first for %s", len(dialogues), complaints[0])
		}
		fast, void := d.playAndListen(dialogues, play, true, quiet)
		d.FastPath("off")
		slow, _ := d.playAndListen(dialogues, play, false, quiet)
		d.FastPath("on")

		complaints = nil
		dialogues = slices.DeleteFunc(slices.Clone(dialogues), func(dialogue dialogue) bool {
			before, agreed := len(complaints), 0
			for _, way := range dialogue {
				if void[way] != nil {
					complaints = append(complaints, void[way].Error())
				}
				for _, o := range way.oddities {
					report := fmt.Sprintf("%s: %s\nsent: %.180x\nfast:%s\nslow:%s", way.name, o.name, o.frames, fast[o.number], slow[o.number])
					for frame := range slow[o.number] {
						slowFrames[frame] = true
					}
					for frame := range fast[o.number] {
						fastFrames[frame] = report
					}
					if agreed += len(slow[o.number]); !fast[o.number].equal(slow[o.number]) {
						complaints = append(complaints, report)
					}
				}
			}
			if len(complaints) == before {
				frames += agreed
			}
			return len(complaints) == before
		})
	}
	for frame, report := range fastFrames {
		if !slowFrames[frame] {
			complaints = append(complaints, report)
		}
	}
	slices.Sort(complaints)
	for _, complaint := range slices.Compact(complaints) {
		d.Error(complaint)
	}
	return frames
}

// playAndListen returns the echoes by the oddities' numbers.
func (d *duel) playAndListen(dialogues []dialogue, play duelPlay, fast bool, quiet time.Duration) (map[uint16]echo, map[*direction]error) {
	hits := d.hits()
	void := play(dialogues, fast, quiet)
	d.watch.settle(quiet)
	if !fast && d.hits() != hits {
		d.Fatal("the fast path was hit while it was off")
	}
	echoes := map[uint16]echo{}
	for _, dialogue := range dialogues {
		for _, way := range dialogue {
			for _, o := range way.oddities {
				echoes[o.number] = d.echoOf(way, o)
			}
		}
	}
	return echoes, void
}
