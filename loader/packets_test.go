package loader

import (
	"cmp"
	"net/netip"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"shunt/agent/model"
)

// endpoint is a MAC and an address that packets are sent from or to.
type endpoint struct {
	mac model.MAC
	ip  netip.Addr
}

func at(lastOfMAC byte, ip string) endpoint {
	return endpoint{model.MAC{0xfa, 0x16, 0x3e, 0, 0, lastOfMAC}, netip.MustParseAddr(ip)}
}

// v6 returns the endpoint with an IPv6 address that ends as its IPv4 one does: 10.0.1.2 becomes fd00::102.
func (e endpoint) v6() endpoint {
	ip := e.ip.As4()
	return endpoint{e.mac, netip.AddrFrom16([16]byte{0: 0xfd, 14: ip[2], 15: ip[3]})}
}

// packet describes a frame. gopacket builds it, so lengths and checksums come from outside the code under test.
type packet struct {
	from, to endpoint
	// tcp holds the flags, as in "SA". A packet without it is UDP.
	tcp string
	// ping is "request" or "reply" for an ICMP echo, whose identifier is fromPort.
	ping     string
	port     uint16
	fromPort uint16
	id       uint16
	ttl, tos uint8
	size     int
	// segment replaces the TCP numbers, window and payload that a packet has by default.
	segment      *segment
	vlan         uint16
	zeroChecksum bool
	edit         func(*layers.IPv4)
	edit6        func(*layers.IPv6)
	tunnel       *tunnel
}

type segment struct {
	seq, ack     uint32
	size         int
	windowClosed bool
}

type tunnel struct {
	// kind is VXLAN if it is empty.
	kind     model.NetworkType
	from, to endpoint
	vni      uint32
	tos      uint8
	checksum bool
}

// next returns a later packet of the same flow.
func (p packet) next() packet {
	p.id++
	return p
}

func (p packet) with(change func(*packet)) packet {
	change(&p)
	return p
}

func (p packet) through(t tunnel) packet {
	p.tunnel = &t
	return p
}

func (p packet) v6() packet {
	p.from, p.to = p.from.v6(), p.to.v6()
	return p
}

func (p packet) reply() packet {
	p.from, p.to = p.to, p.from
	return p
}

type networkLayer interface {
	gopacket.NetworkLayer
	gopacket.SerializableLayer
}

// headers returns the layers up to and including IP.
func (p packet) headers() (stack []gopacket.SerializableLayer, ip networkLayer) {
	protocol, etherType := layers.IPProtocolUDP, layers.EthernetTypeIPv4
	if p.tcp != "" {
		protocol = layers.IPProtocolTCP
	}
	if p.ping != "" {
		protocol = map[bool]layers.IPProtocol{false: layers.IPProtocolICMPv4, true: layers.IPProtocolICMPv6}[p.from.ip.Is6()]
	}
	source, destination, ttl := p.from.ip.AsSlice(), p.to.ip.AsSlice(), cmp.Or(p.ttl, 64)
	if p.from.ip.Is6() {
		ipv6 := &layers.IPv6{Version: 6, HopLimit: ttl, TrafficClass: p.tos, FlowLabel: uint32(p.id), NextHeader: protocol, SrcIP: source, DstIP: destination}
		if ip, etherType = ipv6, layers.EthernetTypeIPv6; p.edit6 != nil {
			p.edit6(ipv6)
		}
	} else {
		ipv4 := &layers.IPv4{Version: 4, TTL: ttl, TOS: p.tos, Id: p.id, Flags: layers.IPv4DontFragment, Protocol: protocol, SrcIP: source, DstIP: destination}
		if ip = ipv4; p.edit != nil {
			p.edit(ipv4)
		}
	}
	ethernet := &layers.Ethernet{SrcMAC: p.from.mac[:], DstMAC: p.to.mac[:], EthernetType: etherType}
	if stack = append(stack, ethernet); p.vlan != 0 {
		ethernet.EthernetType = layers.EthernetTypeDot1Q
		stack = append(stack, &layers.Dot1Q{VLANIdentifier: p.vlan, Type: etherType})
	}
	return append(stack, ip), ip
}

