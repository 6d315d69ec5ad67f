//go:build e2e && stock

package neutron

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"shunt/agent/model"
)

const (
	ethernetHeader = 14
	ipv4Header     = 20
	ipv6Header     = 40
	minFrame       = 60
)

// fingerprint leaves out what a node may change in a frame: VLAN tags, the padding that the kernel's conntrack strips,
// and the id that it draws when it cuts an IPv6 packet up again.
func fingerprint(frame []byte) string {
	frame = slices.Clone(frame)
	kind := func() layers.EthernetType { return layers.EthernetType(binary.BigEndian.Uint16(frame[12:])) }
	for kind() == layers.EthernetTypeDot1Q {
		frame = slices.Delete(frame, 12, 16)
	}
	if ip := frame[ethernetHeader:]; kind() == layers.EthernetTypeIPv6 && layers.IPProtocol(ip[6]) == layers.IPProtocolIPv6Fragment {
		clear(ip[ipv6Header+4 : ipv6Header+8])
	}
	return string(append(frame, make([]byte, max(0, minFrame-len(frame)))...))
}

// A dissection is an IP frame in its parts.
type dissection struct{ ethernet, ip, body []byte }

// takeLast removes the last turn, so that it can be sent in another form.
func (c *conversation) takeLast() (reply bool, d dissection) {
	last := c.turns[len(c.turns)-1]
	c.turns = c.turns[:len(c.turns)-1]
	packet := last.frame[ethernetHeader:]
	header, length := ipv4Header, int(binary.BigEndian.Uint16(packet[2:]))
	if c.family() == model.IPv6 {
		header, length = ipv6Header, ipv6Header+int(binary.BigEndian.Uint16(packet[4:]))
	}
	return last.reply, dissection{last.frame[:ethernetHeader], packet[:header], packet[header:length]}
}

// extend returns the frame with IPv4 options, or with an IPv6 extension header that lacks only its first two bytes.
func (d dissection) extend(kind layers.IPProtocol, six []byte) dissection {
	d.ip = slices.Clone(d.ip)
	if len(d.ip) == ipv4Header {
		const routerAlert = 148
		d.ip[0]++
		d.ip = append(d.ip, routerAlert, 4, 0, 0)
		return d
	}
	d.body = slices.Concat([]byte{d.ip[6], 0}, six, d.body)
	d.ip[6] = byte(kind)
	return d
}

// frame sets the lengths and the header's checksum.
func (d dissection) frame() []byte {
	ip := slices.Clone(d.ip)
	if ip[0]>>4 == 6 {
		binary.BigEndian.PutUint16(ip[4:], uint16(len(d.body)))
	} else {
		binary.BigEndian.PutUint16(ip[2:], uint16(len(ip)+len(d.body)))
		clear(ip[10:12])
		binary.BigEndian.PutUint16(ip[10:], gopacket.FoldChecksum(gopacket.ComputeChecksum(ip, 0)))
	}
	return slices.Concat(d.ethernet, ip, d.body)
}

// large is a payload for three fragments, each of which has the mark.
func (c *conversation) large() gopacket.Payload { return slices.Repeat(c.mark(), 375) }

// fragmentLast cuts the last packet up. OVS's own conntrack takes no fragment under 1,280 bytes but the last.
func (c *conversation) fragmentLast() {
	const size = 1304
	reply, whole := c.takeLast()
	id := uint16(c.number<<2 + len(c.turns))
	for offset := 0; offset < len(whole.body); offset += size {
		part, more := whole, uint16(0)
		if part.body = whole.body[offset:min(offset+size, len(whole.body))]; offset+size < len(whole.body) {
			more = 1
		}
		if c.family() == model.IPv4 {
			binary.BigEndian.PutUint16(part.ip[4:], id)
			binary.BigEndian.PutUint16(part.ip[6:], more<<13|uint16(offset/8))
		} else {
			part = part.extend(layers.IPProtocolIPv6Fragment, binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint16(nil, uint16(offset)|more), uint32(id)))
		}
		c.turns = append(c.turns, turn{reply, part.frame()})
	}
}

func (c *conversation) sendLargeUDP(reply bool, from, to uint16) {
	c.sendIP(reply, layers.IPProtocolUDP, &layers.UDP{SrcPort: layers.UDPPort(from), DstPort: layers.UDPPort(to)}, c.large())
	c.fragmentLast()
}

