package loader

import (
	"net/netip"
	"testing"
	"time"

	"github.com/gopacket/gopacket/layers"

	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/bpf"
	"shunt/maps"
)

// subportVLAN is the one that pushTag gives.
const subportVLAN = blueVLAN

// makeSubport moves blue's first port onto the device of red's, with the same MAC and address.
func (r *rig) makeSubport() {
	r.blue.Ports[0].Device.Ifindex, r.blue.Ports[0].Device.VLAN = r.red1, subportVLAN
	r.write(r.blue)
	must(r.t, r.sw.Renew(r.blue.Ports[0].Device.Slot))
}

func (p packet) tagged(vlan uint16) packet {
	p.vlan = vlan
	return p
}

func TestATagChoosesATrunksPort(t *testing.T) {
	r := newRig(t, XDP)
	r.makeSubport()
	r.establish(r.red1, localUDP, r.red2, localUDP)
	r.misses(r.red1, localUDP.tagged(subportVLAN), "unconfirmed")
	r.sent(r.red2, localUDP)
	r.establish(r.red1, localUDP.tagged(subportVLAN), r.blue2, localUDP)
	r.misses(r.red1, localUDP.tagged(subportVLAN+1), "vlan_tag")
	r.frameMisses(r.red1, tagged(localUDP.tagged(subportVLAN).bytes(), layers.EthernetTypeDot1Q, subportVLAN), "not_ip")
	r.misses(r.red1, packet{from: vm2, to: remote, vlan: subportVLAN}, "foreign_source")

	// Without its tag, the answer has reached the parent.
	r.misses(r.blue2, localUDP.reply(), "unconfirmed")
	r.sent(r.red1, localUDP.reply())
	r.establish(r.blue2, localUDP.reply(), r.red1, localUDP.reply().tagged(subportVLAN))
}

func TestASubportsConnectionsOpenByItsOwnRules(t *testing.T) {
	r := newOpeningRig(t)
	r.network = &r.blue
	r.makeSubport()
	withTag := door{device: r.red1, program: r.before(r.fastPath.collection.Programs[bpf.ShuntProgShuntPort], pushTag...)}
	send := func(p packet) bool {
		r.OpenFor(9 * time.Second)
		return withTag.forwards(t, p.bytes())
	}
	pave := func() {
		stray := packet{from: vm1, to: vm2, tcp: "A", port: 999}
		send(stray)
		r.sent(r.blue2, stray)
	}
	if pave(); !send(datagram(vm1, vm2)) || r.entries()[0].Zone != blueZone {
		t.Fatalf("the subport has opened %+v", r.entries())
	}
	r.setRules(vm1, policy.Port{}, nil)
	if pave(); send(datagram(vm1, vm2)) {
		t.Error("the subport has sent by its parent's rules")
	}
}

func TestAPortMayHaveManySources(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newRig(t, hook)
		port, other := r.red.Ports[0].Port, at(9, "10.9.0.1").mac
		for i := range byte(100) {
			port.IPs = append(port.IPs, netip.AddrFrom4([4]byte{10, 0, 1, i}))
		}
		port.AddressPairs = []model.AddressPair{
			{MAC: other, Prefix: netip.MustParsePrefix("10.8.0.0/14")}, {MAC: vm1.mac, Prefix: netip.MustParsePrefix("fd00::900/120")},
		}
		r.write(r.red)
		for _, from := range []endpoint{at(1, "10.0.1.99"), at(9, "10.11.255.1"), at(1, "10.0.9.7").v6()} {
			p := packet{from: from, to: vm2}
			if from.ip.Is6() {
				p.to = vm2.v6()
			}
			r.establish(r.red1, p, r.red2, p)
			r.misses(r.blue1, p, "foreign_source")
			p.to.mac = open.mac
			r.misses(r.red2, p, "foreign_source")
		}
		for _, from := range []endpoint{at(1, "10.0.1.100"), at(9, "10.12.0.0"), at(1, "10.8.0.1"), at(9, "10.0.1.99")} {
			r.misses(r.red1, packet{from: from, to: vm2}, "foreign_source")
		}
		r.misses(r.red1, packet{from: at(1, "a00:163::"), to: vm2.v6()}, "foreign_source")
	})
}

// bondBlue makes blue a flat network on a bond of the NIC and a second leg.
func (r *rig) bondBlue() (second maps.Ifindex) {
	second = r.redOpen
	r.red.Ports = r.red.Ports[:2]
	r.write(r.red)
	r.blue.Segment, r.blue.Exit, r.blue.Remotes = model.Segment{Type: model.NetworkFlat}, r.attachment(r.nic, 1500), nil
	r.blue.OtherLegs = []maps.Ifindex{second}
	r.write(r.blue)
	return second
}

func TestAStrayIsCountedOnAnyLeg(t *testing.T) {
	r := newRig(t, XDP)
	second := r.bondBlue()
	p := packet{from: remote, to: vm1, port: 1000}
	client, server := r.connect(r.nic, p, r.blue1, p)
	client.wantSlow("A")
	server.wantSlow("A")
	client.wantFast("A", 100)
	client.input = second
	client.transmit("R", segment{seq: client.next + 1<<30})
	client.wantSeen(maps.Connection{Strays: 1})
}

func TestAFlowKeepsTheLegThatItWasSeenOn(t *testing.T) {
	r := newRig(t, XDP)
	second := r.bondBlue()
	r.establish(r.nic, remoteUDP.reply(), r.blue1, remoteUDP.reply())
	r.establish(r.blue1, remoteUDP, second, remoteUDP)
	// A MAC that is heard on both legs has not moved, and a leg that OVS may not listen to earns its own leases.
	r.misses(second, remoteUDP.reply(), "unconfirmed")
	r.hits(r.blue1, remoteUDP, second, remoteUDP)
}

func TestNoPathCrossesABondThatHashesConnections(t *testing.T) {
	r := newOpeningRig(t)
	r.red.Hashed = true
	r.write(r.red)
	must(t, r.sw.Renew(r.red.Exit.Slot))
	r.pave()
	r.want(datagram(vm1, vm2), forwarded)
	for _, p := range []packet{datagram(vm1, remote), datagram(remote, vm2)} {
		r.want(p, unhinted)
		r.deliver(p)
		r.want(p.next(), forwarded)
	}
}
