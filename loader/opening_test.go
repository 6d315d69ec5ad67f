package loader

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/cilium/ebpf"

	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/bpf"
	"shunt/maps"
)

const (
	redZone, blueZone model.Zone = 1, 2
	testHint          model.Hint = 0x9abc1230
)

// testTimeouts are all longer than a test, however slow the machine. Tests of time age the table instead.
var testTimeouts = conntrack.Timeouts{
	Established: 100 * time.Hour, Unacknowledged: time.Hour, Retransmitting: 2 * time.Hour, Closed: 5 * time.Minute,
	SynSent: 20 * time.Minute, SynReceived: 15 * time.Minute, CloseWait: 25 * time.Minute, TimeWait: 30 * time.Minute,
	UDP: 10 * time.Minute, UDPStream: 40 * time.Minute,
}

var (
	everything = policy.Rules{{Action: policy.Allow}}
	allowAll   = policy.Port{Ingress: everything, Egress: everything}
	onlyIn     = policy.Port{Ingress: everything}
	onlyOut    = policy.Port{Egress: everything}
)

// A fate is what an input hook does with a packet. The first four are hints.
type fate string

const (
	asOriginal fate = "hinted as original"
	asReply    fate = "hinted as a reply"
	asRelated  fate = "hinted as related"
	asInvalid  fate = "hinted as invalid"
	unhinted   fate = "left to conntrack"
	forwarded  fate = "forwarded"
)

// openingRig is a rig on whose networks connections open. The filtered ports are stateful, and begin with allowAll.
type openingRig struct {
	*rig
	*HandOver
	// network is the one that packets are sent on.
	network  *maps.Network
	tunnels  map[*maps.Network]door
	policies map[maps.Ifindex]*Policy
	// silent keeps the agent from renewing its permission to open.
	silent bool
	// mark is the one that packets arrive with.
	mark uint32
}

func newOpeningRig(t testing.TB, adjust ...func(*model.FastPathSettings)) *openingRig {
	t.Helper()
	roomy := func(settings *model.FastPathSettings) { settings.MaxFlows = 1 << 13 }
	r := &openingRig{rig: newRig(t, TC, append(adjust, roomy)...), tunnels: map[*maps.Network]door{}, policies: map[maps.Ifindex]*Policy{}}
	table, err := r.fastPath.Connections()
	must(t, err)
	r.HandOver = &HandOver{Connections: table, Timeouts: testTimeouts}
	t.Cleanup(func() {
		for _, entry := range r.tracked() {
			must(t, r.table.Delete(entry))
		}
		r.Close()
	})
	r.setQuota(r.Capacity())
	r.red.Zone, r.blue.Zone = redZone, blueZone
	for _, r.network = range []*maps.Network{&r.blue, &r.red} {
		through := tunnel{from: peer, to: here, vni: uint32(r.network.Segment.ID)}
		r.tunnels[r.network] = r.behindTunnel(r.fastPath.collection.Programs[bpf.ShuntProgShuntTunnel], through)
		r.trust(r.network.Zone)
		r.setRules(vm1, allowAll, nil)
		r.setRules(vm2, allowAll, nil)
		r.pave()
	}
	return r
}

func (r *openingRig) setQuota(quota int) {
	r.SetTerms(Terms{Hint: testHint, Hybrid: r.red.Hybrid, Quota: quota, FirstPort: 32768, LastPort: 61000, Timeouts: r.Timeouts})
}

func (r *openingRig) trust(zone model.Zone) {
	epoch, _ := r.Epoch(zone)
	r.Trust(zone, epoch)
}

// portOf returns the local port that has a MAC, or nil.
func (r *openingRig) portOf(mac model.MAC) *maps.Port {
	for i, port := range r.network.Ports {
		if slices.ContainsFunc(port.Sources(), func(source model.AddressPair) bool { return source.MAC == mac }) {
			return &r.network.Ports[i]
		}
	}
	return nil
}

