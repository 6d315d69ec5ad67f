package loader

import (
	"bytes"
	"testing"

	"github.com/gopacket/gopacket/layers"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// In a cache of one bucket, only the comparison of keys tells two flows apart.
func TestFlowsThatDifferInOneFieldHaveAnEntryEach(t *testing.T) {
	r := newRig(t, XDP, func(s *model.FastPathSettings) { s.MaxFlows = 2 })
	type way struct {
		input, output maps.Ifindex
		packet        packet
	}
	free := func(from, to endpoint) way { return way{r.redOpen, r.red2, packet{from: from, to: to}} }
	stranger, stranger6 := at(99, "10.0.0.99"), at(99, "fd00::99")
	tunnelled := func(from endpoint) way {
		return way{r.uplink, r.red2, packet{from: stranger, to: vm2}.through(tunnel{from: from, to: here, vni: redVNI})}
	}
	for name, ways := range map[string][2]way{
		"input":            {{r.red1, r.red2, localUDP}, {r.blue1, r.blue2, localUDP}},
		"peer":             {tunnelled(peer), tunnelled(farPeer)},
		"destination MAC":  {{r.red1, r.red2, localUDP}, {r.red1, r.redOpen, packet{from: vm1, to: endpoint{open.mac, vm2.ip}}}},
		"source MAC":       {free(stranger, vm2), free(at(98, "10.0.0.99"), vm2)},
		"source":           {free(stranger, vm2), free(at(99, "10.0.0.98"), vm2)},
		"destination":      {free(stranger, vm2), free(stranger, at(2, "10.0.0.98"))},
		"IPv6 source":      {free(stranger6, vm2.v6()), free(at(99, "fd00::98"), vm2.v6())},
		"IPv6 destination": {free(stranger6, vm2.v6()), free(stranger6, at(2, "fd00::98"))},
		"version of IP":    {free(at(99, "a00:63::"), at(2, "a00:2::")), free(stranger, vm2)},
		"DSCP":             {{r.red1, r.red2, localUDP.v6()}, {r.red1, r.red2, packet{from: vm1, to: vm2, tos: 0x28}.v6()}},
	} {
		t.Log(name)
		r.eachFlow(func(flow *bpf.ShuntFlow) { *flow = bpf.ShuntFlow{} })
		delivered := func(w way) packet { return w.packet.with(func(p *packet) { p.tunnel = nil }) }
		for _, w := range ways {
			r.establish(w.input, w.packet, w.output, delivered(w))
		}
		r.hits(ways[0].input, ways[0].packet, ways[0].output, delivered(ways[0]))
	}
}

func TestEveryPartOfASourceCounts(t *testing.T) {
	r := newRig(t, TC)
	for i := range vm1.mac {
		r.misses(r.red1, localUDP.with(func(p *packet) { p.from.mac[i] ^= 0x40 }), "foreign_source")
	}
	r.misses(r.red1, localUDP.with(func(p *packet) { p.from.mac = model.MAC{} }), "foreign_source")
	r.misses(r.red1, localUDP.with(func(p *packet) { p.from.ip = open.ip }), "foreign_source")
	r.misses(r.redOpen, localUDP.with(func(p *packet) { p.from.mac[0] |= 1 }), "foreign_source")
	r.misses(r.red1, localUDP.with(func(p *packet) { p.fromPort = 67 }), "service_port")
	r.misses(r.nic, localUDP.with(func(p *packet) { p.to.mac[0] |= 1 }), "multicast")
}

// Offsets in an untagged frame with IPv4.
const (
	ipAt        = 14
	ipLengthAt  = ipAt + 2
	transportAt = ipAt + 20
)

// withHeader returns a copy of an IPv4 frame after a change, with its header's checksum made right.
func withHeader(frame []byte, change func(frame []byte)) []byte {
	frame = bytes.Clone(frame)
	change(frame)
	header := frame[ipAt:transportAt]
	clear(header[10:12])
	sum := 0
	for i := 0; i < len(header); i += 2 {
		sum += int(header[i])<<8 | int(header[i+1])
	}
	sum = 0xffff - sum%0xffff
	header[10], header[11] = byte(sum>>8), byte(sum)
	return frame
}

func TestLengthsMustAgree(t *testing.T) {
	padded := localTCP.with(func(p *packet) { p.size = 1 }).bytes()
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		r.establish(r.red1, localTCP, r.red2, localTCP)
		for _, change := range []func([]byte){
			func(frame []byte) { frame[ipLengthAt+1] = 19 },
			func(frame []byte) { frame[ipLengthAt+1] = 47 },
			func(frame []byte) { frame[transportAt+12] = 6 << 4 },
			func(frame []byte) { frame[ipAt] = 0x44 },
			func(frame []byte) { frame[ipAt] = 0x66 },
		} {
			r.frameMisses(r.red1, withHeader(padded, change), "malformed")
		}
	})
}

