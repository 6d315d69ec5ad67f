// Package datagram reads and writes UDP datagrams as Ethernet frames. It does no I/O.
package datagram

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// End is the sender or the receiver of a datagram.
type End struct {
	MAC model.MAC
	netip.AddrPort
}

// Datagram has ends of one IP version.
type Datagram struct {
	From, To End
	Payload  []byte
}

const (
	etherIPv4, etherIPv6, etherVLAN = 0x0800, 0x86dd, 0x8100

	macsLength, vlanLength                            = 12, 4
	ipv4Length, ipv6Length, fragmentLength, udpLength = 20, 40, 8, 8

	ipv6Fragment = 44
	hopLimit     = 64
	// mtu is the least that IPv6 allows, and so needs no knowledge of the network.
	mtu = 1280
)

var (
	order  = binary.BigEndian
	errCut = errors.New("the frame is shorter than its headers say")
)

// Parse reads an unfragmented datagram without IPv6 extension headers. The payload is a part of frame. Checksums are not
// verified: the frame has crossed no wire, and its sender may have left them to a NIC.
func Parse(frame []byte) (d Datagram, err error) {
	start := macsLength
	if len(frame) >= start+vlanLength && order.Uint16(frame[start:]) == etherVLAN {
		start += vlanLength
	}
	if len(frame) < start+2 {
		return Datagram{}, errCut
	}
	var (
		from, to netip.Addr
		udp      []byte
	)
	switch packet := frame[start+2:]; order.Uint16(frame[start:]) {
	case etherIPv4:
		from, to, udp, err = parseIPv4(packet)
	case etherIPv6:
		from, to, udp, err = parseIPv6(packet)
	default:
		err = errors.New("the frame holds no IP packet")
	}
	if err != nil {
		return Datagram{}, err
	}
	if len(udp) < udpLength {
		return Datagram{}, errCut
	}
	length := int(order.Uint16(udp[4:]))
	if length < udpLength || length > len(udp) {
		return Datagram{}, errCut
	}
	return Datagram{
		From:    End{model.MAC(frame[6:]), netip.AddrPortFrom(from, order.Uint16(udp))},
		To:      End{model.MAC(frame), netip.AddrPortFrom(to, order.Uint16(udp[2:]))},
		Payload: udp[udpLength:length],
	}, nil
}

func parseIPv4(packet []byte) (from, to netip.Addr, udp []byte, _ error) {
	if len(packet) < ipv4Length {
		return from, to, nil, errCut
	}
	const fragmentBits = 0x3fff
	header, total := int(packet[0]&0xf)*4, int(order.Uint16(packet[2:]))
	switch {
	case header < ipv4Length || total < header || total > len(packet):
		return from, to, nil, errCut
	case packet[0]>>4 != 4 || model.Protocol(packet[9]) != model.UDP || order.Uint16(packet[6:])&fragmentBits != 0:
		return from, to, nil, errors.New("the packet is not a whole UDP datagram over IPv4")
	}
	return netip.AddrFrom4([4]byte(packet[12:])), netip.AddrFrom4([4]byte(packet[16:])), packet[header:total], nil
}

func parseIPv6(packet []byte) (from, to netip.Addr, udp []byte, _ error) {
	if len(packet) < ipv6Length {
		return from, to, nil, errCut
	}
	total := ipv6Length + int(order.Uint16(packet[4:]))
	switch {
	case total > len(packet):
		return from, to, nil, errCut
	case packet[0]>>4 != 6 || model.Protocol(packet[6]) != model.UDP:
		return from, to, nil, errors.New("the packet is not a plain UDP datagram over IPv6")
	}
	return netip.AddrFrom16([16]byte(packet[8:])), netip.AddrFrom16([16]byte(packet[24:])), packet[ipv6Length:total], nil
}

// Frames returns the datagram in packets of at most 1,280 bytes. id tells its fragments from those of other datagrams.
// The payload must fit into an IP packet.
func (d Datagram) Frames(id uint32) (frames [][]byte) {
	from, to := d.From.Addr().AsSlice(), d.To.Addr().AsSlice()
	udp := appendWords(nil, d.From.Port(), d.To.Port(), uint16(udpLength+len(d.Payload)), 0)
	udp = append(udp, d.Payload...)
	sum := checksum(slices.Concat(from, to, appendWords(nil, uint16(model.UDP), uint16(len(udp))), udp))
	if sum == 0 {
		sum = 0xffff // Zero says that there is none.
	}
	order.PutUint16(udp[6:], sum)

	room := len(udp)
	if ipv6Length+len(udp) > mtu {
		room = mtu - ipv6Length - fragmentLength
	}
	for offset := 0; offset < len(udp); offset += room {
		part, more := udp[offset:min(offset+room, len(udp))], uint16(0)
		if offset+room < len(udp) {
			more = 1
		}
		var ether uint16
		var header []byte
		switch {
		case d.From.Addr().Is4():
			ether = etherIPv4
			header = appendWords(nil, 0x4500, uint16(ipv4Length+len(part)), uint16(id), more<<13|uint16(offset/8), hopLimit<<8|uint16(model.UDP), 0)
			header = slices.Concat(header, from, to)
			order.PutUint16(header[10:], checksum(header))
		case len(part) == len(udp):
			ether, header = etherIPv6, slices.Concat(appendWords(nil, 0x6000, 0, uint16(len(part)), uint16(model.UDP)<<8|hopLimit), from, to)
		default:
			ether, header = etherIPv6, slices.Concat(appendWords(nil, 0x6000, 0, uint16(fragmentLength+len(part)), ipv6Fragment<<8|hopLimit), from, to)
			header = order.AppendUint32(appendWords(header, uint16(model.UDP)<<8, uint16(offset)|more), id)
		}
		frames = append(frames, slices.Concat(d.To.MAC[:], d.From.MAC[:], appendWords(nil, ether), header, part))
	}
	return frames
}

func appendWords(b []byte, words ...uint16) []byte {
	for _, word := range words {
		b = order.AppendUint16(b, word)
	}
	return b
}

// checksum is that of RFC 1071.
func checksum(data []byte) uint16 {
	var sum uint32
	for i, b := range data {
		sum += uint32(b) << (8 * (1 - i%2))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return ^uint16(sum)
}
