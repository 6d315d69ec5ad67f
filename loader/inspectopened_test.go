package loader

import (
	"fmt"
	"net/netip"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/maps"
)

// watchedRig is a rig on whose red network connections to port 5001 open.
type watchedRig struct {
	*rig
	table     *Connections
	inspector *Inspector
	terms     Terms
}

const watchedZone = 7

func newWatchedRig(t *testing.T, adjust func(red *maps.Network)) watchedRig {
	r := watchedRig{rig: newRig(t, TC)}
	rules := policy.Rules{{Action: policy.Allow, Match: policy.Match{Destination: policy.Selector{Ports: &model.PortRange{Min: 5001, Max: 5001}}}}}
	added, err := r.sw.AddPolicy(maps.CompilePolicy(policy.Port{Ingress: rules, Egress: rules}), nil)
	must(t, err)
	r.red.Zone = watchedZone
	for i := range r.red.Ports {
		port := &r.red.Ports[i]
		port.HasPaths, port.Zone, port.Policy = true, watchedZone, added.ID
	}
	adjust(&r.red)
	r.write(r.red)

	r.table, err = r.fastPath.Connections()
	must(t, err)
	r.terms = Terms{Hint: 1 << 31, Quota: 100, FirstPort: 32768, LastPort: 61000, Timeouts: conntrack.Timeouts{
		Established: time.Hour, SynSent: time.Hour, SynReceived: time.Hour, CloseWait: time.Hour, UDP: time.Hour, UDPStream: time.Hour,
	}}
	r.table.SetTerms(r.terms)
	r.table.Trust(watchedZone, 0)
	r.inspector = r.inspect()
	t.Cleanup(r.table.Close)
	return r
}

func asItIs(*maps.Network) {}

// renewed comes before each step, so that no pause of a busy machine ends opening.
func (r watchedRig) renewed() watchedRig {
	r.table.OpenFor(9 * time.Second)
	return r
}

// leasePath has OVS forward a datagram of another flow between the packet's MACs.
func (r watchedRig) leasePath(input maps.Ifindex, in packet, output maps.Ifindex, out packet) {
	r.t.Helper()
	other := func(p *packet) { p.fromPort, p.port, p.tcp = 9, 9, "" }
	r.renewed().misses(input, in.with(other), "unconfirmed")
	r.sent(output, out.with(other))
}

func (r watchedRig) forwards(input maps.Ifindex, p packet) bool {
	return r.renewed().receive(input, p.bytes()) != nil
}

func (r watchedRig) mustForward(input maps.Ifindex, p packet) {
	r.t.Helper()
	if !r.forwards(input, p) {
		r.t.Fatalf("%+v was not forwarded; misses: %v", p, r.counters().MissReasons)
	}
}

// listed describes the flows, but for the leases that leasePath has left.
func (r watchedRig) listed(want ...string) {
	r.t.Helper()
	flows, err := r.renewed().inspector.Flows()
	must(r.t, err)
	name := func(p maps.Place) string {
		if p.Ifindex == 0 {
			return fmt.Sprint(p.Peer, "/", p.Segment)
		}
		return map[maps.Ifindex]string{r.red1: "red1", r.red2: "red2", r.redOpen: "open"}[p.Ifindex]
	}
	var got []string
	for _, f := range flows {
		text := fmt.Sprintf("%s>%s %d>%d", name(f.Input), name(f.Output), f.SourceMAC[5], f.DestinationMAC[5])
		if f.Connection != nil {
			got = append(got, fmt.Sprintf("%s %s>%s reply=%t packets=%d", text, f.Source, f.Destination, f.Reply, f.Packets))
		} else if f.Source.Port() != 9 {
			got = append(got, fmt.Sprintf("%s path packets=%d", text, f.Packets))
		}
	}
	slices.Sort(got)
	if diff := cmp.Diff(want, got); diff != "" {
		r.t.Fatal(diff)
	}
}

func answerTo(p packet) packet {
	return p.reply().with(func(p *packet) { p.fromPort, p.port = 5001, 40000 })
}

