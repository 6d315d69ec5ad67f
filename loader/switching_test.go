package loader

import (
	"bytes"
	"net/netip"
	"testing"

	"github.com/gopacket/gopacket/layers"

	"shunt/agent/model"
	"shunt/maps"
)

var (
	localUDP  = packet{from: vm1, to: vm2}
	localTCP  = packet{from: vm1, to: vm2, tcp: "A"}
	remoteUDP = packet{from: vm1, to: remote}
)

func TestOnlyAConfirmedFlowHits(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		for _, p := range []packet{localUDP, localTCP, localUDP.v6(), localTCP.v6()} {
			r := newRig(t, hook)
			r.misses(r.red1, p, "unconfirmed")
			r.establish(r.red1, p.next(), r.red2, p.next())
			r.misses(r.red2, p.reply(), "unconfirmed")
			r.misses(r.red1, p.with(func(p *packet) { p.port = 5002 }), "unconfirmed")
		}
	})
}

func TestAnotherPacketConfirmsNothing(t *testing.T) {
	r := newRig(t, TC)
	for name, other := range map[string]struct {
		output maps.Ifindex
		change func(*packet)
	}{
		"IP id":           {r.red2, func(p *packet) { p.id++ }},
		"length":          {r.red2, func(p *packet) { p.size = 33 }},
		"TTL":             {r.red2, func(p *packet) { p.ttl = 63 }},
		"DSCP":            {r.red2, func(p *packet) { p.tos = 0x10 }},
		"port":            {r.red2, func(p *packet) { p.port = 5002 }},
		"source MAC":      {r.red2, func(p *packet) { p.from.mac = open.mac }},
		"source address":  {r.red2, func(p *packet) { p.from.ip = open.ip }},
		"destination MAC": {r.redOpen, func(p *packet) { p.to.mac = open.mac }},
		"VLAN tag":        {r.red2, func(p *packet) { p.vlan = 7 }},
		"flooded copy":    {r.redOpen, func(*packet) {}},
		"flooded to peer": {r.uplink, func(p *packet) { p.tunnel = &toPeer }},
		"other network":   {r.blue2, func(*packet) {}},
	} {
		r.misses(r.red1, localUDP, "unconfirmed")
		r.sent(other.output, localUDP.with(other.change))
		if r.counters().Leases != 0 {
			t.Fatalf("%s: the flow got a lease", name)
		}
	}
	r.establish(r.red1, localUDP, r.red2, localUDP)
}

func TestNetworksWithEqualAddressesShareNoLease(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		r.establish(r.red1, localUDP, r.red2, localUDP)
		r.establish(r.blue1, localUDP, r.blue2, localUDP)
	})
}

func TestAPortIsPredictedOnlyForItsOwnSources(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		stranger := at(99, "10.0.1.99")
		for _, from := range []endpoint{open, {vm1.mac, open.ip}, {open.mac, vm1.ip}, stranger} {
			r.misses(r.red1, packet{from: from, to: vm2}, "foreign_source")
		}
		for _, from := range []endpoint{vm1, remote} {
			r.misses(r.redOpen, packet{from: from, to: vm2}, "foreign_source")
		}
		r.establish(r.redOpen, packet{from: stranger, to: vm2}, r.red2, packet{from: stranger, to: vm2})

		paired := packet{from: at(98, "10.0.2.7"), to: vm2}
		r.red.Ports[0].AddressPairs = []model.AddressPair{{MAC: paired.from.mac, Prefix: netip.MustParsePrefix("10.0.2.0/24")}}
		r.write(r.red)
		r.establish(r.red1, paired, r.red2, paired)
	})
}

func TestEqualNotesFromTwoInputsCancel(t *testing.T) {
	r := newRig(t, TC)
	shared := at(50, "10.0.0.50")
	for i := range 2 {
		r.red.Ports[i].AddressPairs = []model.AddressPair{{MAC: shared.mac, Prefix: netip.PrefixFrom(shared.ip, 32)}}
	}
	r.write(r.red)
	p := packet{from: shared, to: open}
	r.misses(r.red1, p, "unconfirmed")
	r.misses(r.red2, p, "contested")
	r.misses(r.red1, p, "contested")
	r.sent(r.redOpen, p)
	r.establish(r.red1, p.next(), r.redOpen, p.next())
	r.misses(r.red1, packet{from: vm1, to: shared}, "slow_destination")
}