func (c *conversation) fragmentedRequest() { c.sendLargeUDP(forth, c.clientPort(), c.serverPort()) }

func (c *conversation) fragmentedAnswer() {
	port := c.serverPort()
	c.sendUDP(c.clientPort(), port, forth)
	c.sendLargeUDP(back, port, c.clientPort())
}

func (c *conversation) fragmentedEchoReply() {
	c.echoRequest()
	c.sendICMP(back, echoTypes[c.family()].reply, 0, c.clientPort(), c.large())
	c.fragmentLast()
}

// oddExchange is a datagram and its answer, both with something unusual in their headers.
func (c *conversation) oddExchange() {
	v6, port := c.family() == model.IPv6, c.serverPort()
	padding := []byte{1, 4, 0, 0, 0, 0}
	oddity := pick(c.dice, "options", "options", "last hop", "congestion", "bad checksum")
	header := pick(c.dice, layers.IPProtocolIPv6HopByHop, layers.IPProtocolIPv6Destination)
	c.detail += " with " + oddity
	for _, reply := range []bool{forth, back, forth} {
		c.sendUDP(c.clientPort(), port, reply)
		_, d := c.takeLast()
		switch oddity {
		case "options":
			d = d.extend(header, padding)
		case "last hop":
			d.ip[map[bool]int{false: 8, true: 7}[v6]] = 1
		case "congestion":
			d.ip[1] |= map[bool]byte{false: 0xbb, true: 0xb0}[v6]
		case "bad checksum":
			d.body[7] ^= 1
		}
		c.turns = append(c.turns, turn{reply, d.frame()})
	}
}

func (c *conversation) sendTagged(tag uint16) {
	c.sendUDP(c.clientPort(), c.serverPort(), forth)
	c.turns[0].frame = slices.Insert(c.turns[0].frame, 12, 0x81, 0, byte(tag>>8), byte(tag))
}

func (c *conversation) priorityTag() { c.sendTagged(pick[uint16](c.dice, 0, 5<<13)) }

// vlanTag may be the local VLAN of another tenant.
func (c *conversation) vlanTag() { c.sendTagged(uint16(1 + c.IntN(5))) }

func (c *conversation) udpMulticast() {
	c.server = map[model.Family]identity{
		model.IPv4: {model.MAC{1, 0, 0x5e, 1, 2, 3}, netip.MustParseAddr("239.1.2.3")},
		model.IPv6: {model.MAC{0x33, 0x33, 0, 1, 0, 3}, netip.MustParseAddr("ff05::1:3")},
	}[c.family()]
	c.sendUDP(c.clientPort(), c.serverPort(), forth, forth)
}

func (c *conversation) unknownUnicast() {
	c.server.mac[3] = 3
	c.sendUDP(c.clientPort(), c.serverPort(), forth, forth)
}

// strangeDestination has the receiver's MAC, but none of its addresses.
func (c *conversation) strangeDestination() {
	c.server.ip = map[model.Family]netip.Addr{model.IPv4: netip.MustParseAddr("192.0.2.1"), model.IPv6: netip.MustParseAddr("2001:db8::1")}[c.family()]
	c.sendUDP(c.clientPort(), c.serverPort(), forth, forth)
}

// tcpEnding goes on sending after the connection has been closed or reset.
func (c *conversation) tcpEnding() {
	send := c.tcpSender()
	send(forth, layers.TCP{SYN: true})
	send(back, layers.TCP{SYN: true, ACK: true})
	send(forth, layers.TCP{ACK: true})
	closer, reset := c.oneIn(2), c.oneIn(2)
	send(closer, layers.TCP{ACK: true, FIN: !reset, RST: reset})
	send(!closer, layers.TCP{ACK: true, FIN: !reset})
}

func (c *conversation) tcpRefusal() {
	send := c.tcpSender()
	send(forth, layers.TCP{SYN: true, ECE: true, CWR: true})
	send(back, layers.TCP{RST: true, ACK: true})
}

