//go:build e2e && stock

package neutron

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"shunt/agent/model"
)

// An identity is what a frame claims to come from, or is sent to.
type identity struct {
	mac model.MAC
	ip  netip.Addr
}

func (i identity) String() string { return fmt.Sprint(i.mac, "/", i.ip) }

// A turn is one frame of a conversation.
type turn struct {
	reply bool
	frame []byte
}

// A conversation is a probe: frames that go back and forth in a fixed order, whether or not the earlier ones arrive.
type conversation struct {
	site
	dice
	// number makes its frames, and its connection, differ from those of all others.
	number         int
	client, server identity
	turns          []turn
	detail         string
	// sharedConnection is its IP protocol, if conntrack could take it for another between the same addresses.
	sharedConnection uint8
}

const forth, back = false, true

func (c *conversation) family() model.Family { return model.FamilyOf(c.client.ip) }

func (c *conversation) ends(reply bool) (from, to identity) {
	if reply {
		return c.server, c.client
	}
	return c.client, c.server
}

// mark ends a frame and tells it from all others. It has the form of a neighbour discovery option, a nonce.
func (c *conversation) mark() gopacket.Payload {
	return append(binary.BigEndian.AppendUint32([]byte{14, 1, 0}, uint32(c.number)), byte(len(c.turns)))
}

func (c *conversation) sendFrame(reply bool, kind layers.EthernetType, stack ...gopacket.SerializableLayer) {
	c.Helper()
	from, to := c.ends(reply)
	stack = append([]gopacket.SerializableLayer{&layers.Ethernet{SrcMAC: from.mac[:], DstMAC: to.mac[:], EthernetType: kind}}, stack...)
	buffer := gopacket.NewSerializeBuffer()
	c.Must(gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, stack...))
	c.turns = append(c.turns, turn{reply, buffer.Bytes()})
}

func (c *conversation) sendIP(reply bool, protocol layers.IPProtocol, stack ...gopacket.SerializableLayer) {
	c.Helper()
	from, to := c.ends(reply)
	kind := layers.EthernetTypeIPv4
	var ip interface {
		gopacket.NetworkLayer
		gopacket.SerializableLayer
	} = &layers.IPv4{Version: 4, TTL: 64, Id: uint16(len(c.turns)), Protocol: protocol, SrcIP: from.ip.AsSlice(), DstIP: to.ip.AsSlice()}
	if from.ip.Is6() {
		kind = layers.EthernetTypeIPv6
		ip = &layers.IPv6{Version: 6, HopLimit: 255, NextHeader: protocol, SrcIP: from.ip.AsSlice(), DstIP: to.ip.AsSlice()}
	}
	if summed, ok := stack[0].(interface {
		SetNetworkLayerForChecksum(gopacket.NetworkLayer) error
	}); ok {
		c.Must(summed.SetNetworkLayerForChecksum(ip))
	}
	c.sendFrame(reply, kind, append([]gopacket.SerializableLayer{ip}, stack...)...)
}

// clientPort lies clear of every server's port, so that no conversation is the reverse of another.
func (c *conversation) clientPort() uint16 { return uint16(20000 + c.number) }

// serverPort is in one of the rules' ranges, at its edge or just beyond.
func (c *conversation) serverPort() uint16 {
	r := pick(c.dice, parityPortRanges...)
	low, high := int(r.Min), int(r.Max)
	port := min(max(pick(c.dice, low-1, low, low+c.IntN(high-low+1), high, high+1), 1), 65535)
	c.detail = fmt.Sprint("port ", port)
	return uint16(port)
}

func (c *conversation) sendUDP(client, server uint16, directions ...bool) {
	for _, reply := range directions {
		udp := &layers.UDP{SrcPort: layers.UDPPort(client), DstPort: layers.UDPPort(server)}
		if reply {
			udp.SrcPort, udp.DstPort = udp.DstPort, udp.SrcPort
		}
		c.sendIP(reply, layers.IPProtocolUDP, udp, c.mark())
	}
}

func (c *conversation) udpStream() {
	c.sendUDP(c.clientPort(), c.serverPort(), forth, forth, forth, forth)
}