func TestTheSlowPathKeeps(t *testing.T) {
	tcp := func(flags string) []byte { return localTCP.with(func(p *packet) { p.tcp = flags }).bytes() }
	ip := func(edit func(*layers.IPv4)) []byte { return localUDP.with(func(p *packet) { p.edit = edit }).bytes() }
	flip := func(frame []byte, offset int) []byte {
		frame[offset] ^= 0x40
		return frame
	}
	cases := []struct {
		reason string
		frame  []byte
	}{
		{"tcp_control", tcp("P")},
		{"fragment", ip(func(ip *layers.IPv4) { ip.Flags = layers.IPv4MoreFragments })},
		{"fragment", ip(func(ip *layers.IPv4) { ip.FragOffset = 8 })},
		{"ip_options", ip(func(ip *layers.IPv4) {
			ip.Options = []layers.IPv4Option{{OptionType: 148, OptionLength: 4, OptionData: []byte{0, 0}}}
		})},
		{"protocol", ip(func(ip *layers.IPv4) { ip.Protocol = layers.IPProtocolUDPLite })},
		{"oversize", localUDP.with(func(p *packet) { p.size = tenantMTU - 28 + 1 }).bytes()},
		{"multicast", localUDP.with(func(p *packet) { p.to.mac[0] |= 1 }).bytes()},
		{"vlan_tag", localUDP.with(func(p *packet) { p.vlan = 7 }).bytes()},
		{"service_port", localUDP.with(func(p *packet) { p.port = 67 }).bytes()},
		{"service_port", localTCP.with(func(p *packet) { p.port = 21 }).bytes()},
		{"unknown_destination", packet{from: vm1, to: at(99, "10.0.0.99")}.bytes()},
		{"not_ip", flip(localUDP.bytes(), 12)},
		{"malformed", flip(localUDP.bytes(), 24)}, // the IP checksum
		{"malformed", flip(localUDP.bytes(), 39)}, // the UDP length
		{"malformed", flip(localTCP.bytes(), 46)}, // the TCP header length
		{"malformed", localUDP.bytes()[:70]},
		{"malformed", append(localUDP.bytes(), 0)},
	}
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		r.establish(r.red1, localUDP, r.red2, localUDP)
		r.establish(r.red1, localTCP, r.red2, localTCP)
		for _, c := range cases {
			r.frameMisses(r.red1, c.frame, c.reason)
		}
		r.hits(r.red1, localTCP, r.red2, localTCP)
		r.frameMisses(r.red1, tcp("FA"), "tcp_control")
		for _, size := range []int{1, tenantMTU - 28} { // padded to Ethernet's minimum, and the largest
			p := localUDP.with(func(p *packet) { p.size = size })
			r.hits(r.red1, p, r.red2, p)
		}
	})
}

func TestASegmentedPacketIsJudgedByItsSegments(t *testing.T) {
	r := newRig(t, TC)
	r.establish(r.red1, localTCP, r.red2, localTCP)
	large := localTCP.with(func(p *packet) { p.size = 3000 })
	r.gsoSize = tenantMTU - 40
	r.hits(r.red1, large, r.red2, large)
	r.gsoSize++
	r.misses(r.red1, large, "oversize")
}

func TestEncapsulation(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		r.misses(r.red1, remoteUDP, "unconfirmed")
		r.sent(r.uplink, remoteUDP.through(tunnel{from: here, to: farPeer, vni: redVNI}))
		r.sent(r.uplink, remoteUDP.through(tunnel{from: here, to: peer, vni: blueVNI}))

		marked := tunnel{from: here, to: peer, vni: redVNI, tos: 0x28}
		r.establish(r.red1, remoteUDP, r.uplink, remoteUDP.through(marked))
		for inner, outer := range map[uint8]uint8{0: 0, 1: 1, 2: 2, 3: 2} {
			p := remoteUDP.with(func(p *packet) { p.tos, p.size = inner, 700 })
			marked.tos = 0x28 | outer
			r.hits(r.red1, p, r.uplink, p.through(marked))
		}
	})
}

// leaseInbound gets a lease for a packet from a tunnel. With TC the tunnel device's hook predicts those, and a test
// run cannot give it a tunnel key, so the XDP program stands in on the same maps.
func (r *rig) leaseInbound(in packet, output maps.Ifindex, out packet) {
	r.t.Helper()
	hooked := r.fastPath
	r.fastPath = load(r.t, r.settings, XDP)
	r.misses(r.uplink, in, "unconfirmed")
	r.fastPath = hooked
	r.sent(output, out)
	r.hits(r.uplink, in.next(), output, out.next())
}

