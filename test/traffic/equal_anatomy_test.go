//go:build e2e

package traffic_test

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"net/netip"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"shunt/agent/model"
)

const (
	ethernetSize = 14
	udpSize      = 8
	vxlanSize    = udpSize + 8
	vxlanPort    = 4789
	genevePort   = 6081
	greSize      = 8
	// numberedLabel begins the flow label of a numbered IPv6 packet.
	numberedLabel = 0xa
)

func word(field []byte) int              { return int(binary.BigEndian.Uint16(field)) }
func putWord(field []byte, value int)    { binary.BigEndian.PutUint16(field, uint16(value)) }
func addToWord(field []byte, change int) { putWord(field, word(field)+change) }

// An anatomy finds the fields of a frame with an IP packet. Unlike gopacket it minds no malformed one.
type anatomy struct {
	frame []byte
	// start is where the IP header begins.
	start int
	ipv6  bool
}

// dissect fails for a frame that is not IP, or is cut off before its packet's number.
func dissect(frame []byte) (a anatomy, ok bool) {
	for start := ethernetSize; start+6 <= len(frame); start += 4 {
		switch kind := layers.EthernetType(word(frame[start-2:])); kind {
		case layers.EthernetTypeIPv4, layers.EthernetTypeIPv6:
			return anatomy{frame, start, kind == layers.EthernetTypeIPv6}, true
		case layers.EthernetTypeDot1Q, layers.EthernetTypeQinQ:
		default:
			return a, false
		}
	}
	return a, false
}

func (a anatomy) clone() anatomy {
	a.frame = bytes.Clone(a.frame)
	return a
}

func (a anatomy) either(ipv4, ipv6 int) int {
	if a.ipv6 {
		return ipv6
	}
	return ipv4
}

func (a anatomy) ip() []byte                  { return a.frame[a.start:] }
func (a anatomy) headerSize() int             { return a.either(20, 40) }
func (a anatomy) lengthField() []byte         { return a.ip()[a.either(2, 4):] }
func (a anatomy) protocolField() *byte        { return &a.ip()[a.either(9, 6)] }
func (a anatomy) ttlField() *byte             { return &a.ip()[a.either(8, 7)] }
func (a anatomy) addresses() []byte           { return a.ip()[a.either(12, 8):a.headerSize()] }
func (a anatomy) sourceField() []byte         { return a.addresses()[:a.either(4, 16)] }
func (a anatomy) transport() []byte           { return a.ip()[a.headerSize():] }
func (a anatomy) destinationMAC() model.MAC   { return model.MAC(a.frame) }
func (a anatomy) protocol() layers.IPProtocol { return layers.IPProtocol(*a.protocolField()) }

// carries says whether at least size bytes of a protocol directly follow the IP header.
func (a anatomy) carries(protocol layers.IPProtocol, size int) bool {
	return len(a.ip()) >= a.headerSize()+size && a.protocol() == protocol && (a.ipv6 || a.ip()[0] == 0x45)
}

// ends returns the packet's source and destination.
func (a anatomy) ends() (from, to identity) {
	source, _ := netip.AddrFromSlice(a.sourceField())
	destination, _ := netip.AddrFromSlice(a.addresses()[source.BitLen()/8:])
	return identity{model.MAC(a.frame[6:]), source}, identity{a.destinationMAC(), destination}
}

// setNumber writes the IP id or the flow label, by which a packet is known wherever it turns up.
func (a anatomy) setNumber(number uint16) {
	if a.ipv6 {
		a.ip()[1] = a.ip()[1]&0xf0 | numberedLabel
	}
	putWord(a.ip()[a.either(4, 2):], int(number))
}

// number returns the packet's number, or that of the packet which it reports an error about. Zero is none.
func (a anatomy) number() uint16 {
	if a.isICMP() {
		const reassemblyTimeout = 1
		kind, code := int(a.transport()[0]), a.transport()[1]
		isError := a.ipv6 && kind < 128 || !a.ipv6 && (kind == 3 || kind == 11 || kind == 12)
		// A time-out comes half a minute after its cause.
		if !isError || kind == a.either(11, 3) && code == reassemblyTimeout {
			return 0
		}
		a.start += a.headerSize() + 8
	}
	if a.ipv6 && a.ip()[1]&0x0f != numberedLabel || !a.ipv6 && len(a.ip()) > 9 && a.protocol() == layers.IPProtocolIGMP {
		return 0
	}
	return uint16(word(a.ip()[a.either(4, 2):]))
}

