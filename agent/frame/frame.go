// Package frame finds the headers in the start of an Ethernet frame, which may be cut short or be anything at all. It does
// no I/O.
package frame

import (
	"encoding/binary"
	"net/netip"

	"shunt/agent/model"
	"shunt/agent/policy"
)

// Headers are parts of a frame. Each is either whole or nil.
type Headers struct {
	Ethernet, VLAN, ARP, IPv4, IPv6 []byte
	Extensions                      []Extension
	// EtherType follows the VLAN tag, and Protocol the extensions.
	EtherType model.EtherType
	Protocol  model.Protocol
	// Transport is the header of ICMP, or of a protocol that has ports. A later fragment has none.
	Transport []byte
}

// Extension is an extension header of IPv6.
type Extension struct {
	Type  model.Protocol
	Bytes []byte
}

// The types of Extension.
const (
	HopByHop           model.Protocol = 0
	Routing            model.Protocol = 43
	Fragment           model.Protocol = 44
	DestinationOptions model.Protocol = 60
)

const etherIPv4, etherARP, etherVLAN, etherServiceVLAN, etherIPv6 = 0x0800, 0x0806, 0x8100, 0x88a8, 0x86dd

var order = binary.BigEndian

// reader has what is left of a frame.
type reader []byte

// take returns nil, and leaves nothing, if the frame ends sooner.
func (r *reader) take(length int) (header []byte) {
	if length > len(*r) {
		*r = nil
		return nil
	}
	header, *r = (*r)[:length], (*r)[length:]
	return header
}

// Parse reads as far as it can.
func Parse(frame []byte) (h Headers) {
	r := reader(frame)
	if h.Ethernet = r.take(14); h.Ethernet == nil {
		return h
	}
	h.EtherType = model.EtherType(order.Uint16(h.Ethernet[12:]))
	if (h.EtherType == etherVLAN || h.EtherType == etherServiceVLAN) && len(r) >= 4 {
		h.VLAN = r.take(4)
		h.EtherType = model.EtherType(order.Uint16(h.VLAN[2:]))
	}
	switch {
	case h.EtherType == etherARP:
		h.ARP = r.take(28)
	case h.EtherType == etherIPv4 && h.readIPv4(&r), h.EtherType == etherIPv6 && h.readIPv6(&r):
		h.readTransport(&r)
	}
	return h
}

// readIPv4 reports whether the transport header follows, and so does readIPv6.
func (h *Headers) readIPv4(r *reader) bool {
	const least, offsetBits = 20, 0x1fff
	if len(*r) < least {
		return false
	}
	if h.IPv4 = r.take(max(least, int((*r)[0]&0xf)*4)); h.IPv4 == nil {
		return false
	}
	h.Protocol = model.Protocol(h.IPv4[9])
	return order.Uint16(h.IPv4[6:])&offsetBits == 0
}

func (h *Headers) readIPv6(r *reader) bool {
	const unit = 8
	if h.IPv6 = r.take(40); h.IPv6 == nil {
		return false
	}
	for h.Protocol = model.Protocol(h.IPv6[6]); len(*r) >= unit; {
		extension := Extension{Type: h.Protocol}
		switch h.Protocol {
		case Fragment:
			extension.Bytes = r.take(unit)
		case HopByHop, Routing, DestinationOptions:
			extension.Bytes = r.take(unit + int((*r)[1])*unit)
		default:
			return true
		}
		if extension.Bytes == nil {
			return false
		}
		h.Extensions, h.Protocol = append(h.Extensions, extension), model.Protocol(extension.Bytes[0])
		if extension.Type == Fragment && order.Uint16(extension.Bytes[2:])>>3 != 0 {
			return false
		}
	}
	return false
}

func (h *Headers) readTransport(r *reader) {
	const leastTCP = 20
	switch {
	case h.Protocol == model.TCP && len(*r) >= leastTCP:
		h.Transport = r.take(max(leastTCP, int((*r)[12]>>4)*4))
	case h.Protocol == model.SCTP:
		h.Transport = r.take(12)
	case h.Protocol != model.TCP && h.Protocol.HasPorts(), h.IsICMP():
		h.Transport = r.take(8)
	}
}

// IsICMP reports whether the protocol is the ICMP of the packet's IP version.
func (h Headers) IsICMP() bool {
	return h.IPv4 != nil && h.Protocol == model.ICMP || h.IPv6 != nil && h.Protocol == model.ICMPv6
}

// Packet returns the frame as rules see it. The addresses are those of ARP if it is that, and zero if it has none.
func (h Headers) Packet() (p policy.Packet) {
	if h.Ethernet != nil {
		p.DestinationMAC, p.SourceMAC = model.MAC(h.Ethernet), model.MAC(h.Ethernet[6:])
	}
	var from, to []byte
	switch {
	case h.ARP != nil:
		from, to = h.ARP[14:18], h.ARP[24:28]
	case h.IPv4 != nil:
		from, to = h.IPv4[12:16], h.IPv4[16:20]
	case h.IPv6 != nil:
		from, to = h.IPv6[8:24], h.IPv6[24:40]
	}
	var fromPort, toPort uint16
	if h.Transport != nil && h.IsICMP() {
		p.ICMPType, p.ICMPCode = h.Transport[0], h.Transport[1]
	} else if h.Transport != nil {
		fromPort, toPort = order.Uint16(h.Transport), order.Uint16(h.Transport[2:])
	}
	source, _ := netip.AddrFromSlice(from)
	destination, _ := netip.AddrFromSlice(to)
	p.Protocol, p.Source, p.Destination = h.Protocol, netip.AddrPortFrom(source, fromPort), netip.AddrPortFrom(destination, toPort)
	return p
}
