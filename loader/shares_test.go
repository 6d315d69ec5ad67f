package loader

import (
	"testing"
	"time"

	"github.com/cilium/ebpf/asm"

	"shunt/agent/model"
	"shunt/bpf"
)

// newBusyRig has a lease so long that no period ends during a test.
func newBusyRig(t *testing.T, hook Hook, flows uint32) *rig {
	return newRig(t, hook, func(s *model.FastPathSettings) { s.MaxFlows, s.Lease = flows, 40*24*time.Hour })
}

func toPort(port int) packet { return packet{from: vm1, to: vm2, port: uint16(port)} }

func TestABusySenderGivesWayInAFullCache(t *testing.T) {
	r := newBusyRig(t, TC, 32)
	for port := 1000; port < 1500; port++ {
		r.receive(r.red1, toPort(port).bytes())
		r.sent(r.red2, toPort(port))
	}
	if counters := r.counters(); counters.Leases != 32 || counters.CacheFull != 500-32 {
		t.Fatalf("one sender's flows displaced each other: %+v", counters)
	}
	r.establish(r.blue1, localUDP, r.blue2, localUDP)
	for port := 1500; port < 1800; port++ {
		r.receive(r.red1, toPort(port).bytes())
		r.sent(r.red2, toPort(port))
	}
	r.hits(r.blue1, localUDP, r.blue2, localUDP)
}

func TestABusySendersFlowsAreNotedOnlyWhenTheyRecur(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		r := newBusyRig(t, hook, 1024)
		const freeNotes = 1024
		for range freeNotes {
			r.receive(r.red1, toPort(1000).bytes())
		}
		if reasons := r.counters().MissReasons; reasons["unconfirmed"] != freeNotes {
			t.Fatalf("got %v", reasons)
		}
		r.establish(r.blue1, localUDP, r.blue2, localUDP)

		// Of packets that follow each other closely, nearly none is noted.
		await(t, "a packet is deferred", func() bool {
			frame := toPort(1000).bytes()
			r.receive(r.red1, frame)
			r.receive(r.red1, frame)
			return r.counters().MissReasons["deferred"] > 0
		})
		await(t, "a recurring flow hits", func() bool {
			forwarded := r.receive(r.red1, localUDP.bytes()) != nil
			r.sent(r.red2, localUDP)
			return forwarded
		})
		r.misses(r.red1, localTCP.with(func(p *packet) { p.tcp = "S" }), "tcp_control")
		r.establish(r.red1, localTCP, r.red2, localTCP)
	})
}

// All but the first two of a flow's packets in one jiffy take a short way, on which they are counted all the same.
func TestEveryDeferredPacketIsCountedOnce(t *testing.T) {
	const packets = 5000
	r := newBusyRig(t, TC, 1024)
	tunnel, inbound := r.tunnelDoor(), remoteUDP.reply()
	for range packets {
		r.door(bpf.ShuntProgShuntPort, r.red1).forwards(t, localUDP.bytes())
	}
	counters := r.counters()
	if tally := r.fastPath.Tally(r.slots[r.red1]); tally.Misses != packets || counters.Misses != packets || counters.MissReasons["deferred"] == 0 {
		t.Fatalf("the port has %+v, and the node %+v", tally, counters)
	}

	// The uplink's hook counts a packet only if it tells the tunnel device's to leave that alone.
	const counted, tcIndexOffset = 0x534a, 44
	await(t, "the uplink's hook takes the short way", func() bool {
		for range 500 {
			tunnel.forwards(t, inbound.bytes())
		}
		before := r.counters().Misses
		tunnel.forwards(t, inbound.bytes())
		tunnel.forwards(t, inbound.bytes())
		r.receive(r.uplink, inbound.through(fromPeer).bytes())
		return r.counters().Misses == before+3
	})
	marked := r.behindTunnel(r.fastPath.collection.Programs[bpf.ShuntProgShuntTunnel], fromPeer,
		asm.Mov.Imm(asm.R1, counted), asm.StoreMem(asm.R6, tcIndexOffset, asm.R1, asm.Word))
	if before := r.counters().Misses; marked.forwards(t, inbound.bytes()) || r.counters().Misses != before {
		t.Error("the tunnel device's hook has counted it again")
	}
}
