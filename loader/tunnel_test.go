package loader

import (
	"bytes"
	"testing"

	"github.com/gopacket/gopacket/layers"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

func TestOnlyAPlainOuterHeaderIsTakenOff(t *testing.T) {
	inbound := remoteUDP.reply()
	// These addresses begin with the bytes of the IPv4 ones.
	here6, peer6 := at(11, "c000:20b::"), at(12, "c000:20c::")
	over4, over6 := inbound.through(fromPeer), inbound.through(tunnel{from: peer6, to: here6, vni: redVNI})
	flip4 := func(offset int, bits byte) []byte {
		return withHeader(over4.bytes(), func(frame []byte) { frame[offset] ^= bits })
	}
	flip6 := func(offset int, bits byte) []byte {
		frame := over6.bytes()
		frame[offset] ^= bits
		return frame
	}
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		refuses := func(sound packet, frames map[string][]byte) {
			r.leaseInbound(sound, r.red1, inbound)
			for name, frame := range frames {
				if r.receive(r.uplink, frame) != nil {
					t.Errorf("forwarded with %s", name)
				}
				r.hits(r.uplink, sound, r.red1, inbound)
			}
		}
		refuses(over4, map[string][]byte{
			"another EtherType": flip4(12, 0x40),
			"options":           flip4(ipAt, 0x03),
			"a wrong length":    flip4(ipLengthAt+1, 1),
			"more fragments":    flip4(ipAt+6, 0x20),
			"another protocol":  flip4(ipAt+9, 1),
		})
		if hook == XDP { // TC leaves the counting to the tunnel device.
			r.frameMisses(r.uplink, flip4(transportAt+8, 0x80), "tunnel_header")
		}
		r.useUnderlay(here6, peer6)
		refuses(over6, map[string][]byte{
			"IPv4 for IPv6":         over4.bytes(),
			"another MAC over IPv6": flip6(5, 1),
			"another version":       flip6(ipAt, 0x10),
			"a wrong IPv6 length":   flip6(ipAt+5, 1),
			"another next header":   flip6(ipAt+6, 1),
		})
	})
}

func TestDecapsulationChangesNoECN(t *testing.T) {
	const notECT, ect1, ect0, congested = 0, 1, 2, 3
	r := newRig(t, XDP)
	r.establish(r.uplink, remoteUDP.reply().through(fromPeer), r.red1, remoteUDP.reply())
	for _, c := range []struct {
		outer, inner uint8
		fast         bool
	}{{notECT, ect0, true}, {ect0, ect0, true}, {ect1, ect0, false}, {congested, congested, false}} {
		p := remoteUDP.reply().with(func(p *packet) { p.tos = c.inner })
		if in := p.through(tunnel{from: peer, to: here, vni: redVNI, tos: c.outer}); c.fast {
			r.hits(r.uplink, in, r.red1, p)
		} else {
			r.misses(r.uplink, in, "tunnel_header")
		}
	}
}

func TestAnOuterFlowLabelIsNotRepeated(t *testing.T) {
	r := newRig(t, TC)
	r.useUnderlay(here.v6(), peer.v6())
	out := remoteUDP.through(tunnel{from: here.v6(), to: peer.v6(), vni: redVNI})
	labelled := out.bytes()
	labelled[ipAt+3] = 1
	r.misses(r.red1, remoteUDP, "unconfirmed")
	r.run(bpf.ShuntProgShuntConfirm, r.uplink, labelled)
	r.establish(r.red1, remoteUDP, r.uplink, out)
}

func TestTheTunnelDeviceForwardsOnlyWhatOVSWould(t *testing.T) {
	inbound := remoteUDP.reply().bytes()
	for _, ends := range [][3]endpoint{{here, peer, farPeer}, {here.v6(), peer.v6(), farPeer.v6()}} {
		r := newRig(t, TC)
		r.useUnderlay(ends[0], ends[1])
		program, sound := r.fastPath.collection.Programs[bpf.ShuntProgShuntTunnel], tunnel{from: ends[1], to: ends[0], vni: redVNI}
		entry := r.behindTunnel(program, sound)
		entry.forwards(t, inbound)
		if r.sent(r.red1, remoteUDP.reply()); !entry.forwards(t, inbound) {
			t.Fatalf("the flow from %s got no lease; misses: %v", sound.from.ip, r.counters().MissReasons)
		}
		for name, other := range map[string]door{
			"to another address":     r.behindTunnel(program, tunnel{from: sound.from, to: ends[2], vni: redVNI}),
			"with a congestion mark": r.behindTunnel(program, tunnel{from: sound.from, to: sound.to, vni: redVNI, tos: 3}),
			"with a tag":             r.behindTunnel(program, sound, pushTag...),
		} {
			if other.forwards(t, inbound) {
				t.Errorf("a packet %s was forwarded", name)
			}
		}
		if must(t, SetMode(r.settings.PinPath, Off)); entry.forwards(t, inbound) {
			t.Error("a packet passed the kill switch")
		}
	}
}