func TestDecapsulation(t *testing.T) {
	inbound := remoteUDP.reply()
	via := func(change func(*tunnel)) []byte {
		outer := fromPeer
		change(&outer)
		return inbound.through(outer).bytes()
	}
	flip := func(offset int) []byte {
		frame := via(func(*tunnel) {})
		frame[offset] ^= 1
		return frame
	}
	for name, frame := range map[string][]byte{
		"another network":    via(func(o *tunnel) { o.vni = blueVNI }),
		"an unknown network": via(func(o *tunnel) { o.vni = 300 }),
		"another peer":       via(func(o *tunnel) { o.from = farPeer }),
		"an unknown peer":    via(func(o *tunnel) { o.from = at(14, "192.0.2.14") }),
		"another address":    via(func(o *tunnel) { o.to.ip = farPeer.ip }),
		"another MAC":        via(func(o *tunnel) { o.to.mac = farPeer.mac }),
		"congestion":         via(func(o *tunnel) { o.tos = 3 }),
		"a bad UDP checksum": flip(41),
		"a bad IP checksum":  flip(24),
		"another UDP port":   flip(37),
		"a bad UDP length":   flip(39),
		"an unknown flag":    flip(42),
		"a reserved bit":     flip(49),
	} {
		t.Run(name, func(t *testing.T) {
			forEachHook(t, func(t *testing.T, hook Hook) {
				r := newRig(t, hook)
				r.leaseInbound(inbound.through(fromPeer), r.red1, inbound)
				if r.receive(r.uplink, frame) != nil {
					t.Error("forwarded")
				}
			})
		})
	}
}

func TestATunnelsChecksum(t *testing.T) {
	for _, ends := range [][2]endpoint{{here, peer}, {here.v6(), peer.v6()}} {
		out, in := tunnel{from: ends[0], to: ends[1], vni: redVNI, checksum: true}, tunnel{from: ends[1], to: ends[0], vni: redVNI, checksum: true}
		r := newRig(t, XDP)
		r.useUnderlay(ends[0], ends[1])
		r.establish(r.red1, remoteUDP, r.uplink, remoteUDP.through(out))
		r.establish(r.uplink, remoteUDP.reply().through(in), r.red1, remoteUDP.reply())
		// Some are padded, some odd, and some end with a chunk of the sum.
		for size := 1; size <= tenantMTU-28; size += 1 + size/16 {
			p := remoteUDP.with(func(p *packet) { p.size = size })
			if got := r.receive(r.red1, p.bytes()); !bytes.Equal(got, p.through(out).bytes()) {
				t.Fatalf("%d bytes went out as\n%x", size, got)
			}
			frame := p.reply().through(in).bytes()
			if got := r.receive(r.uplink, frame); !bytes.Equal(got, p.reply().bytes()) {
				t.Fatalf("%d bytes came in as\n%x", size, got)
			}
			frame[len(frame)-1]++
			r.frameMisses(r.uplink, frame, "malformed")
		}

		r = newRig(t, TC)
		r.useUnderlay(ends[0], ends[1])
		for _, p := range []packet{remoteUDP, remoteUDP.v6()} {
			for _, p := range []packet{p, p.with(func(p *packet) { p.tcp = "A" }), p.with(func(p *packet) { p.ping = "request" })} {
				r.establish(r.red1, p, r.uplink, p.through(out))
				for p.size = 18; p.size < 1300; p.size += 1 + p.size/2 {
					p.id++
					r.hits(r.red1, p, r.uplink, p.through(out))
				}
			}
		}
		// TC has only the headers to go by.
		r.misses(r.red1, remoteUDP.with(func(p *packet) { p.zeroChecksum = true }), "tunnel_header")
		r.misses(r.red1, remoteUDP.with(func(p *packet) { p.size = 1 }), "tunnel_header")
		r.gsoSize = 1000
		r.misses(r.red1, remoteUDP.with(func(p *packet) { p.tcp, p.size = "A", 2000 }), "tunnel_header")
		r.gsoSize = 0
		r.leaseInbound(remoteUDP.reply().through(tunnel{from: in.from, to: in.to, vni: redVNI}), r.red1, remoteUDP.reply())
		if r.receive(r.uplink, remoteUDP.reply().through(in).bytes()) != nil {
			t.Error("TC forwarded a packet whose checksum it cannot verify")
		}
	}
}

func TestAGuestCannotSendAsATunnel(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		inbound := remoteUDP.reply()
		r.leaseInbound(inbound.through(fromPeer), r.red1, inbound)
		r.misses(r.redOpen, inbound.through(fromPeer), "unknown_destination")
	})
}

