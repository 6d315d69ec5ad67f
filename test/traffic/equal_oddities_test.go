//go:build e2e

package traffic_test

import (
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/gopacket/gopacket/layers"
)

// An oddity is a variant of a flow's packet.
type oddity struct {
	name   string
	number uint16
	from   *lookout
	frames [][]byte
	// fit says that the fast path must take the frames.
	fit bool
	// badChecksum says that the frames are a sound packet, and the same with a wrong TCP or UDP checksum.
	badChecksum bool
}

// An oddityMaker collects the variants of one direction's packets.
type oddityMaker struct {
	*duel
	*direction
	random *rand.Rand
	made   []oddity
}

// send adds the frames that craft makes of a sound packet with so many bytes of payload.
func (m *oddityMaker) send(name string, size int, craft func(anatomy) [][]byte) *oddity {
	sound := m.packet(m.direction, size)
	m.made = append(m.made, oddity{name: name, number: sound.number(), from: m.from, frames: craft(sound)})
	return &m.made[len(m.made)-1]
}

// edit adds a packet whose checksums are made right after change, so that nothing else is odd about it.
func (m *oddityMaker) edit(name string, change func(anatomy)) *oddity {
	return m.send(name, m.someSize(), func(a anatomy) [][]byte {
		change(a)
		a.sumHeader()
		a.sumTransport()
		return [][]byte{a.frame}
	})
}

func (m *oddityMaker) reframe(name string, change func(anatomy) []byte) {
	m.send(name, m.someSize(), func(a anatomy) [][]byte { return [][]byte{change(a)} })
}

func (m *oddityMaker) sized(name string, size int) *oddity {
	return m.send(name, size, func(a anatomy) [][]byte { return [][]byte{a.frame} })
}

// someSize is that of a payload whose frame needs no padding.
func (m *oddityMaker) someSize() int { return 32 + m.random.IntN(200) }

// odditiesOf returns the variants in a random order.
func (d *duel) odditiesOf(way *direction) []oddity {
	m := &oddityMaker{duel: d, direction: way, random: d.site.random}
	m.sizes()
	m.fields()
	m.checksums()
	m.lengths()
	m.fragments()
	m.options()
	m.tags()
	m.transportHeaders()
	if way.tunnelled != nil {
		m.tunnels()
	}
	m.random.Shuffle(len(m.made), func(i, j int) { m.made[i], m.made[j] = m.made[j], m.made[i] })
	if way.tcp {
		// This one ends the leases.
		m.edit("SYN and FIN", func(a anatomy) { a.transport()[13] = 0x03 })
	}
	return m.made
}

func (m *oddityMaker) headersSize() int {
	if m.tcp {
		return m.sample.headerSize() + 20
	}
	return m.sample.headerSize() + udpSize
}

func (m *oddityMaker) sizes() {
	m.sized("a sound packet", m.random.IntN(m.mtu-m.headersSize())).fit = true
	m.sized("no payload", 0).fit = true
	m.send("no payload and no padding", 0, func(a anatomy) [][]byte { return [][]byte{a.frame[:a.start+m.headersSize()]} }).fit = true
	for _, excess := range []int{0, 1, 5 + m.random.IntN(100)} {
		size := m.mtu + excess
		if m.from.name == "outside" && size > 1500 {
			continue // Its cable would not take the frame.
		}
		m.sized(fmt.Sprint(excess, " bytes over the MTU"), size-m.headersSize()).fit = excess == 0
		if excess == 1 && !m.sample.ipv6 {
			m.send("over the MTU, and may be fragmented", size-m.headersSize(), func(a anatomy) [][]byte {
				a.ip()[6] = 0
				a.sumHeader()
				return [][]byte{a.frame}
			})
		}
	}
}