func (p packet) bytes() []byte {
	stack, ip := p.headers()
	payload := make([]byte, cmp.Or(p.size, 32))
	if p.segment != nil {
		payload = make([]byte, p.segment.size)
	}
	for i := range payload {
		payload[i] = byte(i) + byte(p.id)
	}
	if stack = append(stack, p.transport(ip)); p.ping != "" && p.from.ip.Is6() {
		stack = append(stack, &layers.ICMPv6Echo{Identifier: cmp.Or(p.fromPort, 40000), SeqNumber: p.id})
	}
	frame := serialize(append(stack, gopacket.Payload(payload))...)
	if p.zeroChecksum {
		clear(frame[len(frame)-len(payload)-2:][:2])
	}
	if p.tunnel != nil {
		return p.tunnel.wrap(frame)
	}
	return frame
}

func (p packet) transport(ip networkLayer) gopacket.SerializableLayer {
	fromPort, port := cmp.Or(p.fromPort, 40000), cmp.Or(p.port, 5001)
	switch {
	case p.ping != "" && p.from.ip.Is6():
		icmp := &layers.ICMPv6{TypeCode: layers.CreateICMPv6TypeCode(map[string]uint8{"request": 128, "reply": 129}[p.ping], 0)}
		_ = icmp.SetNetworkLayerForChecksum(ip)
		return icmp
	case p.ping != "":
		return &layers.ICMPv4{TypeCode: layers.CreateICMPv4TypeCode(map[string]uint8{"request": 8}[p.ping], 0), Id: fromPort, Seq: p.id}
	case p.tcp == "":
		udp := &layers.UDP{SrcPort: layers.UDPPort(fromPort), DstPort: layers.UDPPort(port)}
		_ = udp.SetNetworkLayerForChecksum(ip)
		return udp
	}
	tcp := &layers.TCP{SrcPort: layers.TCPPort(fromPort), DstPort: layers.TCPPort(port), Seq: 1000 * uint32(p.id), Window: 512}
	if s := p.segment; s != nil {
		tcp.Seq, tcp.Ack = s.seq, s.ack
		if s.windowClosed {
			tcp.Window = 0
		}
	}
	for _, flag := range p.tcp {
		*map[rune]*bool{'S': &tcp.SYN, 'A': &tcp.ACK, 'F': &tcp.FIN, 'R': &tcp.RST, 'P': &tcp.PSH, 'U': &tcp.URG}[flag] = true
	}
	_ = tcp.SetNetworkLayerForChecksum(ip)
	return tcp
}

func (t *tunnel) wrap(inner []byte) []byte {
	outer := packet{from: t.from, to: t.to, tos: t.tos}
	if t.kind == model.NetworkGRE {
		outer.edit = func(ip *layers.IPv4) { ip.Protocol = layers.IPProtocolGRE }
		stack, _ := outer.headers()
		gre := &layers.GRE{KeyPresent: true, Key: t.vni, Protocol: layers.EthernetTypeTransparentEthernetBridging}
		return serialize(append(stack, gre, gopacket.Payload(inner))...)
	}
	stack, ip := outer.headers()
	udp := &layers.UDP{SrcPort: 51234, DstPort: 4789}
	_ = udp.SetNetworkLayerForChecksum(ip)
	var header gopacket.SerializableLayer = &layers.VXLAN{ValidIDFlag: true, VNI: t.vni}
	if t.kind == model.NetworkGeneve {
		udp.DstPort, header = 6081, &layers.Geneve{Protocol: layers.EthernetTypeTransparentEthernetBridging, VNI: t.vni}
	}
	frame := serialize(append(stack, udp, header, gopacket.Payload(inner))...)
	if !t.checksum {
		const checksumAndVXLAN = 2 + 8
		clear(frame[len(frame)-len(inner)-checksumAndVXLAN:][:2])
	}
	return frame
}

func serialize(stack ...gopacket.SerializableLayer) []byte {
	buffer := gopacket.NewSerializeBuffer()
	if err := gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, stack...); err != nil {
		panic(err)
	}
	return buffer.Bytes()
}