// The parser gives up before it has read the ports, which leaves them zero.
func TestAMalformedPacketIsNotTakenForAFlowWithPortsOfZero(t *testing.T) {
	// A TCP header that is longer than its packet is the last thing to be noticed.
	frames := func(p packet) (sound, malformed []byte) {
		sound = p.bytes()
		clear(sound[transportAt:][:4])
		malformed = bytes.Clone(sound)
		if malformed[transportAt+4]++; p.tcp != "" {
			malformed[transportAt+4], malformed[transportAt+12] = 0, 15<<4
		}
		return sound, malformed
	}
	r := newRig(t, TC, withUplinkXDP)
	r.plugTap()
	sound, malformed := frames(localTCP)
	r.frameMisses(r.red1, sound, "unconfirmed")
	r.run(bpf.ShuntProgShuntConfirm, r.red2, malformed)
	r.frameMisses(r.red1, sound, "unconfirmed")
	if r.run(bpf.ShuntProgShuntConfirm, r.red2, sound); r.receive(r.red1, sound) == nil {
		t.Fatal("the flow got no lease")
	}
	r.frameMisses(r.red1, malformed, "malformed")

	sound, malformed = frames(remoteUDP.reply())
	r.tunnelDoor().forwards(t, sound)
	if r.run(bpf.ShuntProgShuntConfirm, r.red1, sound); r.native(fromPeer.wrap(sound)) == nil {
		t.Fatal("the flow from the tunnel got no lease")
	}
	if r.native(fromPeer.wrap(malformed)) != nil || r.receive(r.uplink, fromPeer.wrap(malformed)) != nil {
		t.Fatal("a malformed packet from the tunnel was forwarded")
	}
}

func TestATagWithoutAVLANIsNotOverlooked(t *testing.T) {
	r := newRig(t, XDP)
	r.establish(r.red1, localUDP, r.red2, localUDP)
	r.frameMisses(r.red1, tagged(localUDP.bytes(), layers.EthernetTypeDot1Q, 0), "vlan_tag")
}

func TestOnlyAFreshNoteOfTheSamePacketContests(t *testing.T) {
	r := newBusyRig(t, TC, 1024)
	// So many notes cannot all have a place to themselves.
	for port := 1000; port < 2000; port++ {
		r.receive(r.red1, toPort(port).bytes())
	}
	if contested := r.counters().MissReasons["contested"]; contested != 0 {
		t.Fatalf("%d notes of different packets have contested each other", contested)
	}

	r = newRig(t, XDP)
	p := packet{from: at(99, "10.0.0.99"), to: vm2}
	r.establish(r.redOpen, p, r.red2, p)
	r.misses(r.uplink, p.through(fromPeer), "unconfirmed")
	r.misses(r.uplink, p.through(tunnel{from: farPeer, to: here, vni: redVNI}), "contested")
	if r.sent(r.red2, p); r.counters().Leases != 1 {
		t.Fatal("a contested note has earned a lease")
	}
}