func TestFlowsListsBothDirectionsOfAnOpenedConnection(t *testing.T) {
	r := newWatchedRig(t, asItIs)
	query := packet{from: vm1, to: vm2}
	r.leasePath(r.red1, query, r.red2, query)
	r.leasePath(r.red2, query.reply(), r.red1, query.reply())
	r.listed()
	r.mustForward(r.red1, query)
	r.mustForward(r.red1, query.next())
	const out, back = "red1>red2 1>2 10.0.0.1:40000>10.0.0.2:5001 reply=false packets=2", "red2>red1 2>1 10.0.0.2:5001>10.0.0.1:40000 reply=true packets=1"
	r.listed(out)
	r.mustForward(r.red2, answerTo(query))
	r.listed(out, back)

	fills, err := r.inspector.Fill()
	must(t, err)
	for _, want := range []Fill{{"connections", 1, r.table.Capacity()}, {"flows", 4, int(r.settings.MaxFlows)}} {
		if !slices.Contains(fills, want) {
			t.Errorf("%v lacks %v", fills, want)
		}
	}
	for name, field := range map[string]string{
		"connections": `"source_port": 40000`, "zones": `"untracked": 1`, "opening": `"quota": 100`, "services": `"egress": true`,
	} {
		dump, err := exec.Command("bpftool", "map", "dump", "pinned", filepath.Join(r.settings.PinPath, name)).CombinedOutput()
		if err != nil || !strings.Contains(string(dump), field) {
			t.Errorf("bpftool prints no %s for %s (%v):\n%.500s", field, name, err, dump)
		}
	}

	r.table.OpenFor(0)
	flows, err := r.inspector.Flows()
	if must(t, err); slices.ContainsFunc(flows, func(f maps.Flow) bool { return f.Connection != nil }) {
		t.Errorf("connections are listed while OVS carries them: %+v", flows)
	}
	r.listed(out, back)
	must(t, r.sw.Renew(r.slots[r.red2]))
	r.listed()
}

func TestFlowsFindsAPortThatLeavesNoGeneration(t *testing.T) {
	r := newWatchedRig(t, func(red *maps.Network) {
		red.Ports[1].AddressPairs = []model.AddressPair{{MAC: at(9, "10.0.9.9").mac, Prefix: netip.MustParsePrefix("10.0.9.0/24")}}
	})
	syn := packet{from: vm1, to: at(9, "10.0.9.9"), tcp: "S"}
	r.leasePath(r.red1, syn, r.red2, syn)
	r.mustForward(r.red1, syn)
	r.listed("red1>red2 1>9 10.0.0.1:40000>10.0.9.9:5001 reply=false packets=1")
}

func TestFlowsNamesAPeerOnlyIfTheCacheTells(t *testing.T) {
	farther := at(5, "10.0.0.5")
	r := newWatchedRig(t, func(red *maps.Network) {
		red.Remotes = append(red.Remotes, model.RemotePort{MAC: farther.mac, Peer: farPeer.ip})
	})
	near, behindNear, far := packet{from: vm1, to: remote}, packet{from: vm1, to: at(4, "10.9.9.9")}, packet{from: vm1, to: farther}
	r.leasePath(r.red1, near, r.uplink, near.through(toPeer))
	r.mustForward(r.red1, near)
	r.mustForward(r.red1, behindNear)
	const toNear = "red1>192.0.2.12/100 1>4 10.0.0.1:40000>10.0.0.4:5001 reply=false packets=1"
	r.listed(toNear, "red1>192.0.2.12/100 1>4 10.0.0.1:40000>10.9.9.9:5001 reply=false packets=1")

	r.leasePath(r.red1, far, r.uplink, far.through(tunnel{from: here, to: farPeer, vni: redVNI}))
	r.mustForward(r.red1, far)
	r.listed(toNear, "red1>192.0.2.13/100 1>5 10.0.0.1:40000>10.0.0.5:5001 reply=false packets=1",
		"red1>invalid IP/100 1>0 10.0.0.1:40000>10.9.9.9:5001 reply=false packets=1")
}

func TestFlowsListsAPathThatNeedsNoConnections(t *testing.T) {
	r := newWatchedRig(t, func(red *maps.Network) { red.Ports[0].Zone = 0 })
	stateless, unfiltered := packet{from: vm1, to: open}, packet{from: open, to: remote}
	r.leasePath(r.red1, stateless, r.redOpen, stateless)
	r.leasePath(r.redOpen, unfiltered, r.uplink, unfiltered.through(toPeer))
	r.mustForward(r.red1, stateless)
	r.mustForward(r.redOpen, unfiltered)
	r.listed("open>192.0.2.12/100 3>4 path packets=1", "red1>open 1>3 path packets=1")
}

// explains checks the explanation, that asking changes nothing, and that the hook then does as it has said.
func (r watchedRig) explains(input maps.Ifindex, p packet, output maps.Ifindex, want maps.Explanation) {
	r.t.Helper()
	probe := probeOf(maps.Place{Ifindex: input}, p, maps.Place{Ifindex: output})
	if p.port != 0 {
		probe.Source, probe.Destination = netip.AddrPortFrom(p.from.ip, p.fromPort), netip.AddrPortFrom(p.to.ip, p.port)
	}
	if p.tcp != "" {
		probe.Protocol = model.TCP
	}
	before, table := r.counters(), slices.Clone(r.table.buckets)
	got, err := r.renewed().inspector.Explain(probe)
	must(r.t, err)
	if got != want || !cmp.Equal(before, r.counters()) || !slices.Equal(table, r.table.buckets) {
		r.t.Fatalf("got %+v, want %+v, and nothing changed", got, want)
	}
	fast := want.Leased || want.PathLeased && want.Admission == maps.Opens
	if r.forwards(input, p) != fast || (r.counters().Opened > before.Opened) != (fast && want.Admission == maps.Opens) {
		r.t.Fatalf("the hook does not do as %+v says", got)
	}
}

