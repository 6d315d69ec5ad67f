package loader

import (
	"context"
	"fmt"
	"net/netip"
	"testing"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/maps"
)

// reportingRig has the ports' slots for their OpenFlow numbers.
type reportingRig struct {
	*openingRig
	interests *Interests
}

func reporting(r *openingRig) reportingRig {
	interests, err := r.sw.NewInterests()
	must(r.t, err)
	return reportingRig{r, interests}
}

// ask sets a port's interest, with room for three reports and one more each second.
func (r reportingRig) ask(id model.PortID, device maps.Ifindex, logged, watched policy.Port) {
	r.t.Helper()
	interest := Interest{Slot: r.slots[device], Port: model.OFPort(r.slots[device]), Rate: 1, Burst: 3}
	interest.Rules[maps.ForLog], interest.Rules[maps.ForWatch] = logged, watched
	must(r.t, r.interests.Set(id, interest))
}

func (r reportingRig) reports() (all []model.FirstPacket) {
	ended, end := context.WithCancel(context.Background())
	end()
	must(r.t, r.fastPath.ReadReports(ended, func(first model.FirstPacket) { all = append(all, first) }))
	return all
}

func (r reportingRig) report(device maps.Ifindex, direction model.Direction, p packet) model.FirstPacket {
	const ethernet, reported = 14, 100
	frame := p.bytes()
	return model.FirstPacket{Port: model.OFPort(r.slots[device]), Direction: direction, Frame: frame[:min(len(frame), ethernet+reported)]}
}

func (r reportingRig) wantReports(of string, want ...model.FirstPacket) {
	r.t.Helper()
	if diff := cmp.Diff(want, r.reports()); diff != "" {
		r.t.Errorf("the reports of %s: -want +got:\n%s", of, diff)
	}
}

func TestOpeningsAreReported(t *testing.T) {
	r := reporting(newOpeningRig(t))
	lastPort := uint16(30000)
	open := func(from, to endpoint, flags string, port uint16) packet {
		t.Helper()
		lastPort++
		p := packet{from: from, to: to, tcp: flags, fromPort: lastPort, port: port, size: 200}
		if flags != "" {
			p = p.withTCP(flags, 1, 0)
		}
		r.want(p, forwarded)
		return p
	}
	open(vm1, vm2, "S", 80)
	r.wantReports("ports that nobody has asked for")

	r.ask("one", r.red1, allowAll, policy.Port{})
	r.ask("two", r.red2, policy.Port{}, onlyIn)
	p := open(vm1, vm2, "S", 80)
	r.wantReports("two local ports", r.report(r.red1, model.Egress, p), r.report(r.red2, model.Ingress, p))
	p = open(remote.v6(), vm1.v6(), "", 53)
	r.want(p, forwarded)
	r.wantReports("two datagrams from a tunnel", r.report(r.red1, model.Ingress, p))
	open(vm2, remote, "S", 80)
	r.wantReports("the other direction")

	ssh := policy.Port{Ingress: policy.Rules{{Action: policy.Allow, Match: policy.Match{
		Protocol: model.TCP, Source: policy.Selector{Prefix: netip.PrefixFrom(remote.ip, 32)}, Destination: policy.Selector{Ports: &model.PortRange{Min: 22, Max: 22}},
	}}}}
	r.ask("one", r.red1, ssh, allowAll)
	const flood = 200
	for range flood {
		open(remote, vm1, "S", 80)
		r.forgetConnections()
	}
	got := uint64(len(r.reports()))
	if logged, watched := r.fastPath.Unreported(r.slots[r.red1], maps.ForLog), r.fastPath.Unreported(r.slots[r.red1], maps.ForWatch); got < 3 || got > flood/2 ||
		watched != flood-got || logged != 0 {
		t.Errorf("of %d connections that only a watcher wants, %d are reported, and %d and %d counted as not", flood, got, watched, logged)
	}
	r.wantReports("a logged connection beside that flood", r.report(r.red1, model.Ingress, open(remote, vm1, "S", 22)))

	r.ask("heir", r.red1, onlyOut, policy.Port{})
	must(t, r.interests.Set("one", Interest{}))
	r.wantReports("the next port in a slot", r.report(r.red1, model.Egress, open(vm1, remote, "S", 80)))
	r.change(vm1, policy.Port{Stateless: true, Egress: everything})
	r.reports()
	p = open(vm1, remote, "S", 80)
	open(vm1, remote, "A", 80)
	r.wantReports("a stateless port", r.report(r.red1, model.Egress, p))
	must(t, r.interests.Set("heir", Interest{}))
	open(vm1, remote, "S", 80)
	r.wantReports("a port that is no longer asked for")
}

func TestRoutedOpeningsAreReportedAsTheirPortsSeeThem(t *testing.T) {
	forEachCrossing(t, func(crossing *crossingRig, sides [2]side) {
		r, c := reporting(crossing.openingRig), crossing.connect(sides)
		in, out := c.packets(0, "S", 1, 0)
		var want []model.FirstPacket
		for i, p := range []packet{in, out} {
			if device := sides[i].device; device != 0 && device != r.nic {
				r.ask(model.PortID(fmt.Sprint(i)), device, allowAll, policy.Port{})
				want = append(want, r.report(device, []model.Direction{model.Egress, model.Ingress}[i], p))
				// The transport's checksum is that of the packet as it came.
				const checksumAt = 14 + 20 + 16
				copy(want[len(want)-1].Frame[checksumAt:], in.bytes()[checksumAt:checksumAt+2])
			}
		}
		if !crossing.pass(sides[0], in.bytes(), out.bytes()) {
			r.t.Fatal("the connection has not opened")
		}
		r.wantReports("a routed connection", want...)
	})
}