func (m *oddityMaker) fields() {
	for _, ttl := range []byte{0, 1, 2, 255} {
		m.edit(fmt.Sprint("TTL ", ttl), func(a anatomy) { *a.ttlField() = ttl }).fit = ttl > 1
	}
	for ecn := 1; ecn <= 3; ecn++ {
		m.edit(fmt.Sprint("ECN ", ecn), func(a anatomy) { a.setTOS(3, ecn) }).fit = true
	}
	m.edit("another DSCP", func(a anatomy) { a.setTOS(0xfc, (m.dscp+1+m.random.IntN(63))%64<<2) })
	m.edit("another version of IP", func(a anatomy) { a.ip()[0] ^= 0x20 })
	m.edit("another protocol", func(a anatomy) { *a.protocolField() = byte(layers.IPProtocolUDPLite) })
	m.edit("a port that no rule allows", func(a anatomy) { putWord(a.transport()[2:], 4000) })
	m.edit("another source address", func(a anatomy) { a.sourceField()[a.either(3, 15)] ^= 0x40 })
	m.edit("another source MAC", func(a anatomy) { a.frame[6+3] = 0x77 })
	m.edit("another destination MAC", func(a anatomy) { a.frame[3] = 0x78 })
	m.edit("a group's MAC", func(a anatomy) { a.frame[0] |= 1 })
}

func (m *oddityMaker) checksums() {
	spoil := func(name string, change func(field []byte)) {
		m.send(name, m.someSize(), func(a anatomy) [][]byte {
			spoilt := a.clone()
			change(spoilt.checksumField())
			return [][]byte{a.frame, spoilt.frame}
		}).badChecksum = true
	}
	spoil("a wrong transport checksum", func(field []byte) { field[0] ^= 0x10 })
	if m.tcp || m.sample.ipv6 {
		spoil("a transport checksum of zero", func(field []byte) { clear(field) })
	} else {
		m.reframe("no UDP checksum", func(a anatomy) []byte { clear(a.checksumField()); return a.frame })
	}
	if !m.sample.ipv6 {
		m.reframe("a wrong IP checksum", func(a anatomy) []byte { a.ip()[10] ^= 0x10; return a.frame })
	}
}

func (m *oddityMaker) lengths() {
	short, long := 1+m.random.IntN(16), 1+m.random.IntN(16)
	m.edit("too long an IP length", func(a anatomy) { addToWord(a.lengthField(), long) })
	m.reframe("too short an IP length", func(a anatomy) []byte {
		// The checksum is right for what a router leaves of it.
		cut := a.withBody(a.transport()[:len(a.transport())-short])
		cut.sumTransport()
		return append(cut.frame, a.frame[len(cut.frame):]...)
	})
	m.edit("an IP length of zero", func(a anatomy) { putWord(a.lengthField(), 0) })
	m.reframe("a trailer", func(a anatomy) []byte { return append(a.frame, "trailer"...) })
	m.reframe("cut off in the IP header", func(a anatomy) []byte { return a.frame[:a.start+6+m.random.IntN(a.headerSize()-6)] })
	m.reframe("cut off in the payload", func(a anatomy) []byte { return a.frame[:len(a.frame)-1] })
	m.reframe("ending in the transport header", func(a anatomy) []byte {
		return a.withBody(a.transport()[:4+m.random.IntN(m.headersSize()-a.headerSize()-4)]).frame
	})
}

// withBody returns a frame with a's Ethernet and IP headers, and the right length and checksum in those.
func (a anatomy) withBody(parts ...[]byte) anatomy {
	a.frame = slices.Concat(a.frame[:a.start+a.headerSize()], slices.Concat(parts...))
	putWord(a.lengthField(), len(a.ip())-a.either(0, a.headerSize()))
	a.sumHeader()
	return a
}

var paddingOption = [6]byte{1, 4}

// withExtension puts an IPv6 extension header of eight bytes before body.
func (a anatomy) withExtension(kind layers.IPProtocol, fields [6]byte, body []byte) []byte {
	a = a.withBody([]byte{*a.protocolField(), 0}, fields[:], body)
	*a.protocolField() = byte(kind)
	return a.frame
}

// keptSlow returns a variant of a sound packet that the slow path delivers, and the fast path never takes.
func (a anatomy) keptSlow() anatomy {
	if a.ipv6 {
		a.frame = a.withExtension(layers.IPProtocolIPv6Destination, paddingOption, a.transport())
		return a
	}
	a.ip()[6] |= 0x80
	a.sumHeader()
	return a
}

func (a anatomy) fragment(offset int, more bool, body []byte) []byte {
	flag := 0
	if more {
		flag = 1
	}
	if a.ipv6 {
		var fields [6]byte
		putWord(fields[:], offset|flag)
		putWord(fields[4:], int(a.number()))
		return a.withExtension(layers.IPProtocolIPv6Fragment, fields, body)
	}
	a = a.withBody(body)
	putWord(a.ip()[6:], flag<<13|offset/8)
	a.sumHeader()
	return a.frame
}

