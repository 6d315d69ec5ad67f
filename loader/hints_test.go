package loader

import (
	"encoding/binary"
	"slices"
	"testing"
	"time"

	"github.com/cilium/ebpf/asm"
	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

const ethernetSize = 14

// withExtension puts an extension header of 8 bytes into an IPv6 frame. It fills in the header's first byte.
func withExtension(frame []byte, kind layers.IPProtocol, header [8]byte) []byte {
	frame = slices.Clone(frame)
	ip := frame[ethernetSize:]
	header[0], ip[6] = ip[6], byte(kind)
	binary.BigEndian.PutUint16(ip[4:], binary.BigEndian.Uint16(ip[4:])+uint16(len(header)))
	return slices.Insert(frame, ethernetSize+40, header[:]...)
}

// fragment returns p as a fragment that others follow. A later one thus seems to have p's ports.
func fragment(p packet, id uint16, offset byte) []byte {
	if p.from.ip.Is6() {
		return withExtension(p.bytes(), layers.IPProtocolIPv6Fragment, [8]byte{3: offset<<3 | 1, 6: byte(id >> 8), 7: byte(id)})
	}
	p.edit = func(ip *layers.IPv4) {
		ip.Id, ip.Flags, ip.FragOffset = id, layers.IPv4MoreFragments, uint16(offset)
	}
	return p.bytes()
}

// errorAbout returns an ICMP message of the given type that quotes p.
func errorAbout(p packet, from, to endpoint, icmpType byte) []byte {
	stack, _ := packet{
		from: from, to: to,
		edit:  func(ip *layers.IPv4) { ip.Protocol = layers.IPProtocolICMPv4 },
		edit6: func(ip *layers.IPv6) { ip.NextHeader = layers.IPProtocolICMPv6 },
	}.headers()
	message := gopacket.Payload(append([]byte{icmpType, 7: 0}, p.bytes()[ethernetSize:]...))
	binary.BigEndian.PutUint16(message[2:], gopacket.FoldChecksum(gopacket.ComputeChecksum(message, 0)))
	return serialize(append(stack, message)...)
}

func (r *openingRig) wantFrame(frame []byte, want fate) {
	r.t.Helper()
	if got := r.sendBy(r.doorOf(model.MAC(frame[6:])), frame); got != want {
		r.t.Fatalf("the frame was %s, want %s:\n%x", got, want, frame)
	}
}

func forEachVersion(t *testing.T, p packet, test func(*openingRig, packet)) {
	t.Run("IPv4", func(t *testing.T) { test(newOpeningRig(t), p) })
	t.Run("IPv6", func(t *testing.T) { test(newOpeningRig(t), p.v6()) })
}

func TestOddPacketsOfAnOpenedConnectionGetHints(t *testing.T) {
	forEachVersion(t, datagram(vm1, remote), func(r *openingRig, p packet) {
		r.want(p, forwarded)
		r.want(p.with(func(p *packet) { p.size = tenantMTU }), asOriginal)
		// Nothing has earned a path for this DSCP.
		r.want(p.answer().with(func(p *packet) { p.tos = 46 << 2 }), asReply)
		transport := ethernetSize + 20
		if p.from.ip.Is6() {
			transport += 20
			r.wantFrame(withExtension(withExtension(p.answer().bytes(), layers.IPProtocolIPv6Destination, [8]byte{}), layers.IPProtocolIPv6HopByHop, [8]byte{}), asReply)
		} else {
			r.want(p.answer().with(func(p *packet) {
				p.edit = func(ip *layers.IPv4) { ip.Options = slices.Repeat([]layers.IPv4Option{{OptionType: 1}}, 4) }
			}), asReply)
		}

		// Conntrack would find these invalid.
		r.shakeHands(p)
		for _, length := range []byte{7, 33, 200} {
			frame := p.answer().bytes()
			frame[transport+5] = length
			r.wantFrame(frame, unhinted)
		}
		whole := p.answer().bytes()
		r.wantFrame(whole[:len(whole)-1], unhinted)
		if p.from.ip.Is4() {
			damaged := p.answer().bytes()
			damaged[ethernetSize+10]++
			r.wantFrame(damaged, unhinted)
		}
		if _, out := r.run(bpf.ShuntProgShuntPort, r.red1, append(p.bytes(), "trailer"...)); !slices.Equal(out, p.bytes()) {
			r.t.Errorf("a frame with a trailer became %x", out)
		}
		for _, words := range []byte{4, 15} {
			frame := p.answer().withTCP("A", 501, 101).bytes()
			frame[transport+12] = words << 4
			r.wantFrame(frame, unhinted)
		}
	})
}

func TestFragmentsHaveTheRoleOfTheFirst(t *testing.T) {
	forEachVersion(t, datagram(vm1, remote), func(r *openingRig, p packet) {
		answer, stranger := p.answer(), p.answer().with(func(p *packet) { p.port++ })
		r.want(p, forwarded)
		r.wantFrame(fragment(answer, 1, 0), asReply)
		r.wantFrame(fragment(stranger, 1, 5), asReply)
		r.wantFrame(fragment(p, 1, 0), asOriginal)

		// The first comes last, and completes the packet.
		r.wantFrame(fragment(answer, 2, 5), unhinted)
		r.wantFrame(fragment(answer, 2, 0), asReply)

		// Of two first fragments, neither lends the other its role.
		r.wantFrame(fragment(stranger, 3, 0), unhinted)
		r.wantFrame(fragment(answer, 3, 0), unhinted)
		r.wantFrame(fragment(answer, 3, 5), unhinted)
		r.wantFrame(fragment(stranger, 1, 0), unhinted)
		r.wantFrame(fragment(answer, 1, 5), unhinted)

		r.network = &r.blue
		r.wantFrame(fragment(answer, 2, 5), unhinted)

		// Conntrack gets a flow that begins in fragments.
		r.wantFrame(fragment(p, 4, 0), unhinted)
		r.want(p, unhinted)
	})
}

func TestAnErrorIsRelatedOnlyOnItsWayBack(t *testing.T) {
	forEachVersion(t, datagram(vm1, remote), func(r *openingRig, p packet) {
		errors, others, bystander := []byte{3, 11, 12}, []byte{0, 8, 35}, vm2
		if p.from.ip.Is6() {
			errors, others, bystander = []byte{1, 2, 3}, []byte{128, 135}, vm2.v6()
		}
		syn := p.withTCP("S", 100, 0)
		r.wantFrame(errorAbout(syn, p.to, p.from, errors[0]), unhinted)
		r.want(syn, forwarded)
		r.want(p, forwarded)
		for _, icmpType := range errors {
			r.wantFrame(errorAbout(syn, p.to, p.from, icmpType), asRelated)
			r.wantFrame(errorAbout(p.answer(), p.from, p.to, icmpType), asRelated)
			r.wantFrame(errorAbout(p, p.to, bystander, icmpType), unhinted)
			r.wantFrame(errorAbout(p, p.from, p.to, icmpType), unhinted)
		}
		for _, icmpType := range others {
			r.wantFrame(errorAbout(p, p.to, p.from, icmpType), unhinted)
		}
	})
}

func TestNoMarkFromElsewherePassesForAHint(t *testing.T) {
	r, out := newOpeningRig(t), datagram(vm1, remote)
	r.change(vm1, onlyOut)
	r.shakeHands(out)
	r.moveSwitch(Off)
	for _, r.mark = range []uint32{uint32(testHint), uint32(testHint) | 1, uint32(testHint) | 2, 0x4000, 1} {
		r.want(out.answer(), unhinted)
		r.want(datagram(vm2, vm1), unhinted)
		r.want(out.withTCP("A", 101, 501), asOriginal)
		r.want(out.answer().withTCP("A", 501, 101), asReply)
	}
}

func TestATagChoosesTheNetworkOfAHint(t *testing.T) {
	r, out := newOpeningRig(t), datagram(vm1, vm2)
	r.want(out, forwarded)
	r.red.Segment, r.red.Exit = model.Segment{Type: model.NetworkFlat}, r.attachment(r.nic, tenantMTU)
	r.blue.Segment, r.blue.Exit = model.Segment{Type: model.NetworkVLAN, ID: blueVLAN}, r.attachment(r.nic, tenantMTU)
	r.write(r.red)
	r.write(r.blue)
	port, answer := r.door(bpf.ShuntProgShuntPort, r.nic), out.answer().with(func(p *packet) { p.from.mac = remote.mac })
	// The protocols are in network byte order.
	const customer, service = 0x0081, 0xa888
	for _, c := range []struct {
		protocol, tag int32
		want          fate
	}{{customer, 0, asReply}, {customer, 3 << 13, asReply}, {customer, blueVLAN, unhinted}, {service, blueVLAN, unhinted}} {
		tagged := r.before(port.program, asm.Mov.Reg(asm.R1, asm.R6), asm.Mov.Imm(asm.R2, c.protocol), asm.Mov.Imm(asm.R3, c.tag), asm.FnSkbVlanPush.Call())
		if got := r.sendBy(door{tagged, r.nic}, answer.bytes()); got != c.want {
			t.Errorf("with the tag %#x of protocol %#x, the packet was %s", c.tag, c.protocol, got)
		}
	}
}

func TestOVSHasTheLastWordWhenOpeningStops(t *testing.T) {
	for name, stop := range map[string]func(*openingRig){
		"kill switch": func(r *openingRig) { r.moveSwitch(Off) },
		"silent agent": func(r *openingRig) {
			r.silent = true
			r.OpenFor(0)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r, out := newOpeningRig(t), datagram(vm1, remote)
			r.want(out.withTCP("S", 100, 0), forwarded)
			stop(r)
			r.want(out, unhinted)
			r.want(datagram(vm1, vm2).withTCP("S", 100, 0), unhinted)
			r.want(datagram(open, remote), unhinted)
			r.want(out.answer().withTCP("SA", 500, 101), asReply)
			// A lease of its own would hide the connection's packets from the table.
			for range 2 {
				if got := r.carry(out.withTCP("A", 101, 501)); got != asOriginal {
					t.Fatalf("the packet was %s", got)
				}
			}
			r.wantState(maps.Established)
		})
	}
}

