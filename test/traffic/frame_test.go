//go:build e2e

package traffic_test

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/mdlayher/packet"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

const minFrame = 60

// An identity is what a frame claims to come from, or is sent to.
type identity struct {
	mac model.MAC
	ip  netip.Addr
}

func identity4(vm *lab.VM) identity { return identity{vm.MAC, vm.IPv4()} }
func identity6(vm *lab.VM) identity { return identity{vm.MAC, vm.IPv6()} }

func (c cloud) serialize(stack ...gopacket.SerializableLayer) []byte {
	c.Helper()
	buffer := gopacket.NewSerializeBuffer()
	c.Must(gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, stack...))
	return buffer.Bytes()
}

func (c cloud) ipFrame(from, to identity, protocol layers.IPProtocol, transport ...gopacket.SerializableLayer) []byte {
	c.Helper()
	ethernet := &layers.Ethernet{SrcMAC: from.mac[:], DstMAC: to.mac[:], EthernetType: layers.EthernetTypeIPv4}
	var ip interface {
		gopacket.NetworkLayer
		gopacket.SerializableLayer
	} = &layers.IPv4{Version: 4, TTL: 64, Protocol: protocol, SrcIP: from.ip.AsSlice(), DstIP: to.ip.AsSlice()}
	if from.ip.Is6() {
		ethernet.EthernetType = layers.EthernetTypeIPv6
		ip = &layers.IPv6{Version: 6, HopLimit: 255, NextHeader: protocol, SrcIP: from.ip.AsSlice(), DstIP: to.ip.AsSlice()}
	}
	if summed, ok := transport[0].(interface {
		SetNetworkLayerForChecksum(gopacket.NetworkLayer) error
	}); ok {
		c.Must(summed.SetNetworkLayerForChecksum(ip))
	}
	return c.serialize(append([]gopacket.SerializableLayer{ethernet, ip}, transport...)...)
}

func (c cloud) udpFrame(from, to identity, sourcePort, port uint16) []byte {
	c.Helper()
	udp := &layers.UDP{SrcPort: layers.UDPPort(sourcePort), DstPort: layers.UDPPort(port)}
	return c.ipFrame(from, to, layers.IPProtocolUDP, udp, gopacket.Payload("crafted"))
}

func (c cloud) synFrame(from, to identity, port uint16) []byte {
	c.Helper()
	tcp := &layers.TCP{SrcPort: layers.TCPPort(c.FreshPort()), DstPort: layers.TCPPort(port), SYN: true, Window: 1000}
	return c.ipFrame(from, to, layers.IPProtocolTCP, tcp)
}

func (c cloud) icmpFrame(from, to identity, kind uint8) []byte {
	c.Helper()
	id := c.FreshPort()
	if from.ip.Is6() {
		return c.icmp6Frame(from, to, kind, &layers.ICMPv6Echo{Identifier: id})
	}
	icmp := &layers.ICMPv4{TypeCode: layers.CreateICMPv4TypeCode(kind, 0), Id: id}
	return c.ipFrame(from, to, layers.IPProtocolICMPv4, icmp, gopacket.Payload(make([]byte, 12)))
}

func (c cloud) icmp6Frame(from, to identity, kind uint8, body gopacket.SerializableLayer) []byte {
	c.Helper()
	return c.ipFrame(from, to, layers.IPProtocolICMPv6, &layers.ICMPv6{TypeCode: layers.CreateICMPv6TypeCode(kind, 0)}, body)
}

// arpFrame is a reply that says where claim is.
func (c cloud) arpFrame(source model.MAC, claim, to identity) []byte {
	c.Helper()
	return c.serialize(
		&layers.Ethernet{SrcMAC: source[:], DstMAC: to.mac[:], EthernetType: layers.EthernetTypeARP},
		&layers.ARP{
			AddrType: layers.LinkTypeEthernet, Protocol: layers.EthernetTypeIPv4, Operation: layers.ARPReply,
			SourceHwAddress: claim.mac[:], SourceProtAddress: claim.ip.AsSlice(),
			DstHwAddress: to.mac[:], DstProtAddress: to.ip.AsSlice(),
		})
}

// A wire sends frames from one VM and watches for them in another. A switch must not change a frame, so they are
// recognised by their bytes.
type wire struct {
	c                cloud
	from, to         *lab.VM
	sender, receiver *packet.Conn

	mu      sync.Mutex
	arrived map[string]int
	// news tells a waiter that arrived has changed.
	news chan struct{}
}

func (c cloud) wire(from, to string) *wire {
	c.Helper()
	w := &wire{c: c, from: c.VM(from), to: c.VM(to), arrived: map[string]int{}, news: make(chan struct{}, 1)}
	var err error
	w.sender, err = w.from.ListenFrames(lab.GuestNIC)
	c.Must(err)
	w.receiver, err = w.to.ListenFrames(lab.GuestNIC)
	c.Must(err)
	c.Cleanup(w.close)
	go w.record()
	return w
}

func (w *wire) close() {
	w.sender.Close()
	w.receiver.Close()
}

func (w *wire) record() {
	for frame := make([]byte, 2048); ; {
		size, _, err := w.receiver.ReadFrom(frame)
		if err != nil {
			return
		}
		// The kernel's conntrack strips the padding that a short frame was sent with.
		clear(frame[size:])
		w.mu.Lock()
		w.arrived[string(frame[:max(size, minFrame)])]++
		w.mu.Unlock()
		select {
		case w.news <- struct{}{}:
		default:
		}
	}
}

func (w *wire) copies(frame []byte) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.arrived[string(frame)]
}

func (w *wire) send(frame []byte) {
	w.c.Helper()
	_, err := w.sender.WriteTo(frame, &packet.Addr{HardwareAddr: net.HardwareAddr(frame[:6])})
	w.c.Must(err)
}

// deliver sends a frame once, and waits for it.
func (w *wire) deliver(frame []byte) error {
	w.c.Helper()
	before := w.copies(frame)
	w.send(frame)
	for timeout := time.After(labtest.Patience); w.copies(frame) == before; {
		select {
		case <-w.news:
		case <-timeout:
			return errors.New("did not arrive")
		}
	}
	return nil
}

// frames are probes by their descriptions.
type frames map[string][]byte

func (w *wire) wantPassed(probes frames) {
	w.c.Helper()
	for what, frame := range probes {
		if err := w.deliver(frame); err != nil {
			w.c.Fatalf("%s from %s to %s: %v", what, w.from.Port, w.to.Port, err)
		}
	}
}

// wantDropped sends each probe several times, since only a flow's later packets could take the fast path. It puts
// tag into each, which the receiver would not see.
func (w *wire) wantDropped(probes frames, tag ...byte) {
	w.c.Helper()
	before := map[string]int{}
	for what, frame := range probes {
		before[what] = w.copies(frame)
	}
	for range 3 {
		for _, frame := range probes {
			w.send(slices.Concat(frame[:12], tag, frame[12:]))
		}
		w.c.barrier(w.from, w.to)
	}
	// Once this one has been recorded, so have all that arrived before it.
	w.wantPassed(frames{"the last barrier": w.c.udpFrame(identity4(w.from), identity4(w.to), w.c.FreshPort(), 7)})
	for what, frame := range probes {
		if w.copies(frame) != before[what] {
			w.c.Errorf("%s from %s reached %s", what, w.from.Port, w.to.Port)
		}
	}
}