func TestATunnelIsPredictedOnlyForItsOwnMACs(t *testing.T) {
	r := newRig(t, XDP)
	r.misses(r.uplink, localUDP.through(fromPeer), "foreign_source")
	r.misses(r.uplink, remoteUDP.reply().through(tunnel{from: farPeer, to: here, vni: redVNI}), "foreign_source")
	must(t, r.sw.SetTunnel(vxlanTo(peer.ip), false))
	r.misses(r.uplink, remoteUDP.reply().through(fromPeer), "unknown_input")
}

func TestNothingOvertakesAPacketLeftToTheTunnelDevice(t *testing.T) {
	r := newRig(t, TC)
	inbound := packet{from: remote, to: vm1, tcp: "A"}
	r.fastPath.node.DecapsulatesSegmented = false
	must(t, r.fastPath.writeNode())
	r.leaseByTunnel(inbound, r.red1)
	for _, r.gsoSize = range []uint32{1000, 0} {
		if r.receive(r.uplink, inbound.through(fromPeer).bytes()) != nil {
			t.Fatalf("forwarded with a GSO size of %d", r.gsoSize)
		}
	}
}

func TestRemoteMACsAreLearnedWithoutL2Population(t *testing.T) {
	r := newRig(t, XDP)
	r.red.Remotes = nil
	r.write(r.red)
	r.misses(r.red1, remoteUDP, "unknown_destination")
	r.misses(r.uplink, packet{from: remote, to: endpoint{model.MAC{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}, vm1.ip}}.through(fromPeer), "multicast")

	r.misses(r.red1, remoteUDP, "unconfirmed")
	r.sent(r.uplink, remoteUDP.through(tunnel{from: here, to: farPeer, vni: redVNI}))
	r.establish(r.red1, remoteUDP, r.uplink, remoteUDP.through(toPeer))

	// The MAC moves, as that of an HA router does, and says so.
	announcement := packet{from: remote, to: endpoint{model.MAC{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}, remote.ip}}
	r.misses(r.uplink, announcement.through(fromPeer), "multicast")
	r.hits(r.red1, remoteUDP, r.uplink, remoteUDP.through(toPeer))
	r.misses(r.uplink, announcement.through(tunnel{from: farPeer, to: here, vni: redVNI}), "multicast")
	r.establish(r.red1, remoteUDP, r.uplink, remoteUDP.through(tunnel{from: here, to: farPeer, vni: redVNI}))

	// The MAC turns up behind a local port.
	r.misses(r.redOpen, remoteUDP.reply(), "unconfirmed")
	r.misses(r.red2, packet{from: vm2, to: remote}, "unknown_destination")
}

func TestDSCPMarking(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		r.red.Ports[0].QoS = model.QoS{MarkDSCP: true, DSCP: 26}
		r.write(r.red)
		withTOS := func(p packet, tos uint8) packet { return p.with(func(p *packet) { p.tos = tos }) }
		for _, p := range []packet{localUDP, localTCP.v6()} {
			r.misses(r.red1, p, "unconfirmed")
			r.sent(r.red2, p)
			r.establish(r.red1, p, r.red2, withTOS(p, 26<<2))
			r.hits(r.red1, withTOS(p, 2), r.red2, withTOS(p, 26<<2|2))
			r.establish(r.red1, withTOS(p, 46<<2), r.red2, withTOS(p, 26<<2))
			r.establish(r.red2, p.reply(), r.red1, p.reply())
		}
		r.establish(r.red1, remoteUDP, r.uplink, withTOS(remoteUDP, 26<<2).through(toPeer))
	})
}

func TestVLANNetwork(t *testing.T) {
	r := newRig(t, XDP)
	r.red.Segment, r.red.Exit, r.red.Remotes = model.Segment{Type: model.NetworkVLAN, ID: 101}, r.attachment(r.nic, 1500), nil
	r.write(r.red)
	onVLAN := func(p packet, vlan uint16) packet { return p.with(func(p *packet) { p.vlan = vlan }) }

	r.establish(r.nic, onVLAN(remoteUDP.reply(), 101), r.red1, remoteUDP.reply())
	r.misses(r.nic, onVLAN(remoteUDP.reply(), 102), "vlan_tag")
	r.misses(r.nic, remoteUDP.reply(), "unknown_input")
	r.establish(r.red1, remoteUDP, r.nic, onVLAN(remoteUDP, 101))
}

func TestAPacketMustFitItsInputToo(t *testing.T) {
	r := newRig(t, TC)
	r.red.Ports[0].Device.MTU = 1000
	r.write(r.red)
	r.establish(r.red1, localUDP, r.red2, localUDP)
	fitting := localUDP.with(func(p *packet) { p.size = 1000 - 28 })
	r.hits(r.red1, fitting, r.red2, fitting)
	r.misses(r.red1, fitting.with(func(p *packet) { p.size++ }), "oversize")
}
