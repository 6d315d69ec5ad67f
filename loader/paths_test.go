package loader

import (
	"encoding/binary"
	"slices"
	"testing"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

func (r *rig) eachPath(change func(*bpf.ShuntFlow)) {
	r.eachFlow(func(flow *bpf.ShuntFlow) {
		if flow.Plan.Checks != 0 {
			change(flow)
		}
	})
}

// Each change makes the entry that of another connection with the same bucket and tag.
func TestAConnectionIsKnownByItsWholeKey(t *testing.T) {
	r, p := newOpeningRig(t), datagram(vm1, remote).v6()
	r.change(vm1, onlyOut)
	for name, change := range map[string]func(*bpf.ShuntConnectionKey){
		"zone":                 func(key *bpf.ShuntConnectionKey) { key.Zone = uint16(blueZone) },
		"protocol":             func(key *bpf.ShuntConnectionKey) { key.Protocol = uint8(model.TCP) },
		"version":              func(key *bpf.ShuntConnectionKey) { key.Ipv6 = false },
		"source port":          func(key *bpf.ShuntConnectionKey) { key.SourcePort++ },
		"destination port":     func(key *bpf.ShuntConnectionKey) { key.DestinationPort++ },
		"start of source":      func(key *bpf.ShuntConnectionKey) { key.Source[0]++ },
		"end of source":        func(key *bpf.ShuntConnectionKey) { key.Source[15]++ },
		"start of destination": func(key *bpf.ShuntConnectionKey) { key.Destination[0]++ },
		"end of destination":   func(key *bpf.ShuntConnectionKey) { key.Destination[15]++ },
	} {
		t.Run(name, func(t *testing.T) {
			defer r.lendTo(t)()
			r.forgetConnections()
			r.want(p, forwarded)
			r.want(p.answer(), forwarded)
			for bucket := range r.buckets {
				r.visit(bucket, monotonic(), openEntry, func(s slot) { change(&r.buckets[bucket].Connection[s.way].Key) })
			}
			r.want(p.answer(), unhinted)
			// The other connection keeps its entry.
			r.want(p, unhinted)
		})
	}
}

func TestAPathIsRenewedByDataOfAnyConnection(t *testing.T) {
	r, p := newOpeningRig(t), datagram(vm1, remote)
	r.eachPath(func(path *bpf.ShuntFlow) { path.RenewalMargin = r.fastPath.node.LeaseJiffies })
	r.want(p.withTCP("S", 100, 0), forwarded)
	r.want(p.answer().withTCP("SA", 500, 101), forwarded)
	leases := r.counters().Leases
	if got := r.carry(p.withTCP("A", 101, 501)); got != asOriginal || r.counters().Leases != leases {
		t.Fatalf("the renewing packet was %s, and earned its flow %d leases", got, r.counters().Leases-leases)
	}
	r.want(p, forwarded)

	r.eachPath(func(path *bpf.ShuntFlow) { path.Plan.Expires = 0 })
	r.want(p, asOriginal)
	r.want(datagram(vm1, vm2).withTCP("S", 100, 0), unhinted)
}

func TestAPathServesOneInputAndOnePairOfMACs(t *testing.T) {
	r, in := newOpeningRig(t), datagram(remote, vm1).withTCP("S", 100, 0)
	r.want(in.with(func(p *packet) { p.from.mac[5]++ }), unhinted)
	r.want(in.with(func(p *packet) { p.to.mac[0] += 2 }), unhinted)
	other := r.behindTunnel(r.fastPath.collection.Programs[bpf.ShuntProgShuntTunnel], tunnel{from: farPeer, to: here, vni: redVNI})
	if got := r.sendBy(other, in.bytes()); got != unhinted {
		t.Fatalf("from another peer, the SYN was %s", got)
	}
	r.want(in, forwarded)
}

func TestAConnectionOfConntracksKeepsItsOwnLease(t *testing.T) {
	r, p := newOpeningRig(t), datagram(vm1, remote).withTCP("A", 101, 501)
	if got := r.carry(p); got != unhinted {
		t.Fatalf("a segment of an unknown connection was %s", got)
	}
	r.want(p, forwarded)
	r.want(p.withTCP("FA", 101, 501), unhinted)
	r.wantState(0)
}

func TestAPathMarksAndSpreadsItsConnections(t *testing.T) {
	r := newOpeningRig(t)
	r.red.Ports[0].QoS.MarkDSCP, r.red.Ports[0].QoS.DSCP = true, 26
	r.setRules(vm1, allowAll, nil)
	marked := func(p packet) packet { return p.with(func(p *packet) { p.tos = 26 << 2 }) }
	for _, p := range []packet{remoteUDP, remoteUDP.v6()} {
		r.want(p, unhinted)
		r.deliver(marked(p))
	}

	const outerPortAt, outerSize = ethernetSize + 20, 50
	ports := map[uint16]bool{}
	for n := range 20 {
		p := datagram(vm1, remote).with(func(p *packet) { p.fromPort, p.to.ip = uint16(2000+n), internet })
		if n%2 == 1 {
			p = p.v6().withTCP("S", 100, 0)
		}
		got := r.receive(r.red1, p.bytes())
		if len(got) < outerSize || !slices.Equal(got[outerSize:], marked(p).bytes()) {
			t.Fatalf("%v became %x", p.tuple(), got)
		}
		port := binary.BigEndian.Uint16(got[outerPortAt:])
		if again := r.receive(r.red1, p.bytes()); port < 32768 || port >= 61000 || !slices.Equal(again, got) {
			t.Fatalf("%v left as\n%x, and then as\n%x", p.tuple(), got, again)
		}
		ports[port] = true
	}
	if len(ports) < 15 {
		t.Fatalf("20 connections had the outer ports %v", ports)
	}
}

func TestNumbersAreFollowedThroughAWideWindow(t *testing.T) {
	const stride, strides = 3 << 20, 5
	r, p := newOpeningRig(t), datagram(vm1, remote)
	r.shakeHands(p)
	for n := range uint32(strides + 1) {
		r.want(p.withTCP("A", 101+n*stride, 501), forwarded)
	}
	// One ACK covers all that is in flight.
	r.want(p.answer().withTCP("A", 501, 101+strides*stride), forwarded)
	if c := r.wantState(maps.Established); c.Unanswered {
		t.Fatalf("the connection is %+v", c)
	}
	r.want(p.withTCP("R", 101+strides*stride, 0), forwarded)
	r.wantState(maps.Reset)
}
