//go:build e2e

package traffic_test

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/mdlayher/packet"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

// A routedEnd is one end of a path through the router.
type routedEnd struct {
	name string
	identity
	// router is the MAC of the router's port on this end's network, and peer the other end's address as seen here.
	router model.MAC
	peer   netip.Addr
	frames *packet.Conn
}

// A routedProbe sends the same packet each time.
type routedProbe struct {
	// name is also in the packet's payload.
	name string
	send func()
	to   *routedEnd
	// frame is sent, and want must arrive. Both are nil for a socket's packet, whose checksum may be left to a NIC.
	frame, want []byte
}

const (
	ipv4IDOffset       = 14 + 4
	ipv4ChecksumOffset = 14 + 10
	udpChecksumOffset  = 14 + 20 + 6
	// craftedPorts are dropped behind the packet sockets, so that no kernel answers crafted frames.
	craftedPorts = "5000:5999"
)

func (r *routerLab) routedEnd(name string, router model.MAC, peer string) *routedEnd {
	end := &routedEnd{name: name, router: router, peer: netip.MustParseAddr(peer)}
	if name == "outside" {
		link, err := r.Outside.Link(lab.GuestNIC)
		r.Must(err)
		end.identity = identity{model.MAC(link.Attrs().HardwareAddr), lab.OutsideAddress.Addr()}
	} else {
		end.identity = identity4(r.VM(name))
	}
	var err error
	end.frames, err = r.At(name).ListenFrames(lab.GuestNIC)
	r.Must(err)
	r.Cleanup(func() { end.frames.Close() })
	return end
}

// crafted returns a probe whose frame must arrive with the router's MACs, a TTL one lower, and nothing else changed
// but addresses and checksums. transport is *layers.UDP or *layers.TCP.
func (r *routerLab) crafted(name string, from, to *routedEnd, transport gopacket.SerializableLayer, tail ...byte) routedProbe {
	build := func(source, destination identity, ttl uint8) []byte {
		ip := &layers.IPv4{
			Version: 4, TOS: 0x2a, Id: 4711, Flags: layers.IPv4DontFragment, TTL: ttl,
			SrcIP: source.ip.AsSlice(), DstIP: destination.ip.AsSlice(),
		}
		switch transport := transport.(type) {
		case *layers.UDP:
			ip.Protocol = layers.IPProtocolUDP
			r.Must(transport.SetNetworkLayerForChecksum(ip))
		case *layers.TCP:
			ip.Protocol = layers.IPProtocolTCP
			r.Must(transport.SetNetworkLayerForChecksum(ip))
		}
		ethernet := &layers.Ethernet{SrcMAC: source.mac[:], DstMAC: destination.mac[:], EthernetType: layers.EthernetTypeIPv4}
		return r.serialize(ethernet, ip, transport, gopacket.Payload(append(fmt.Appendf(nil, "%-64s", name), tail...)))
	}
	frame := build(from.identity, identity{from.router, from.peer}, 64)
	return routedProbe{name: name, to: to, frame: frame, want: build(identity{to.router, to.peer}, to.identity, 63), send: func() {
		_, err := from.frames.WriteTo(frame, &packet.Addr{HardwareAddr: from.router[:]})
		r.Must(err)
	}}
}

func (p routedProbe) withoutUDPChecksum() routedProbe {
	clear(p.frame[udpChecksumOffset:][:2])
	clear(p.want[udpChecksumOffset:][:2])
	return p
}

// arrival sends a probe, and returns the frame that arrives.
func (r *routerLab) arrival(probe routedProbe) []byte {
	r.Helper()
	probe.send()
	r.Must(probe.to.frames.SetReadDeadline(time.Now().Add(labtest.Patience)))
	for frame := make([]byte, 2048); ; {
		size, _, err := probe.to.frames.ReadFrom(frame)
		if err != nil {
			r.Fatalf("%s: %v", probe.name, err)
		}
		if frame := frame[:size]; bytes.HasPrefix(frame, probe.to.mac[:]) && bytes.Contains(frame, fmt.Appendf(nil, "%-64s", probe.name)) {
			if probe.want == nil {
				// A socket numbers its packets. The receiver's kernel checks their IP checksums.
				clear(frame[ipv4IDOffset:][:2])
				clear(frame[ipv4ChecksumOffset:][:2])
				finishUDPChecksum(frame)
			}
			return frame
		}
	}
}

