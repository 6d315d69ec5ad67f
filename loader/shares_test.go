package loader

import (
	"testing"
	"time"

	"shunt/agent/model"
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