func TestADormantTableLeavesNoStampsAndHasToBeReadAgain(t *testing.T) {
	r, in := newOpeningRig(t), datagram(remote, vm1)
	r.silent = true
	r.OpenFor(0)
	r.SetDormant(true)
	r.mark = uint32(testHint)
	r.carry(in)
	if r.send(in.answer()) != unhinted {
		t.Fatal("a mark from elsewhere has passed for a hint")
	}
	r.SetDormant(false)
	r.silent, r.mark = false, 0
	r.want(in.withTCP("S", 100, 0), unhinted)
	r.trust(redZone)
	r.want(in.answer(), forwarded)
}

func TestTheUplinkOpensAndServesConnections(t *testing.T) {
	r, in := newOpeningRig(t, withUplinkXDP), datagram(remote, vm1)
	must(t, r.sw.Release(r.slots[r.red1]))
	r.plugTap()
	r.change(vm1, onlyIn)
	r.OpenFor(9 * time.Second)
	// Only TC opens.
	r.wantNative(in, false)
	for _, p := range []packet{in, in, in.v6(), in.withTCP("S", 100, 0)} {
		if got := r.receive(r.uplink, p.through(fromPeer).bytes()); !slices.Equal(got, p.bytes()) {
			t.Fatalf("the uplink made %x of %v", got, p.tuple())
		}
		r.want(p, forwarded)
	}
	// The packet must not ask for the hand-over, however slow the machine.
	r.age(2 * time.Second)
	r.want(in, forwarded)
	r.wantNative(in, true)
	r.change(vm1, onlyOut)
	r.wantNative(in, false)
	if r.receive(r.uplink, in.through(fromPeer).bytes()) != nil {
		t.Fatal("the uplink forwarded a packet that no rule allows")
	}
}

func TestNoFloodOfFragmentsCostsAnOpenedFlowItsAnswer(t *testing.T) {
	r, p := newOpeningRig(t), datagram(vm1, remote)
	flooder := r.doorOf(vm2.mac)
	flood := fragment(datagram(vm2, remote).v6(), 0, 0)
	const batch, idAt = 1000, ethernetSize + 40 + 4
	sent := 0
	for ; r.sendBy(r.doorOf(vm1.mac), p.bytes()) == forwarded; p.fromPort = uint16(20000 + sent/batch) {
		if sent > 1<<18 {
			t.Fatal("flows still open, although the fragments cannot all have been remembered")
		}
		r.wantFrame(fragment(p.answer(), uint16(sent/batch), 0), asReply)
		r.wantFrame(fragment(p.answer(), uint16(sent/batch), 5), asReply)
		for range batch {
			sent++
			binary.BigEndian.PutUint32(flood[idAt:], uint32(sent))
			flooder.forwards(t, flood)
		}
	}
	if sent < 30000 {
		t.Errorf("%d fragments stopped flows from opening", sent)
	}
}
