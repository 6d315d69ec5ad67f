package loader

import (
	"maps"
	"net/netip"
	"testing"
	"time"

	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
)

const zoneOfVM1, zoneOfVM2 model.Zone = 4097, 4098

// useHybrid gives the red network's filtered ports zones of their own.
func (r *openingRig) useHybrid() {
	r.t.Helper()
	r.red.Hybrid, r.portOf(vm1.mac).Zone, r.portOf(vm2.mac).Zone = true, zoneOfVM1, zoneOfVM2
	r.write(r.red)
	r.setQuota(r.Capacity())
}

// wantInZones checks in which zones conntrack has a connection.
func (r *openingRig) wantInZones(first packet, zones ...model.Zone) {
	r.t.Helper()
	got, want := map[model.Zone]model.Tuple{}, map[model.Zone]model.Tuple{}
	for _, entry := range r.tracked() {
		got[entry.Zone] = entry.Original
	}
	for _, zone := range zones {
		want[zone] = first.tuple()
	}
	if !maps.Equal(got, want) {
		r.t.Fatalf("conntrack has %v, want %v", got, want)
	}
}

func TestAConnectionIsHandedOverIntoTheZonesOfItsPorts(t *testing.T) {
	for name, test := range map[string]struct {
		first packet
		zones []model.Zone
	}{
		"outbound":               {datagram(vm1, remote), []model.Zone{zoneOfVM1}},
		"inbound":                {datagram(remote, vm2), []model.Zone{zoneOfVM2}},
		"local":                  {datagram(vm2, vm1), []model.Zone{zoneOfVM1, zoneOfVM2}},
		"from an unguarded port": {datagram(open, vm1), []model.Zone{zoneOfVM1}},
	} {
		t.Run(name, func(t *testing.T) {
			forEachVersion(t, test.first, func(r *openingRig, p packet) {
				r.useHybrid()
				r.shakeHands(p)
				r.age(time.Second)
				must(r.t, r.Round(0))
				r.wantInZones(p.withTCP("S", 0, 0), test.zones...)
				r.want(p.withTCP("A", 101, 501), forwarded)

				// Whoever has no agent's memory finds the zones too.
				for _, entry := range r.tracked() {
					must(r.t, r.table.Delete(entry))
				}
				must(r.t, HandOverAll(r.settings.PinPath))
				r.wantInZones(p.withTCP("S", 0, 0), test.zones...)
				r.wantState(0)
			})
		})
	}
}

func TestAFixedAddressOpensOnlyAtItsOwnPort(t *testing.T) {
	r, pair := newOpeningRig(t), netip.MustParseAddr("10.0.0.77")
	for _, ip := range []netip.Addr{vm1.ip, pair} {
		r.portOf(vm2.mac).AddressPairs = append(r.portOf(vm2.mac).AddressPairs, model.AddressPair{MAC: vm2.mac, Prefix: netip.PrefixFrom(ip, 32)})
	}
	r.write(r.red)
	borrowing := []packet{
		datagram(endpoint{remote.mac, vm1.ip}, vm2), datagram(endpoint{open.mac, vm1.ip}, vm2), datagram(vm2, endpoint{remote.mac, vm1.ip}),
		datagram(endpoint{vm2.mac, vm1.ip}, remote), datagram(endpoint{vm2.mac, pair}, remote), datagram(remote, endpoint{vm2.mac, pair}),
	}
	// With one zone for the network, all of these may open.
	for _, p := range borrowing {
		r.want(p, forwarded)
		r.forgetConnections()
	}
	r.useHybrid()
	for i, p := range borrowing {
		p.fromPort += 1 + uint16(i)
		r.want(p, unhinted)
	}
	r.want(datagram(vm2, remote), forwarded)

	// Nor does a connection go on through another port that may use the address.
	p := datagram(vm1, remote)
	r.want(p, forwarded)
	p.from.mac = vm2.mac
	r.want(p, asOriginal)
}

func TestAPortWithItsOwnZoneKnowsOnlyItsOwnConnections(t *testing.T) {
	r, p := newOpeningRig(t), datagram(vm1, remote)
	const unreachable = 3
	r.want(p, forwarded)
	r.wantFrame(errorAbout(p, vm2, vm1, unreachable), asRelated)
	r.useHybrid()
	r.wantFrame(errorAbout(p, vm2, vm1, unreachable), unhinted)
	r.wantFrame(errorAbout(p, open, vm1, unreachable), asRelated)
	r.wantFrame(errorAbout(p.answer(), vm1, remote, unreachable), asRelated)
}

// Its entry may have the mark by which the hybrid firewall revokes it, so its packets must go on meeting conntrack.
func TestUDPFromAPortsZoneNeitherOpensNorGetsHints(t *testing.T) {
	r, p := newOpeningRig(t), datagram(remote, vm1)
	r.useHybrid()
	must(t, r.fastPath.Import(redZone, conntrack.Entry{Zone: zoneOfVM1, Original: p.tuple(), Timeout: testTimeouts.UDP}, testTimeouts))
	r.want(p.answer(), unhinted)
	r.want(p, unhinted)
	p.fromPort++
	r.want(p, forwarded)
}

// The peer's datagrams are dropped, but they keep the revoked entry in conntrack.
func TestARevokedFlowDoesNotOpenWhileItsPeerSends(t *testing.T) {
	r, p := newOpeningRig(t), datagram(remote, vm1)
	r.change(vm1, onlyOut)
	r.useHybrid()
	must(t, r.fastPath.Import(redZone, conntrack.Entry{Zone: zoneOfVM1, Original: p.tuple(), Timeout: testTimeouts.UDP}, testTimeouts))
	for range 3 {
		r.age(testTimeouts.UDPStream / 2)
		r.want(p, unhinted)
	}
	r.want(p.answer(), unhinted)
	r.age(2 * testTimeouts.UDPStream)
	r.want(p.answer(), forwarded)
}