// sendError sends an ICMP error that quotes a turn: the packet was too big, or its time was up.
func (c *conversation) sendError(reply bool, about turn) {
	kind := pick(c.dice, map[model.Family][][2]uint8{model.IPv4: {{3, 4}, {11, 0}}, model.IPv6: {{2, 0}, {3, 0}}}[c.family()]...)
	c.detail += fmt.Sprint(" type ", kind[0])
	c.sendICMP(reply, kind[0], kind[1], 0, about.frame[ethernetHeader:])
}

func (c *conversation) errorAboutRequest() {
	c.tcpSYN()
	c.sendError(back, c.turns[0])
}

func (c *conversation) errorAboutAnswer() {
	c.sendUDP(c.clientPort(), c.serverPort(), forth, back)
	c.sendError(forth, c.turns[1])
}

func (c *conversation) errorAboutNothing() {
	c.sendUDP(c.clientPort(), c.serverPort(), back)
	unsent := c.turns[0]
	c.turns = nil
	c.sendError(forth, unsent)
}

func (c *conversation) sctpHandshake() {
	port := c.serverPort()
	c.sendSCTPInit(port)
	acknowledgement := gopacket.Payload{2, 0, 0, 20, 0, 0, 0, 2, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1}
	c.sendIP(back, layers.IPProtocolSCTP,
		&layers.SCTP{SrcPort: layers.SCTPPort(port), DstPort: layers.SCTPPort(c.clientPort()), VerificationTag: 1}, acknowledgement)
}

// solicitation asks for the server's address, for the client's own, or whether the client's is free.
func (c *conversation) solicitation() {
	target, asker := pick(c.dice, c.server.ip, c.client.ip), c.client
	c.server = everyone[c.family()]
	if c.oneIn(3) {
		target, c.client.ip = asker.ip, map[model.Family]netip.Addr{model.IPv4: netip.IPv4Unspecified(), model.IPv6: netip.IPv6Unspecified()}[c.family()]
	}
	if c.family() == model.IPv6 {
		c.sendICMPv6(layers.ICMPv6TypeNeighborSolicitation, 24, target)
		return
	}
	c.sendARP(layers.EthernetTypeARP, layers.ARPRequest, target)
}

func (c *conversation) sendARP(kind layers.EthernetType, operation uint16, target netip.Addr) {
	c.sendFrame(forth, kind, &layers.ARP{
		AddrType: layers.LinkTypeEthernet, Protocol: layers.EthernetTypeIPv4, Operation: operation,
		SourceHwAddress: c.client.mac[:], SourceProtAddress: c.client.ip.AsSlice(),
		DstHwAddress: c.server.mac[:], DstProtAddress: target.AsSlice(),
	}, c.mark())
}

// groupControl joins a multicast group, or redirects the server.
func (c *conversation) groupControl() {
	const igmpReport, igmp = 0x16, 2
	switch redirect := c.oneIn(2); {
	case c.family() == model.IPv6 && redirect:
		c.sendICMPv6(layers.ICMPv6TypeRedirect, 40, netip.Addr{})
	case c.family() == model.IPv6:
		c.server = everyone[model.IPv6]
		c.sendICMPv6(pick[uint8](c.dice, layers.ICMPv6TypeMLDv1MulticastListenerReportMessage, layers.ICMPv6TypeMLDv2MulticastListenerReportMessageV2), 24, c.server.ip)
	case redirect:
		c.sendICMP(forth, layers.ICMPv4TypeRedirect, 1, 0, append(make(gopacket.Payload, 28), c.mark()...))
	default:
		c.sharedConnection = igmp
		c.server = identity{model.MAC{1, 0, 0x5e, 1, 2, 3}, netip.MustParseAddr("239.1.2.3")}
		c.sendIP(forth, igmp, gopacket.Payload{igmpReport, 0, 0, 0, 239, 1, 2, 3}, c.mark())
	}
}

// foreignFrame is RARP, as after a migration, or LLDP, whose MAC bridges keep to themselves.
func (c *conversation) foreignFrame() {
	const rarp, reverseRequest = 0x8035, 3
	if c.family() == model.IPv4 {
		c.server = everyone[model.IPv4]
		c.sendARP(rarp, reverseRequest, netip.IPv4Unspecified())
		return
	}
	c.server.mac = model.MAC{1, 0x80, 0xc2, 0, 0, 0x0e}
	c.sendFrame(forth, layers.EthernetTypeLinkLayerDiscovery, c.mark())
}
