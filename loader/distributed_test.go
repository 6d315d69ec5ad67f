package loader

import (
	"net/netip"
	"testing"

	"shunt/agent/model"
)

var ownDVRMAC, peerDVRMAC = model.MAC{0xfa, 0x16, 0x3f, 0, 0, 1}, model.MAC{0xfa, 0x16, 0x3f, 0, 0, 2}

// newDistributedRig distributes the rig's router. Its port on public becomes that of the node's fip- namespace.
func newDistributedRig(t *testing.T, hook Hook) routerRig {
	r := newRouterRig(t, hook)
	_, err := r.sw.SetDVRMACs(&model.DVRMACs{Local: ownDVRMAC, Remote: []model.MAC{peerDVRMAC}})
	must(t, err)
	leg := r.red.Ports[len(r.red.Ports)-1]
	leg.Owner, leg.Subnets = model.OwnerDistributedInterface, []model.PortSubnet{{Prefix: netip.MustParsePrefix("10.0.0.0/24"), Gateway: true}}
	r.write(r.red)
	r.router.Distributed, r.router.AgentGateway = true, r.router.Gateway
	r.router.FloatingIPs[1].Placement = model.PlacedCentrally
	must(t, r.routers.Add(Router{Router: r.router}))
	return r
}

func TestADistributedRouterLeavesTheNodeUnderTheNodesMAC(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newDistributedRig(t, hook)
		r.misses(r.red1, eastWest, "unconfirmed")
		r.sent(r.blue2, eastWestOut.with(func(p *packet) { p.from.mac = ownDVRMAC }))
		r.establish(r.red1, eastWest, r.blue2, eastWestOut)

		in, blue := packet{from: vm1, to: endpoint{redGateway.mac, blueRemote.ip}}, tunnel{from: here, to: peer, vni: blueVNI}
		r.misses(r.red1, in, "unconfirmed")
		r.sent(r.uplink, hop(in, endpoint{blueGateway.mac, vm1.ip}, blueRemote).through(blue))
		r.establish(r.red1, in, r.uplink, hop(in, endpoint{ownDVRMAC, vm1.ip}, blueRemote).through(blue))
	})
}

func TestWhatAnotherNodeRoutedGetsTheRoutersMACBack(t *testing.T) {
	in := packet{from: endpoint{peerDVRMAC, blueRemote.ip}, to: vm1}
	out := in.with(func(p *packet) { p.from.mac = redGateway.mac })
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newDistributedRig(t, hook)
		r.leaseInbound(in.through(fromPeer), r.red1, out)
		r.leaseInbound(in.through(tunnel{from: peer, to: here, vni: blueVNI}), r.blue1, in) // No router is distributed on blue.
	})

	// A guest that claims such a MAC cannot wait for that packet to confirm its own.
	r := newDistributedRig(t, XDP)
	r.misses(r.uplink, packet{from: in.from, to: remote}.through(fromPeer), "slow_destination")
	r.misses(r.redOpen, in, "unconfirmed")
	r.sent(r.red1, out)
	if r.counters().Leases != 0 {
		t.Fatal("the guest got a lease")
	}
}

func TestDistributedFloatingIPsCrossTwoNamespaces(t *testing.T) {
	twoHops := func(p packet, from, to endpoint) packet { return hop(p, from, to).with(func(p *packet) { p.ttl-- }) }
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newDistributedRig(t, hook)
		far, viaRouter := endpoint{upstream.mac, internet}, endpoint{redGateway.mac, internet}
		in, out := packet{from: far, to: endpoint{external.mac, floating1}}, packet{from: vm1, to: viaRouter}
		r.establish(r.nic, in, r.red1, twoHops(in, viaRouter, vm1))
		r.establish(r.red1, out, r.nic, twoHops(out, endpoint{external.mac, floating1}, far))
		r.misses(r.nic, in.with(func(p *packet) { p.ttl = 2 }), "ttl")
		r.misses(r.nic, packet{from: far, to: endpoint{external.mac, floating2}}, "slow_destination")
		// This address begins with the bytes of the floating IP.
		r.misses(r.nic, packet{from: far.v6(), to: at(23, "cb00:7115::")}, "slow_destination")

		must(t, r.routers.Suspend(r.router.ID))
		r.misses(r.nic, in, "suspended")
	})
}

func TestWhatNeedsSNATGoesBackIntoItsNetwork(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newDistributedRig(t, hook)
		r.router.SNATPorts = r.router.Interfaces[:1]
		// The SNAT namespace's port has the remote MAC.
		toSNAT := func(p packet) packet {
			p.from.mac, p.to.mac, p.ttl = ownDVRMAC, remote.mac, 63
			return p.through(toPeer)
		}
		out := packet{from: vm2, to: viaRed}
		for _, agentGateway := range []*model.Gateway{r.router.Gateway, nil} {
			r.router.AgentGateway = agentGateway
			must(t, r.routers.Add(Router{Router: r.router}))
			r.establish(r.red2, out, r.uplink, toSNAT(out))
			r.establish(r.red2, out.v6(), r.uplink, toSNAT(out.v6()))
		}

		// A floating IP of this node leaves here.
		r.router.AgentGateway = r.router.Gateway
		must(t, r.routers.Add(Router{Router: r.router}))
		out.from = vm1
		r.misses(r.red1, out, "unconfirmed")
		r.sent(r.uplink, toSNAT(out))
		r.misses(r.red1, out, "unconfirmed")
	})
}

func TestTheSNATNamespaceTakesWhatAnotherNodeRouted(t *testing.T) {
	r := newSNATRig(t, XDP)
	_, err := r.sw.SetDVRMACs(&model.DVRMACs{Local: ownDVRMAC, Remote: []model.MAC{peerDVRMAC}})
	must(t, err)
	in := masqueraded.with(func(p *packet) { p.from = endpoint{peerDVRMAC, vm2.ip} })
	r.misses(r.uplink, in.through(fromPeer), "untranslated")
	r.translates(in, masqueradedOut)
	r.establish(r.uplink, in.through(fromPeer), r.nic, masqueradedOut)
}