// setRules changes a port as the agent would. That ends the port's paths.
func (r *openingRig) setRules(vm endpoint, rules policy.Port, sets policy.Sets) {
	r.t.Helper()
	port := r.portOf(vm.mac)
	must(r.t, r.sw.Suspend(port.Device.Slot))
	added, err := r.sw.AddPolicy(maps.CompilePolicy(rules), sets)
	must(r.t, err)
	port.Policy, port.Zone = added.ID, r.network.Zone
	if rules.Stateless {
		port.Zone = 0
	}
	for i := range r.network.Ports {
		r.network.Ports[i].HasPaths = true
	}
	r.write(*r.network)
	must(r.t, r.sw.RemovePolicy(r.policies[port.Device.Ifindex]))
	r.policies[port.Device.Ifindex] = added
	must(r.t, r.sw.Renew(port.Device.Slot))
}

// change gives a port other rules, and the network its paths back.
func (r *openingRig) change(vm endpoint, rules policy.Port) {
	r.t.Helper()
	r.setRules(vm, rules, nil)
	r.pave()
}

// pave earns the paths between all ends of the network, with segments that open nothing.
func (r *openingRig) pave() {
	r.t.Helper()
	ends := []endpoint{{r.network.Remotes[0].MAC, remote.ip}, {r.network.Remotes[0].MAC, remote.v6().ip}}
	for _, port := range r.network.Ports {
		for _, source := range port.Sources() {
			if port.Device != nil && !slices.ContainsFunc(ends, func(e endpoint) bool {
				return e.mac == source.MAC && e.ip.Is6() == source.Prefix.Addr().Is6()
			}) {
				ends = append(ends, endpoint{source.MAC, source.Prefix.Addr()})
			}
		}
	}
	for _, from := range ends {
		for _, to := range ends {
			if to.ip = remote.ip; from.ip.Is6() {
				to = to.v6()
			}
			if p := (packet{from: from, to: to, tcp: "A", port: 999, fromPort: uint16(to.mac[0])<<8 | uint16(to.mac[5])}); r.portOf(from.mac) != r.portOf(to.mac) {
				r.carry(p)
			}
		}
	}
}

// carry sends a packet, and has OVS deliver it unless the hook did.
func (r *openingRig) carry(p packet) fate {
	r.t.Helper()
	got := r.send(p)
	if got != forwarded {
		r.deliver(p)
	}
	return got
}

// deliver plays an OVS that lets a packet through.
func (r *openingRig) deliver(p packet) {
	r.t.Helper()
	if port := r.portOf(p.to.mac); port != nil {
		r.sent(port.Device.Ifindex, p)
	} else {
		r.sent(r.uplink, p.through(tunnel{from: here, to: peer, vni: uint32(r.network.Segment.ID)}))
	}
}

func (r *openingRig) doorOf(mac model.MAC) door {
	if port := r.portOf(mac); port != nil {
		return r.door(bpf.ShuntProgShuntPort, port.Device.Ifindex)
	}
	return r.tunnels[r.network]
}

func (r *openingRig) send(p packet) fate {
	r.t.Helper()
	return r.sendBy(r.doorOf(p.from.mac), p.bytes())
}

// sendBy also checks that the frame comes out whole, in a tunnel if its destination is not local.
func (r *openingRig) sendBy(d door, frame []byte) fate {
	r.t.Helper()
	if !r.silent {
		r.OpenFor(9 * time.Second)
	}
	var after skbContext
	options := ebpf.RunOptions{Data: frame, DataOut: make([]byte, len(frame)+512), Context: skbContext{Ifindex: uint32(d.device), Mark: r.mark}, ContextOut: &after}
	verdict, err := d.program.Run(&options)
	must(r.t, err)
	outer := 0
	if verdict == tcRedirect && r.portOf(model.MAC(frame)) == nil {
		outer = 50
	}
	if verdict != tcRedirect && verdict != tcPass || len(options.DataOut) != outer+len(frame) || !bytes.HasSuffix(options.DataOut, frame) {
		r.t.Fatalf("the frame got verdict %d and became\n%x, from\n%x", verdict, options.DataOut, frame)
	}
	switch role := after.Mark ^ uint32(testHint); {
	case verdict == tcRedirect:
		return forwarded
	case role < 4:
		return []fate{asOriginal, asReply, asRelated, asInvalid}[role]
	case after.Mark != r.mark && r.mark^uint32(testHint) >= 4:
		r.t.Fatalf("the mark %#x became %#x", r.mark, after.Mark)
	}
	return unhinted
}