func (m *oddityMaker) fragments() {
	// All but the last fragment must have a multiple of eight bytes.
	size := 8*(8+m.random.IntN(20)) - (m.headersSize() - m.sample.headerSize())
	// The kernel cuts a reassembled packet anew, unless it still has the pieces. Only a full first one comes out alike.
	full := (m.mtu - m.sample.headerSize() - 8) &^ 7
	m.send("two fragments", full+size, func(a anatomy) [][]byte {
		return [][]byte{a.fragment(0, true, a.transport()[:full]), a.fragment(full, false, a.transport()[full:])}
	})
	m.send("a first fragment that looks whole", size, func(a anatomy) [][]byte { return [][]byte{a.fragment(0, true, a.transport())} })
	m.reframe("a last fragment that looks whole", func(a anatomy) []byte { return a.fragment(64, false, a.transport()) })
	if !m.sample.ipv6 {
		m.edit("may be fragmented", func(a anatomy) { a.ip()[6] = 0 })
		m.edit("the reserved flag", func(a anatomy) { a.ip()[6] |= 0x80 })
	}
}

func (m *oddityMaker) options() {
	if m.sample.ipv6 {
		experiment := [6]byte{253}
		m.reframe("hop-by-hop options", func(a anatomy) []byte {
			return a.withExtension(layers.IPProtocolIPv6HopByHop, paddingOption, a.transport())
		})
		m.reframe("destination options", func(a anatomy) []byte {
			return a.withExtension(layers.IPProtocolIPv6Destination, paddingOption, a.transport())
		})
		m.reframe("a routing header", func(a anatomy) []byte {
			return a.withExtension(layers.IPProtocolIPv6Routing, experiment, a.transport())
		})
		return
	}
	option := func(name string, bytes func(anatomy) []byte) {
		m.reframe(name, func(a anatomy) []byte {
			option := bytes(a)
			a = a.withBody(option, a.transport())
			a.ip()[0] += byte(len(option) / 4)
			a.sumHeader()
			return a.frame
		})
	}
	option("a record-route option", func(anatomy) []byte { return []byte{7, 7, 4, 0, 0, 0, 0, 0} })
	option("an option that looks like the ports", func(a anatomy) []byte { return a.transport()[:4] })
	m.edit("a header length of 16", func(a anatomy) { a.ip()[0] = 0x44 })
}

func (m *oddityMaker) tags() {
	tagged := func(name string, words ...int) {
		tags := make([]byte, 2*len(words))
		for i, value := range words {
			putWord(tags[2*i:], value)
		}
		m.reframe(name, func(a anatomy) []byte { return slices.Concat(a.frame[:12], tags, a.frame[12:]) })
	}
	const customer, service = int(layers.EthernetTypeDot1Q), int(layers.EthernetTypeQinQ)
	tagged("a tag that may be a local VLAN's", customer, 1+m.random.IntN(4))
	tagged("the VLAN network's tag", customer, m.site.vlan)
	// On a flat network's NIC, OVS caches one verdict for this one and the next. priorityTags takes them one by one.
	if m.from.name != "outside" {
		tagged("a priority tag", customer, 5<<13)
	}
	tagged("an empty tag", customer, 0)
	tagged("a service tag", service, m.site.vlan)
	tagged("two tags", customer, 0, customer, m.site.vlan)
}

func (m *oddityMaker) transportHeaders() {
	if !m.tcp {
		for _, change := range []int{-1 - m.random.IntN(16), 1 + m.random.IntN(16)} {
			m.edit(fmt.Sprintf("a UDP length off by %+d", change), func(a anatomy) { addToWord(a.transport()[4:], change) })
		}
		m.edit("a UDP length of zero", func(a anatomy) { putWord(a.transport()[4:], 0) })
		return
	}
	// None of these moves the connection to another state, in which the second play would then begin.
	for _, flags := range []byte{0x00, 0x08, 0x38, 0xd0} {
		m.edit(fmt.Sprintf("TCP flags %#02x", flags), func(a anatomy) { a.transport()[13] = flags })
	}
	m.edit("TCP's reserved bits", func(a anatomy) { a.transport()[12] |= 0x0f })
	m.edit("a TCP header of 16 bytes", func(a anatomy) { a.transport()[12] = 4 << 4 })
	m.edit("TCP options", func(a anatomy) { a.transport()[12] = 6 << 4; copy(a.transport()[20:], []byte{1, 1, 1, 1}) })
	m.send("a TCP header longer than its packet", 30, func(a anatomy) [][]byte {
		a.transport()[12] = 15 << 4
		a.sumTransport()
		return [][]byte{a.frame}
	})
}