func (c *conversation) udpExchange() {
	c.sendUDP(c.clientPort(), c.serverPort(), forth, back, forth, back, forth, back)
}

// udpRefusal is a datagram, and the ICMP error that quotes it.
func (c *conversation) udpRefusal() {
	c.sendUDP(c.clientPort(), c.serverPort(), forth)
	quote := c.turns[0].frame[ethernetHeader:]
	if c.family() == model.IPv4 {
		c.sendICMP(back, layers.ICMPv4TypeDestinationUnreachable, layers.ICMPv4CodePort, 0, quote)
	} else {
		c.sendICMP(back, layers.ICMPv6TypeDestinationUnreachable, layers.ICMPv6CodePortUnreachable, 0, quote)
	}
}

// tcpSender returns a function that sends the next segment of a connection. All but a SYN carry data.
func (c *conversation) tcpSender() func(reply bool, flags layers.TCP) {
	ports := map[bool]layers.TCPPort{forth: layers.TCPPort(c.clientPort()), back: layers.TCPPort(c.serverPort())}
	next := map[bool]uint32{forth: c.Uint32(), back: c.Uint32()}
	return func(reply bool, tcp layers.TCP) {
		tcp.SrcPort, tcp.DstPort, tcp.Seq, tcp.Window = ports[reply], ports[!reply], next[reply], 8192
		if tcp.ACK {
			tcp.Ack = next[!reply]
		}
		var data gopacket.Payload
		if !tcp.SYN {
			data = c.mark()
		}
		next[reply] += uint32(max(len(data), 1))
		c.sendIP(reply, layers.IPProtocolTCP, &tcp, data)
	}
}

func (c *conversation) tcpSYN() { c.tcpSender()(forth, layers.TCP{SYN: true}) }

func (c *conversation) tcpConnection() {
	send := c.tcpSender()
	send(forth, layers.TCP{SYN: true})
	send(back, layers.TCP{SYN: true, ACK: true})
	for _, reply := range []bool{forth, back, forth, back, forth, back} {
		send(reply, layers.TCP{ACK: true})
	}
}

// tcpStray is a segment of no connection.
func (c *conversation) tcpStray() {
	c.tcpSender()(forth, pick(c.dice, layers.TCP{ACK: true}, layers.TCP{SYN: true, ACK: true}, layers.TCP{FIN: true}, layers.TCP{RST: true}))
}

func (c *conversation) sctpInit() { c.sendSCTPInit(c.serverPort()) }

func (c *conversation) sendSCTPInit(port uint16) {
	c.sharedConnection = uint8(layers.IPProtocolSCTP)
	chunk := gopacket.Payload{1, 0, 0, 20, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1}
	c.sendIP(forth, layers.IPProtocolSCTP,
		&layers.SCTP{SrcPort: layers.SCTPPort(c.clientPort()), DstPort: layers.SCTPPort(port)}, chunk)
}

// sendICMP sends a message whose second word starts with id.
func (c *conversation) sendICMP(reply bool, kind, code uint8, id uint16, body gopacket.Payload) {
	if c.family() == model.IPv4 {
		c.sendIP(reply, layers.IPProtocolICMPv4, &layers.ICMPv4{TypeCode: layers.CreateICMPv4TypeCode(kind, code), Id: id}, body)
		return
	}
	c.sendIP(reply, layers.IPProtocolICMPv6,
		&layers.ICMPv6{TypeCode: layers.CreateICMPv6TypeCode(kind, code)}, &layers.ICMPv6Echo{Identifier: id}, body)
}

var echoTypes = map[model.Family]struct{ request, reply uint8 }{model.IPv4: {8, 0}, model.IPv6: {128, 129}}

func (c *conversation) echoRequest() {
	c.sendICMP(forth, echoTypes[c.family()].request, 0, c.clientPort(), c.mark())
}

func (c *conversation) echo() {
	c.echoRequest()
	c.sendICMP(back, echoTypes[c.family()].reply, 0, c.clientPort(), c.mark())
}