func TestExplainSaysWhetherAConnectionOpens(t *testing.T) {
	r := newWatchedRig(t, asItIs)
	query, source := packet{from: vm1, to: vm2}, uint16(100)
	fresh := func(port uint16, tcp string) packet {
		source++
		return query.with(func(p *packet) { p.fromPort, p.port, p.tcp = source, port, tcp })
	}
	onPath := func(admission maps.Admission) maps.Explanation {
		return maps.Explanation{Admission: admission, PathLeased: true, Leased: admission == maps.Follows || admission == maps.Answers}
	}
	throughOVS := fresh(5001, "")
	r.explains(r.red1, throughOVS, r.red2, maps.Explanation{Admission: maps.Opens})
	r.leasePath(r.red1, query, r.red2, query)
	r.explains(r.red1, throughOVS, r.red2, onPath(maps.MayBeTracked))
	r.explains(r.red1, query.with(func(p *packet) { p.fromPort, p.port = 9, 9 }), r.red2, maps.Explanation{Leased: true})

	r.explains(r.red1, query, r.red2, onPath(maps.Opens))
	r.explains(r.red1, query, r.red2, onPath(maps.Follows))
	r.explains(r.red2, answerTo(query), r.red1, maps.Explanation{Admission: maps.Answers})
	r.leasePath(r.red2, query.reply(), r.red1, query.reply())
	r.explains(r.red2, answerTo(query), r.red1, onPath(maps.Answers))
	r.explains(r.red1, fresh(5001, "S").v6(), r.red2, maps.Explanation{Admission: maps.Opens})
	r.leasePath(r.red1, query.v6(), r.red2, query.v6())
	r.explains(r.red1, fresh(5001, "S").v6(), r.red2, onPath(maps.Opens))
	r.explains(r.red1, fresh(22, "S"), r.red2, onPath(maps.NoRule))
	r.explains(r.red1, fresh(69, ""), r.red2, maps.Explanation{Miss: "service_port"})

	// The prediction refuses TCP, but a path that has its lease asks for none.
	must(t, r.sw.AllowTCP(false))
	r.explains(r.red1, fresh(5001, "S"), r.red2, onPath(maps.Opens))
	must(t, r.sw.AllowTCP(true))

	r.table.SetDetour(watchedZone, true)
	r.explains(r.red1, fresh(5001, "S"), r.red2, onPath(maps.AnswersUnheard))
	r.table.SetDetour(watchedZone, false)
	atomic.StoreInt32(&r.table.opening.Quota, 0)
	r.explains(r.red1, fresh(5001, "S"), r.red2, onPath(maps.NoRoom))
	r.table.Distrust(watchedZone)
	r.explains(r.red1, fresh(5001, "S"), r.red2, onPath(maps.ZoneNotReady))

	r.table.OpenFor(0)
	got, err := r.inspector.Explain(probeOf(maps.Place{Ifindex: r.red1}, query, maps.Place{Ifindex: r.red2}))
	if must(t, err); got != onPath(maps.OpeningStopped) || r.receive(r.red1, query.bytes()) != nil {
		t.Errorf("got %+v after opening has stopped", got)
	}
}

func TestExplainKnowsPathsWithoutConnectionsAndPortsWithoutPaths(t *testing.T) {
	r := newWatchedRig(t, func(red *maps.Network) { red.Ports[0].Zone, red.Ports[1].HasPaths = 0, false })
	r.explains(r.red1, packet{from: vm1, to: vm2}, r.red2, maps.Explanation{Admission: maps.NoPaths})
	r.explains(r.blue1, packet{from: vm1, to: vm2}, r.blue2, maps.Explanation{})
	stateless := packet{from: vm1, to: open}
	r.explains(r.red1, stateless, r.redOpen, maps.Explanation{Admission: maps.Stateless})
	r.leasePath(r.red1, stateless, r.redOpen, stateless)
	r.explains(r.red1, stateless, r.redOpen, maps.Explanation{Admission: maps.Stateless, PathLeased: true, Leased: true})
}

func TestExplainSaysThatARoutedConnectionNeedsAPath(t *testing.T) {
	r := newRouterRig(t, TC)
	r.red.Zone = watchedZone
	r.write(r.red)
	got, err := r.inspect().Explain(probeOf(maps.Place{Ifindex: r.red1}, eastWest, maps.Place{Ifindex: r.blue2}))
	if must(t, err); got != (maps.Explanation{Admission: maps.CrossesRouter}) {
		t.Errorf("got %+v", got)
	}
}