func (r *openingRig) want(p packet, want fate) {
	r.t.Helper()
	if got := r.send(p); got != want {
		r.t.Fatalf("%v %q was %s, want %s; the table has %+v", p.tuple(), p.tcp, got, want, r.entries())
	}
}

// entries returns the connections in the table, closed ones too.
func (r *openingRig) entries() (all []maps.Opened) {
	for bucket := range r.buckets {
		r.visit(bucket, monotonic(), everyEntry, func(s slot) { all = append(all, s.Opened) })
	}
	return all
}

// wantState checks the table's one connection. The zero State is none.
func (r *openingRig) wantState(want maps.State) (c maps.Opened) {
	r.t.Helper()
	all := r.entries()
	if len(all) > 0 {
		c = all[0]
	}
	if len(all) > 1 || c.State != want {
		r.t.Fatalf("the table has %+v, want one connection in state %d", all, want)
	}
	r.wantCounted()
	return c
}

// wantCounted checks each zone's count of the connections that conntrack lacks.
func (r *openingRig) wantCounted() {
	r.t.Helper()
	want := map[model.Zone]int{}
	for _, c := range r.entries() {
		if c.IsOpen() && !c.HandedOver {
			want[c.Zone]++
		}
	}
	for _, zone := range []model.Zone{0, redZone, blueZone} {
		if got := r.Untracked(slices.Values([]model.Zone{zone})); got != want[zone] {
			r.t.Fatalf("zone %d counts %d connections that conntrack lacks, and has %d", zone, got, want[zone])
		}
	}
}

func (r *openingRig) forgetConnections() {
	clear(r.buckets)
	r.zones[redZone].Untracked, r.zones[blueZone].Untracked = 0, 0
}

// age lets time pass for the connections, and for the stamps of datagrams.
func (r *openingRig) age(d time.Duration) {
	by := maps.Coarse(d)
	for i := range r.buckets {
		bucket := &r.buckets[i]
		for way := range bucket.Status {
			if bucket.Status[way].Tag != 0 {
				bucket.Status[way].Seen -= by
				bucket.Connection[way].OpenedAt -= by
				if bpf.ShuntStatusFlag(bucket.Status[way].Flags)&bpf.ShuntStatusFlagSTATUS_BOUND == 0 {
					bucket.Connection[way].TrackedUntil -= by
				}
			}
		}
		for j := range bucket.Datagrams {
			bucket.Datagrams[j].Time -= uint16(by >> 6)
		}
	}
}

// tracked returns conntrack's entries in the rig's zones.
func (r *openingRig) tracked() []conntrack.Entry {
	entries, err := r.table.Find(func(e conntrack.Entry) bool {
		return slices.Contains([]model.Zone{redZone, blueZone, zoneOfVM1, zoneOfVM2}, e.Zone)
	})
	must(r.t, err)
	return entries
}

// moveSwitch moves the kill switch without the hand-over that follows it.
func (r *openingRig) moveSwitch(mode Mode) {
	_, err := changeKillSwitch(r.settings.PinPath, func(state *KillSwitch) error {
		state.Mode = mode
		return nil
	})
	must(r.t, err)
}

// datagram returns the first packet of a flow.
func datagram(from, to endpoint) packet {
	return packet{from: from, to: to, fromPort: 40000, port: 5001}
}

func (p packet) answer() packet {
	p.from, p.to, p.fromPort, p.port = p.to, p.from, p.port, p.fromPort
	return p
}

func (p packet) withTCP(flags string, seq, ack uint32) packet {
	p.tcp, p.segment = flags, &segment{seq: seq, ack: ack}
	return p
}

// shakeHands opens TCP with the ends of p. The next sequence numbers are 101 and 501.
func (r *openingRig) shakeHands(p packet) {
	r.t.Helper()
	r.want(p.withTCP("S", 100, 0), forwarded)
	r.want(p.answer().withTCP("SA", 500, 101), forwarded)
	r.want(p.withTCP("A", 101, 501), forwarded)
}

// addSlowPort gives the network a port without hooks.
func (r *openingRig) addSlowPort() endpoint {
	slow := at(9, "10.0.0.9")
	r.network.Ports = append(r.network.Ports, maps.Port{Port: &model.Port{MAC: slow.mac, IPs: []netip.Addr{slow.ip}}})
	r.write(*r.network)
	return slow
}
