package loader

import (
	"testing"
	"time"

	"github.com/cilium/ebpf"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

const tcDrop = 2

func (r *rig) limit(limits maps.Limits) {
	r.red.Ports[0].Limits = limits
	r.write(r.red)
}

// spend sends packets in turn, and returns how many were forwarded and passed before the first was dropped.
func (r *rig) spend(most int, packets ...packet) (forwarded, passed int) {
	for i := range most {
		switch verdict, _ := r.run(bpf.ShuntProgShuntLimited, r.red1, packets[i%len(packets)].bytes()); verdict {
		case tcDrop:
			return forwarded, passed
		case tcRedirect:
			forwarded++
		default:
			passed++
		}
	}
	return forwarded, passed
}

func TestFastAndSlowPacketsShareABudget(t *testing.T) {
	// At these rates a packet takes ten seconds, so a bucket holds what it did when the test began.
	const ipSize = 1280
	fast := localUDP.with(func(p *packet) { p.size = ipSize - 28 })
	slow := fast.with(func(p *packet) { p.port = 67 })
	for name, c := range map[string]struct {
		limits maps.Limits
		want   int
	}{
		"a policer": {maps.Limits{Policed: model.QoSLimit{Kbps: 1, BurstKbits: 205}}, 205 * 128 / ipSize},
		"a meter":   {maps.Limits{Metered: model.QoSLimit{Kbps: 1, BurstKbits: 170}}, 170 * 125 / (14 + ipSize)},
	} {
		r := newRig(t, TC)
		r.establish(r.red1, fast, r.red2, fast)
		r.limit(c.limits)
		if forwarded, passed := r.spend(100, fast, slow); forwarded != c.want/2 || passed != c.want/2 || r.counters().OverLimit != 1 {
			t.Errorf("%s let %d packets hit and %d miss, want %d in all", name, forwarded, passed, c.want)
		}
		if verdict, _ := r.run(bpf.ShuntProgShuntLimited, r.red2, slow.bytes()); verdict != tcPass {
			t.Errorf("%s concerns another port", name)
		}
		r.write(r.red)
		if forwarded, _ := r.spend(1, fast); forwarded != 0 {
			t.Errorf("%s was filled when its network was written", name)
		}

		must(t, SetMode(r.settings.PinPath, Off))
		if _, passed := r.spend(1, fast); passed != 1 {
			t.Errorf("%s outlasts the kill switch", name)
		}
		must(t, SetMode(r.settings.PinPath, On))
		r.fastPath.node.AliveUntil = 0
		must(t, r.fastPath.writeNode())
		if _, passed := r.spend(1, slow); passed != 1 {
			t.Errorf("%s outlasts its agent", name)
		}
	}
}

func TestABudgetFillsAtItsRate(t *testing.T) {
	const perSecond, burst, offered = 2000, 1000, 50_000
	r := newRig(t, TC)
	r.limit(maps.Limits{Metered: model.QoSLimit{Kpps: perSecond / 1000, BurstKpackets: burst / 1000}})
	frame := localUDP.with(func(p *packet) { p.port = 67 }).bytes()
	flood := func() (began, ended time.Time) {
		began = time.Now()
		_, err := r.fastPath.collection.Programs[bpf.ShuntProgShuntLimited].Run(
			&ebpf.RunOptions{Data: frame, Context: skbContext{Ifindex: uint32(r.red1)}, Repeat: offered})
		must(t, err)
		return began, time.Now()
	}
	start, emptied := flood()
	time.Sleep(100 * time.Millisecond)
	again, end := flood()
	least, most := burst+min(burst, perSecond*again.Sub(emptied).Seconds())-1, burst+perSecond*end.Sub(start).Seconds()+1
	if passed := float64(r.counters().Misses); passed < least || passed > most {
		t.Errorf("%.0f packets have passed, want %.0f to %.0f", passed, least, most)
	}
}

func TestWhatAPortReceivesSharesABudget(t *testing.T) {
	const ipSize, fit = 1280, 170 * 125 / (14 + 1280)
	r := newRig(t, TC)
	fast := remoteUDP.reply().with(func(p *packet) { p.size = ipSize - 28 })
	slow := fast.with(func(p *packet) { p.port = 67 })
	local := localUDP.reply()
	r.leaseByTunnel(fast, r.red1)
	r.establish(r.red2, local, r.red1, local)
	r.limit(maps.Limits{Received: model.QoSLimit{Kbps: 1, BurstKbits: 170}, MAC: vm1.mac})
	must(t, r.sw.SetMetersReceived(true))

	tunnel := r.tunnelDoor()
	arrive := func(p packet) uint32 {
		verdict, _, err := tunnel.knock(p.bytes())
		must(t, err)
		return verdict
	}
	for range fit / 4 {
		r.hits(r.uplink, fast.through(fromPeer), r.red1, fast)
		if got := [...]uint32{arrive(slow), arrive(fast), arrive(slow)}; got != [...]uint32{tcPass, tcRedirect, tcPass} {
			t.Fatalf("packets within the limit got the verdicts %v", got)
		}
	}
	onUplink, _ := r.run(bpf.ShuntProgShuntUplink, r.uplink, fast.through(fromPeer).bytes())
	if got := [...]uint32{onUplink, arrive(fast), arrive(slow)}; got != [...]uint32{tcDrop, tcDrop, tcDrop} || r.counters().OverLimit != 3 {
		t.Errorf("packets beyond the limit got the verdicts %v", got)
	}

	if dropped, _ := r.fastPath.OverLimit(r.red.Ports[0].Device); dropped != 3 {
		t.Errorf("%d drops were counted for the port", dropped)
	}

	// OVS meters neither what a neighbour on the node sends, nor what is for another MAC.
	large := local.with(func(p *packet) { p.size = fast.size })
	r.hits(r.red2, large, r.red1, large)
	r.misses(r.red2, large.with(func(p *packet) { p.port = 67 }), "service_port")
	if arrive(slow.with(func(p *packet) { p.to = vm2 })) != tcPass {
		t.Error("the limit concerns another port")
	}
	r.limit(maps.Limits{Received: model.QoSLimit{Kbps: 1, BurstKbits: 1}, MAC: open.mac})
	if arrive(fast) != tcRedirect || arrive(slow) != tcPass {
		t.Error("the limit concerns another MAC")
	}
	r.limit(maps.Limits{Received: model.QoSLimit{Kbps: 1, BurstKbits: 1}, MAC: vm1.mac})
	must(t, SetMode(r.settings.PinPath, Off))
	if arrive(fast) != tcPass {
		t.Error("the limit outlasts the kill switch")
	}
}
