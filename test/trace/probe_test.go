//go:build e2e

package trace

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"shunt/lab"
	"shunt/lab/labtest"
)

// packet is one of the packets in trace's JSON.
type packet struct {
	Protocol        string
	Source          netip.Addr
	SourcePort      uint16 `json:"source_port"`
	Destination     netip.Addr
	DestinationPort uint16 `json:"destination_port"`
}

// token marks one real packet, in a place that NAT leaves alone.
type token [4]byte

// protocols are those that an inbox takes.
var protocols = map[string]int{"tcp": 6, "udp": 17, "icmp": 1, "vrrp": 112, "253": 253}

func rawNetwork(protocol string, ipv6 bool) string {
	number := protocols[protocol]
	switch {
	case ipv6 && protocol == "icmp":
		return "ip6:58"
	case ipv6:
		return fmt.Sprintf("ip6:%d", number)
	}
	return fmt.Sprintf("ip4:%d", number)
}

// send sends a SYN, a datagram, an echo request or a few bytes. The sender's kernel routes it and finds the next hop.
func send(t *testing.T, from *lab.Namespace, p packet) (mark token) {
	t.Helper()
	_, _ = rand.Read(mark[:]) // It never fails.
	var ip gopacket.NetworkLayer = &layers.IPv4{SrcIP: p.Source.AsSlice(), DstIP: p.Destination.AsSlice()}
	if p.Source.Is6() {
		ip = &layers.IPv6{SrcIP: p.Source.AsSlice(), DstIP: p.Destination.AsSlice()}
	}
	var header gopacket.SerializableLayer
	payload := mark[:]
	switch {
	case p.Protocol == "tcp":
		tcp := &layers.TCP{SrcPort: layers.TCPPort(p.SourcePort), DstPort: layers.TCPPort(p.DestinationPort), SYN: true, Window: 1000}
		tcp.Seq, header, payload = binary.BigEndian.Uint32(mark[:]), tcp, nil
		labtest.Must(t, tcp.SetNetworkLayerForChecksum(ip))
	case p.Protocol == "udp":
		udp := &layers.UDP{SrcPort: layers.UDPPort(p.SourcePort), DstPort: layers.UDPPort(p.DestinationPort)}
		header = udp
		labtest.Must(t, udp.SetNetworkLayerForChecksum(ip))
	case p.Protocol != "icmp":
		header = gopacket.Payload("anything")
	case p.Source.Is4():
		header = &layers.ICMPv4{TypeCode: layers.CreateICMPv4TypeCode(layers.ICMPv4TypeEchoRequest, 0), Id: 1}
	default:
		icmp := &layers.ICMPv6{TypeCode: layers.CreateICMPv6TypeCode(layers.ICMPv6TypeEchoRequest, 0)}
		header, payload = icmp, append([]byte{0, 1, 0, 0}, payload...)
		labtest.Must(t, icmp.SetNetworkLayerForChecksum(ip))
	}
	buffer := gopacket.NewSerializeBuffer()
	labtest.Must(t, gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, header, gopacket.Payload(payload)))
	conn, err := from.ListenPacket(rawNetwork(p.Protocol, p.Source.Is6()), p.Source.String())
	labtest.Must(t, err)
	defer conn.Close()
	_, err = conn.WriteTo(buffer.Bytes(), &net.IPAddr{IP: p.Destination.AsSlice()})
	labtest.Must(t, err)
	return mark
}

type arrival struct {
	protocol string
	source   netip.Addr
	// segment starts at the transport header.
	segment []byte
}

// inbox keeps what a namespace receives.
type inbox struct {
	mu       sync.Mutex
	arrivals []arrival
}

func newInbox(t *testing.T, ns *lab.Namespace) *inbox {
	in := new(inbox)
	for protocol := range protocols {
		for _, ipv6 := range []bool{false, true} {
			conn, err := ns.ListenPacket(rawNetwork(protocol, ipv6), "")
			labtest.Must(t, err)
			t.Cleanup(func() { conn.Close() })
			go in.fill(protocol, conn)
		}
	}
	return in
}

func (in *inbox) fill(protocol string, conn net.PacketConn) {
	for buffer := make([]byte, 2048); ; {
		n, from, err := conn.ReadFrom(buffer)
		if err != nil {
			return
		}
		source, _ := netip.AddrFromSlice(from.(*net.IPAddr).IP)
		in.mu.Lock()
		in.arrivals = append(in.arrivals, arrival{protocol, source.Unmap(), bytes.Clone(buffer[:n])})
		in.mu.Unlock()
	}
}

func (in *inbox) find(protocol string, mark token) (arrival, bool) {
	in.mu.Lock()
	defer in.mu.Unlock()
	for _, a := range in.arrivals {
		if a.protocol == protocol && bytes.Contains(a.segment, mark[:]) {
			return a, true
		}
	}
	return arrival{}, false
}

// deliver sends packets until the latest has arrived, so that none is still on its way afterwards.
func (in *inbox) deliver(t *testing.T, from *lab.Namespace, p packet) (got arrival) {
	t.Helper()
	var mark token
	var sent time.Time
	labtest.For(t).Await(func() error {
		var arrived bool
		if got, arrived = in.find(p.Protocol, mark); arrived && !sent.IsZero() {
			return nil
		}
		if time.Since(sent) > 2*time.Second {
			mark, sent = send(t, from, p), time.Now()
		}
		return fmt.Errorf("%+v does not arrive", p)
	})
	return got
}
