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

// packet describes a frame. gopacket builds it, so lengths and checksums come from outside the code under test.
type packet struct {
	from, to endpoint
	// tcp holds the flags, as in "SA". A packet without it is UDP.
	tcp          string
	port         uint16
	id           uint16
	ttl, tos     uint8
	size         int
	vlan         uint16
	zeroChecksum bool
	edit         func(*layers.IPv4)
	tunnel       *tunnel
}

type tunnel struct {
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

func (p packet) reply() packet {
	p.from, p.to = p.to, p.from
	return p
}

func (p packet) bytes() []byte {
	ip := &layers.IPv4{
		Version: 4, TTL: cmp.Or(p.ttl, 64), TOS: p.tos, Id: p.id, Flags: layers.IPv4DontFragment,
		Protocol: layers.IPProtocolUDP, SrcIP: p.from.ip.AsSlice(), DstIP: p.to.ip.AsSlice(),
	}
	ethernet := &layers.Ethernet{SrcMAC: p.from.mac[:], DstMAC: p.to.mac[:], EthernetType: layers.EthernetTypeIPv4}
	stack := []gopacket.SerializableLayer{ethernet}
	if p.vlan != 0 {
		ethernet.EthernetType = layers.EthernetTypeDot1Q
		stack = append(stack, &layers.Dot1Q{VLANIdentifier: p.vlan, Type: layers.EthernetTypeIPv4})
	}
	transport := p.transport(ip)
	if p.edit != nil {
		p.edit(ip)
	}
	payload := make([]byte, cmp.Or(p.size, 32))
	for i := range payload {
		payload[i] = byte(i) + byte(p.id)
	}
	frame := serialize(append(stack, ip, transport, gopacket.Payload(payload))...)
	if p.zeroChecksum {
		clear(frame[len(frame)-len(payload)-2:][:2])
	}
	if p.tunnel != nil {
		return p.tunnel.wrap(frame)
	}
	return frame
}

func (p packet) transport(ip *layers.IPv4) gopacket.SerializableLayer {
	port := cmp.Or(p.port, 5001)
	if p.tcp == "" {
		udp := &layers.UDP{SrcPort: 40000, DstPort: layers.UDPPort(port)}
		_ = udp.SetNetworkLayerForChecksum(ip)
		return udp
	}
	ip.Protocol = layers.IPProtocolTCP
	tcp := &layers.TCP{SrcPort: 40000, DstPort: layers.TCPPort(port), Seq: 1000 * uint32(p.id), Window: 512}
	for _, flag := range p.tcp {
		*map[rune]*bool{'S': &tcp.SYN, 'A': &tcp.ACK, 'F': &tcp.FIN, 'R': &tcp.RST, 'P': &tcp.PSH}[flag] = true
	}
	_ = tcp.SetNetworkLayerForChecksum(ip)
	return tcp
}

func (t *tunnel) wrap(inner []byte) []byte {
	ip := &layers.IPv4{
		Version: 4, TTL: 64, TOS: t.tos, Flags: layers.IPv4DontFragment, Protocol: layers.IPProtocolUDP,
		SrcIP: t.from.ip.AsSlice(), DstIP: t.to.ip.AsSlice(),
	}
	udp := &layers.UDP{SrcPort: 51234, DstPort: 4789}
	_ = udp.SetNetworkLayerForChecksum(ip)
	frame := serialize(
		&layers.Ethernet{SrcMAC: t.from.mac[:], DstMAC: t.to.mac[:], EthernetType: layers.EthernetTypeIPv4},
		ip, udp, &layers.VXLAN{ValidIDFlag: true, VNI: t.vni}, gopacket.Payload(inner))
	if !t.checksum {
		clear(frame[40:42])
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