// tunnels varies the outer packet in which the direction's packets cross the underlay.
func (m *oddityMaker) tunnels() {
	vary := func(name string, from *lookout, change func(outer, inner anatomy), spoil func(outer anatomy)) {
		outer, number := m.tunnelled.clone(), m.nextNumber()
		inner, _ := outer.inner()
		change(outer, inner)
		for _, a := range []anatomy{inner, outer} {
			a.setNumber(number)
			a.sumHeader()
		}
		if !outer.isGRE() && word(outer.checksumField()) != 0 {
			outer.sumTransport()
		}
		spoil(outer)
		m.made = append(m.made, oddity{name: "a tunnel " + name, number: number, from: from, frames: [][]byte{outer.frame}})
	}
	inject := func(name string, change func(outer anatomy)) {
		vary(name, m.underlay, func(outer, _ anatomy) { change(outer) }, func(anatomy) {})
	}
	vni := func(vni int) func(anatomy) {
		return func(a anatomy) {
			id := a.transport()[12:]
			if a.isGRE() {
				id = a.transport()[5:]
			}
			putWord(id, vni>>8)
			id[2] = byte(vni)
		}
	}
	vary("sent by a guest", m.from, func(_, _ anatomy) {}, func(anatomy) {})
	m.sendsAsPayload()
	inject("as it was", func(anatomy) {})
	inject("from an unknown peer", func(a anatomy) { a.sourceField()[a.either(3, 15)] = 99 })
	inject("to another address", func(a anatomy) { a.addresses()[a.either(7, 31)] = 99 })
	inject("with an unknown VNI", vni(1<<24-1))
	inject("with the twin network's VNI", vni(m.site.twinVNI))
	flags := map[bool]int{false: udpSize}[m.tunnelled.isGRE()]
	for _, bit := range []int{0, 1, 2, 4, 7, 8, 9, 15, 31} {
		inject(fmt.Sprint("with another bit ", bit), func(a anatomy) { a.transport()[flags+bit/8] ^= 0x80 >> (bit % 8) })
	}
	inject("with another bit 63", func(a anatomy) { a.transport()[flags+7] ^= 1 })
	inject("with TTL 1", func(a anatomy) { *a.ttlField() = 1 })
	inject("with too long an IP length", func(a anatomy) { addToWord(a.lengthField(), 4) })
	inject("with too short an IP length", func(a anatomy) { addToWord(a.lengthField(), -4) })
	if !m.tunnelled.isGRE() {
		inject("with too long a UDP length", func(a anatomy) { addToWord(a.transport()[4:], 4) })
		inject("with a UDP checksum", func(a anatomy) { putWord(a.checksumField(), 1) })
		vary("with a wrong UDP checksum", m.underlay, func(a, _ anatomy) { putWord(a.checksumField(), 1) }, func(a anatomy) { a.checksumField()[0] ^= 0x10 })
	}
	if !m.tunnelled.ipv6 {
		vary("with a wrong IP checksum", m.underlay, func(_, _ anatomy) {}, func(a anatomy) { a.ip()[10] ^= 0x10 })
	}
	for _, ecn := range [][2]int{{3, 0}, {3, 2}, {1, 2}, {2, 2}, {2, 0}, {0, 3}} {
		vary(fmt.Sprintf("with ECN %d around %d", ecn[0], ecn[1]), m.underlay,
			func(outer, inner anatomy) { outer.setTOS(3, ecn[0]); inner.setTOS(3, ecn[1]) }, func(anatomy) {})
	}
}

// sendsAsPayload has the guest tunnel a packet by itself, between its own addresses.
func (m *oddityMaker) sendsAsPayload() {
	m.reframe("VXLAN between the guests", func(a anatomy) []byte {
		a = a.withBody(m.tunnelled.transport())
		*a.protocolField() = byte(layers.IPProtocolUDP)
		a.sumHeader()
		a.sumTransport()
		return a.frame
	})
}