// shareUplink adds a network on the uplink itself, and moves blue's ports there.
func (r *rig) shareUplink(segment model.Segment, shared bool) {
	r.setUplink(here, shared)
	r.blue.Segment, r.blue.Exit, r.blue.Remotes = segment, r.attachment(r.uplink, 1500), nil
	r.write(r.blue)
}

func TestOnlyASharedUplinkCarriesPlainFrames(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r, inbound := newRig(t, hook), remoteUDP.reply()
		r.shareUplink(model.Segment{Type: model.NetworkFlat}, true)
		r.establish(r.uplink, inbound, r.blue1, inbound)

		// A tunnel's packet is never taken for the flat network's.
		unknownFlag := inbound.through(fromPeer).bytes()
		unknownFlag[transportAt+8] |= 0x80
		for _, frame := range [][]byte{inbound.through(fromPeer).bytes(), unknownFlag} {
			if r.receive(r.uplink, frame); r.counters().MissReasons["unknown_destination"] != 0 {
				t.Fatal("VXLAN was looked up in the flat network")
			}
		}

		r.shareUplink(model.Segment{Type: model.NetworkFlat}, false)
		r.misses(r.blue1, remoteUDP, "unconfirmed")
		before := r.counters()
		r.receive(r.uplink, inbound.bytes())
		r.sent(r.uplink, remoteUDP)
		if after := r.counters(); after.Hits != before.Hits || after.Misses != before.Misses || after.Leases != before.Leases {
			t.Fatalf("the counters went from %+v to %+v", before, after)
		}
	})
}

func TestLearningOneMACLeavesTheOthersAlone(t *testing.T) {
	r := newRig(t, XDP)
	r.shareUplink(model.Segment{Type: model.NetworkFlat}, true)
	r.misses(r.uplink, remoteUDP.reply(), "unconfirmed")
	r.misses(r.blue1, remoteUDP, "unconfirmed")
	r.sent(r.blue2, remoteUDP) // A flooded copy.
	r.establish(r.blue1, remoteUDP, r.uplink, remoteUDP)
	r.misses(r.uplink, packet{from: at(99, "10.0.0.99"), to: vm1}, "unconfirmed")
	r.hits(r.blue1, remoteUDP, r.uplink, remoteUDP)
}

func TestASenderIsAPortOrAMACBehindASegment(t *testing.T) {
	r := newBusyRig(t, XDP, 1024)
	r.shareUplink(model.Segment{Type: model.NetworkVLAN, ID: 7}, true)
	// flood says whether the input runs out of notes, although no MAC sends more than a few packets.
	flood := func(input maps.Ifindex, send func(packet) []byte) bool {
		before := r.counters().MissReasons["deferred"]
		for i := range 1500 {
			frame := send(packet{from: endpoint{model.MAC{2, 0, 0, 0, byte(i >> 8), byte(i)}, remote.ip}, to: vm2})
			r.receive(input, frame)
			r.receive(input, frame)
		}
		return r.counters().MissReasons["deferred"] > before
	}
	if flood(r.uplink, func(p packet) []byte { return p.through(fromPeer).bytes() }) {
		t.Error("the MACs behind a tunnel have one share")
	}
	if flood(r.uplink, func(p packet) []byte { return tagged(p.bytes(), layers.EthernetTypeDot1Q, 7) }) {
		t.Error("the MACs on a VLAN have one share")
	}
	if !flood(r.redOpen, packet.bytes) {
		t.Error("a port has got more notes by changing its MAC")
	}
}

func tagged(frame []byte, kind layers.EthernetType, tci uint16) []byte {
	return bytes.Join([][]byte{frame[:12], {byte(kind >> 8), byte(kind), byte(tci >> 8), byte(tci)}, frame[12:]}, nil)
}