func (c *conversation) icmp() {
	kind, code := pick(c.dice, parityICMPTypes[c.family()]...), uint8(c.IntN(2))
	c.detail = fmt.Sprintf("type %d code %d", kind, code)
	c.sendICMP(forth, kind, code, c.clientPort(), c.mark())
}

func (c *conversation) sendOtherProtocol(directions ...bool) {
	c.sharedConnection = pick(c.dice, parityProtocols...)
	c.detail = fmt.Sprint("number ", c.sharedConnection)
	for _, reply := range directions {
		c.sendIP(reply, layers.IPProtocol(c.sharedConnection), make(gopacket.Payload, 8), c.mark())
	}
}

func (c *conversation) otherProtocol()         { c.sendOtherProtocol(forth) }
func (c *conversation) otherProtocolExchange() { c.sendOtherProtocol(forth, back, forth) }

var dhcpPorts = map[model.Family]struct{ client, server uint16 }{model.IPv4: {68, 67}, model.IPv6: {546, 547}}

func (c *conversation) dhcpRequest() {
	c.sharedConnection = uint8(layers.IPProtocolUDP)
	c.sendUDP(dhcpPorts[c.family()].client, dhcpPorts[c.family()].server, forth)
}

func (c *conversation) dhcpOffer() {
	c.sharedConnection = uint8(layers.IPProtocolUDP)
	c.sendUDP(dhcpPorts[c.family()].server, dhcpPorts[c.family()].client, forth)
}

// everyone is where a family's broadcasts go.
var everyone = map[model.Family]identity{
	model.IPv4: {model.MAC{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}, netip.MustParseAddr("255.255.255.255")},
	model.IPv6: {model.MAC{0x33, 0x33, 0, 0, 0, 1}, netip.IPv6LinkLocalAllNodes()},
}

func (c *conversation) udpBroadcast() {
	c.server = everyone[c.family()]
	c.sendUDP(c.clientPort(), c.serverPort(), forth, forth)
}

func (c *conversation) dhcpDiscovery() {
	c.server = everyone[c.family()]
	if c.family() == model.IPv4 {
		c.client.ip = netip.IPv4Unspecified()
	}
	c.dhcpRequest()
}

func (c *conversation) arpReply() { c.sendARP(layers.EthernetTypeARP, layers.ARPReply, c.server.ip) }

// sendICMPv6 sends a message that has the given length before its options, and ends with an address if it has room.
func (c *conversation) sendICMPv6(kind uint8, length int, address netip.Addr) {
	c.detail = fmt.Sprint("type ", kind)
	const header = 8
	body := make(gopacket.Payload, length-header)
	if len(body) == address.BitLen()/8 {
		copy(body, address.AsSlice())
	}
	c.sendICMP(forth, kind, 0, 0, append(body, c.mark()...))
}

// advertisement says where the client's address is, or now and then claims the server's.
func (c *conversation) advertisement() {
	if c.family() == model.IPv4 {
		c.arpReply()
	} else {
		c.sendICMPv6(layers.ICMPv6TypeNeighborAdvertisement, 24, pick(c.dice, c.client.ip, c.client.ip, c.server.ip))
	}
}

// linkControl is the rest of neighbour discovery for IPv6, and for IPv4 an EtherType that no rule can name.
func (c *conversation) linkControl() {
	if c.family() == model.IPv4 {
		const experimental = 0x88b5
		c.sendFrame(forth, experimental, c.mark())
		return
	}
	lengths := map[uint8]int{
		layers.ICMPv6TypeMLDv1MulticastListenerQueryMessage: 24, layers.ICMPv6TypeRouterSolicitation: 8,
		layers.ICMPv6TypeRouterAdvertisement: 16, layers.ICMPv6TypeNeighborSolicitation: 24,
	}
	kind := pick[uint8](c.dice, layers.ICMPv6TypeMLDv1MulticastListenerQueryMessage, layers.ICMPv6TypeRouterSolicitation,
		layers.ICMPv6TypeRouterAdvertisement, layers.ICMPv6TypeNeighborSolicitation)
	c.sendICMPv6(kind, lengths[kind], c.server.ip)
}