// finishUDPChecksum does a NIC's work on a frame whose checksum field holds the right seed for it. The kernel does
// that work itself for a packet that goes up to ovs-vswitchd, so either path may show either form.
func finishUDPChecksum(frame []byte) {
	const addresses, datagram = 14 + 12, 14 + 20
	sum := func(data []byte, initial uint32) uint16 {
		return gopacket.FoldChecksum(gopacket.ComputeChecksum(data, initial))
	}
	field := frame[udpChecksumOffset:]
	if seed := ^sum(frame[addresses:datagram], uint32(layers.IPProtocolUDP)+uint32(len(frame)-datagram)); binary.BigEndian.Uint16(field) == seed {
		binary.BigEndian.PutUint16(field, cmp.Or(sum(frame[datagram:], 0), 0xffff))
	}
}

// probesBetween opens a flow of each kind from a to b, and returns probes for both of its directions.
func (r *routerLab) probesBetween(a, b *routedEnd) (probes []routedProbe) {
	udpPort, tcpPort, socketPort := layers.UDPPort(r.FreshPort()), layers.TCPPort(r.FreshPort()), int(r.FreshPort())+1000
	segment := func(syn, ack bool, sequence, acknowledged uint32) *layers.TCP {
		return &layers.TCP{SrcPort: tcpPort, DstPort: tcpPort, SYN: syn, ACK: ack, Seq: sequence, Ack: acknowledged, Window: 60000}
	}
	// Each of these carries 64 bytes.
	r.arrival(r.crafted("SYN", a, b, segment(true, false, 1000, 0)))
	r.arrival(r.crafted("SYN and ACK", b, a, segment(true, true, 2000, 1065)))
	for i, ends := range [][2]*routedEnd{{a, b}, {b, a}} {
		from, to := ends[0], ends[1]
		name := func(kind string) string { return fmt.Sprintf("%s from %s to %s", kind, from.name, to.name) }
		udp := &layers.UDP{SrcPort: udpPort, DstPort: udpPort}
		// With its own checksum appended, a datagram's checksum comes out as zero, which UDP writes as 0xffff.
		sum := r.crafted(name("UDP summing to zero"), from, to, udp, 0, 0).want[udpChecksumOffset:][:2]
		next := [2]uint32{1065, 2065}

		conn, err := r.At(from.name).DialWith(r.Deadline(), &net.Dialer{LocalAddr: &net.UDPAddr{Port: socketPort}}, "udp4", fmt.Sprint(from.peer, ":", socketPort))
		r.Must(err)
		r.Cleanup(func() { conn.Close() })
		probes = append(probes,
			r.crafted(name("TCP"), from, to, segment(false, true, next[i], next[1-i])),
			r.crafted(name("UDP"), from, to, udp, 1),
			r.crafted(name("UDP with no checksum"), from, to, udp).withoutUDPChecksum(),
			r.crafted(name("UDP summing to zero"), from, to, udp, sum...),
			routedProbe{name: name("a socket's UDP"), to: to, send: func() {
				_, err := fmt.Fprintf(conn, "%-64s", name("a socket's UDP"))
				r.Must(err)
			}})
	}
	return probes
}

func (r *routerLab) equalFrames() {
	for _, name := range []string{"outside", "near", "far", "green1"} {
		const rules = `for p in tcp udp; do iptables $0 INPUT -p $p --dport $1 -j DROP; done`
		r.Command(r.At(name), "sh", "-ec", rules, "-A", craftedPorts)
		r.Cleanup(func() { r.Command(r.At(name), "sh", "-ec", rules, "-D", craftedPorts) })
	}
	router := r.desired()
	public, blue, green := router.Gateway.MAC, router.Interfaces[0].MAC, router.Interfaces[1].MAC
	r.FastPath("off")
	var probes []routedProbe
	for _, ends := range [][2]*routedEnd{
		{r.routedEnd("outside", public, "203.0.113.10"), r.routedEnd("near", blue, "203.0.113.1")},
		{r.routedEnd("far", blue, "203.0.113.1"), r.routedEnd("outside", public, "203.0.113.11")},
		{r.routedEnd("green1", green, "10.1.0.11"), r.routedEnd("far", blue, "10.2.0.10")},
	} {
		probes = append(probes, r.probesBetween(ends[0], ends[1])...)
	}
	slow, hits := make([][]byte, len(probes)), r.hits()
	for i, probe := range probes {
		if slow[i] = r.arrival(probe); probe.want != nil && !bytes.Equal(slow[i], probe.want) {
			r.Fatalf("%s, through the namespace:\ngot  % x\nwant % x", probe.name, slow[i], probe.want)
		}
	}
	if r.hits() != hits {
		r.Fatal("the fast path was hit while it was off")
	}
	r.FastPath("on")
	for i, probe := range probes {
		r.awaitBypass(probe.name, 4, func() {
			for range 4 {
				if got := r.arrival(probe); !bytes.Equal(got, slow[i]) {
					r.Fatalf("%s:\nfast % x\nslow % x", probe.name, got, slow[i])
				}
			}
		})
	}
}
