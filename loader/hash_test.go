package loader

import (
	"fmt"
	"net/netip"
	"testing"

	"shunt/bpf"
)

// Each family has more flows than a bucket has entries, and differs in bits that a careless hash would lose.
func TestNoFlowsCollideUnderEverySeed(t *testing.T) {
	r := newRig(t, TC)
	for seed := range uint64(3) {
		r.fastPath.node.Seed = seed + 1
		must(t, r.fastPath.writeNode())

		// The top bit of one word, together with the bit of the next to which a byte swap takes it.
		for n := range byte(4) {
			p, first, second := remoteUDP.v6(), n&1<<7, n&2<<6
			address := p.to.ip.As16()
			address[7], address[8], address[15] = address[7]^first, address[8]^first, address[15]^second
			p.to.ip, p.port = netip.AddrFrom16(address), uint16(5000+256*seed)^uint16(second)
			r.establish(r.red1, p, r.uplink, p.through(toPeer))
		}
	}

	// Peers that differ only in the second four bytes of their addresses.
	r.useUnderlay(here.v6(), peer.v6())
	for n := range 3 {
		from := at(20, fmt.Sprintf("fd00:0:%d::", n+1))
		must(t, r.sw.SetTunnel(vxlanTo(from.ip), true))
		p := packet{from: at(40, "10.0.0.40"), to: vm1}
		door := r.behindTunnel(r.fastPath.collection.Programs[bpf.ShuntProgShuntTunnel], tunnel{from: from, to: here.v6(), vni: redVNI})
		p.id = uint16(n)
		door.forwards(t, p.bytes())
		r.sent(r.red1, p)
		if !door.forwards(t, p.bytes()) {
			t.Errorf("the flow from %s got no lease: %+v", from.ip, r.counters())
		}
	}
}