func (a anatomy) isICMP() bool {
	return a.carries(layers.IPProtocol(a.either(int(layers.IPProtocolICMPv4), int(layers.IPProtocolICMPv6))), 8+6)
}

// setTOS sets the bits of mask in the byte that holds DSCP and ECN.
func (a anatomy) setTOS(mask, bits int) {
	shift := a.either(0, 4)
	putWord(a.ip(), word(a.ip())&^(mask<<shift)|bits<<shift)
}

func (a anatomy) isGRE() bool { return a.carries(layers.IPProtocolGRE, greSize) }

// inner returns the frame within a tunnel's packet.
func (a anatomy) inner() (anatomy, bool) {
	if a.isGRE() {
		return dissect(a.transport()[greSize:])
	}
	if !a.carries(layers.IPProtocolUDP, vxlanSize) || word(a.transport()[2:]) != vxlanPort && word(a.transport()[2:]) != genevePort {
		return anatomy{}, false
	}
	return dissect(a.transport()[vxlanSize:])
}

// sumHeader makes an IPv4 header's checksum right.
func (a anatomy) sumHeader() {
	if !a.ipv6 {
		clear(a.ip()[10:12])
		putWord(a.ip()[10:], int(gopacket.FoldChecksum(gopacket.ComputeChecksum(a.ip()[:max(20, a.ip()[0]&0x0f*4)], 0))))
	}
}

// checksumField returns that of TCP or UDP, or nil.
func (a anatomy) checksumField() []byte {
	switch {
	case a.carries(layers.IPProtocolTCP, 20):
		return a.transport()[16:18]
	case a.carries(layers.IPProtocolUDP, udpSize):
		return a.transport()[6:8]
	}
	return nil
}

// sumTransport makes the checksum of TCP or UDP right, for a packet that reaches to the end of its frame.
func (a anatomy) sumTransport() {
	if field := a.checksumField(); field != nil {
		clear(field)
		pseudo := gopacket.ComputeChecksum(a.addresses(), uint32(a.protocol())+uint32(len(a.transport())))
		putWord(field, int(cmp.Or(gopacket.FoldChecksum(gopacket.ComputeChecksum(a.transport(), pseudo)), 0xffff)))
	}
}

// keeps says whether change, which is one of the methods that sum, would leave the frame as it is.
func (a anatomy) keeps(change func(anatomy)) bool {
	changed := a.clone()
	change(changed)
	return bytes.Equal(changed.frame, a.frame)
}

// withoutFreedoms returns a copy of a frame without what docs/reference/differences.md lets differ, and without the
// numbers that a kernel on the slow path draws at random.
func (a anatomy) withoutFreedoms() anatomy {
	a = a.clone()
	if len(a.ip()) < a.headerSize() {
		// OVS marks even such a header, and half a checksum then depends on what lies behind the frame.
		if !a.ipv6 && len(a.ip()) == 11 {
			a.ip()[10] = 0
		}
		return a
	}
	if length := word(a.lengthField()); !a.ipv6 && length >= 20 && length < len(a.ip()) && len(a.ip()) <= minFrame-ethernetSize {
		a.frame = a.frame[:a.start+length]
	}
	if a.isICMP() && !a.ipv6 {
		a.setNumber(0)
		a.sumHeader()
	}
	if a.ipv6 && a.carries(layers.IPProtocolIPv6Fragment, 8) {
		clear(a.transport()[4:8])
	}
	return a
}

// tunnelWithoutFreedoms is withoutFreedoms for a VXLAN packet. A wrong outer checksum or length stays wrong.
func (a anatomy) tunnelWithoutFreedoms(anyPort bool) anatomy {
	headerRight, transportRight := a.keeps(anatomy.sumHeader), a.keeps(anatomy.sumTransport)
	inner, _ := a.inner()
	kept := inner.withoutFreedoms().frame
	padding := len(inner.frame) - len(kept)
	a.frame = append(bytes.Clone(a.frame[:len(a.frame)-len(inner.frame)]), kept...)
	addToWord(a.lengthField(), -padding)
	if !a.isGRE() {
		addToWord(a.transport()[4:], -padding)
	}
	if anyPort && !a.isGRE() {
		clear(a.transport()[:2])
	}
	if !a.ipv6 && headerRight {
		a.setNumber(0)
		a.sumHeader()
	}
	if transportRight {
		a.sumTransport()
	}
	return a
}
