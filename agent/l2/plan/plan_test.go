package plan_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/l2/ext/dvr"
	"shunt/agent/l2/ext/hybridfw"
	"shunt/agent/l2/ext/ovsfw"
	"shunt/agent/l2/ext/qos"
	"shunt/agent/l2/ext/trunk"
	"shunt/agent/l2/plan"
	"shunt/agent/l2/state"
	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/policy"
	"shunt/agent/set"
	"shunt/flows"
)

var segments = []model.Segment{
	{Type: model.NetworkVXLAN, ID: 101}, {Type: model.NetworkVXLAN, ID: 102},
	{Type: model.NetworkVLAN, PhysicalNetwork: "physnet", ID: 7}, {Type: model.NetworkLocal},
}

// node is a plan whose rows are taken to be written.
type node struct {
	*plan.Plan
	state *state.State
}

func newNode(firewall model.Firewall, extensions ...plan.Extension) node {
	s := state.New(model.SwitchSettings{
		OVS: model.OVSSettings{IntegrationBridge: "br-int", Datapath: model.KernelDatapath}, BridgeMappings: map[string]string{"physnet": "br-ex"},
		Firewall: firewall, DistributedRouting: true, QoS: true,
		Tunnels: model.TunnelSettings{
			Types: []model.NetworkType{model.NetworkVXLAN}, Bridge: "br-tun", IntegrationPatch: "patch-tun", TunnelPatch: "patch-int",
			LocalIP: netip.MustParseAddr("192.0.2.100"), L2Population: true, ARPResponder: true,
		},
	})
	n := node{plan.New(s, extensions), s}
	s.SeeConfig(vswitch.System{}, []vswitch.Bridge{{Name: "br-ex"}})
	s.Assume(n.BridgeRows())
	s.Accept(model.SwitchUpdate{Synced: true, TunnelsSynced: true, DVRMACs: &model.DVRMACs{Local: model.MAC{2, 1}}})
	return n
}

func (n node) plug(id model.PortID, number model.OFPort) {
	name := id.SwitchVeth()
	n.state.SeeInterface(name, vswitch.Interface{Name: name, Bridge: "br-int", OFPort: number, ExternalIDs: map[string]string{vswitch.PortIDKey: string(id)}})
}

func (n node) answer(p *model.Port) {
	n.state.Accept(model.SwitchUpdate{Ports: map[model.PortID]*model.Port{p.ID: p}})
}

// devices runs the first phase. Its rows are written only if write is set.
func (n node) devices(write bool) {
	n.Note(n.state.TakeChanges())
	for _, devices := range n.Devices(time.Time{}) {
		if write {
			n.state.Assume(devices.Rows)
			n.Written(devices)
		}
	}
}

func (n node) pass() plan.Update {
	n.devices(true)
	update := n.Flows()
	var ids set.Of[model.PortID]
	ids.Add(set.Sorted(n.state.Ports)...)
	wired, dead := n.Tags(ids)
	for _, tag := range slices.Concat(wired.Tags, dead.Tags) {
		iface := tag.Interface
		iface.Port.Tag, iface.Port.OtherConfig = tag.VLAN, tag.Config
		n.state.SeeInterface(iface.Name, iface)
	}
	n.RecycleVLANs()
	return update
}

func (n node) tables() map[string][]flows.Entry {
	integration, outer := n.Bridges()
	tables := map[string][]flows.Entry{integration.Name: integration.Table.Entries()}
	for _, b := range outer {
		tables[b.Name] = b.Table.Entries()
	}
	return tables
}

func newPort(number byte, network int, groups ...model.GroupID) *model.Port {
	return &model.Port{
		ID: model.PortID(fmt.Sprint("port", number)), Network: model.NetworkID(fmt.Sprint("network", network)), Segment: segments[network],
		MAC: model.MAC{2, 2, number}, IPs: []netip.Addr{netip.AddrFrom4([4]byte{10, 0, 0, number})},
		Owner: "compute:nova", AdminUp: true, PortSecurity: len(groups) > 0, Groups: groups,
	}
}

func some[T any](random *rand.Rand, all ...T) []T {
	return slices.DeleteFunc(all, func(T) bool { return random.IntN(2) == 0 })
}

// change makes one random change to what is wanted or plugged.
func (n node) change(random *rand.Rand, freshNumber model.OFPort) {
	oneIn := func(count int) bool { return random.IntN(count) == 0 }
	p := newPort(byte(1+random.IntN(5)), random.IntN(len(segments)), some[model.GroupID](random, "a", "b")...)
	group := []model.GroupID{"a", "b"}[random.IntN(2)]
	switch random.IntN(8) {
	case 0:
		n.state.SeeInterface(p.ID.SwitchVeth(), vswitch.Interface{})
	case 1:
		n.state.Accept(model.SwitchUpdate{Groups: map[model.GroupID]*model.SecurityGroup{group: {ID: group, Rules: some(random,
			model.Rule{Direction: model.Egress, Family: model.IPv4},
			model.Rule{Direction: model.Ingress, Family: model.IPv4, RemoteSet: "a"},
			model.Rule{Direction: model.Ingress, Family: model.IPv4, Protocol: model.UDP, RemoteSet: "b"},
		)}}})
	case 2:
		n.state.Accept(model.SwitchUpdate{AddressSets: policy.Sets{model.AddressSetID(group): some(random,
			model.Member{Prefix: netip.MustParsePrefix("10.0.0.1/32")}, model.Member{Prefix: netip.MustParsePrefix("10.0.1.0/24")},
		)}})
	case 3:
		forwarding := &model.Forwarding{Flood: some(random, netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2"))}
		for i, peer := range forwarding.Flood {
			forwarding.Remotes = append(forwarding.Remotes, model.RemotePort{MAC: model.MAC{2, 3, byte(i)}, Peer: peer})
		}
		n.state.Accept(model.SwitchUpdate{Forwarding: map[model.NetworkID]*model.Forwarding{p.Network: forwarding}})
	case 4:
		n.state.Accept(model.SwitchUpdate{DVRMACs: &model.DVRMACs{Local: model.MAC{2, 1, byte(random.IntN(2))}, Remote: some(random, model.MAC{2, 4})}})
	case 5, 6:
		n.plug(p.ID, freshNumber)
		fallthrough
	default:
		p.AdminUp, p.Incoming, p.QoS.MarkDSCP = !oneIn(6), oneIn(6), oneIn(3)
		if oneIn(4) {
			p.Owner = model.OwnerDistributedInterface
		}
		n.answer(p)
	}
}

func TestAPlanReachedStepByStepEqualsAFreshOne(t *testing.T) {
	for _, firewall := range []model.Firewall{model.OVSFirewall, model.HybridFirewall} {
		t.Run(string(firewall), func(t *testing.T) {
			start := func() (node, *hybridfw.Extension) {
				extensions, hybrid := []plan.Extension{qos.New(), new(trunk.Extension), dvr.Extension{}, new(ovsfw.Extension)}, hybridfw.New([]model.Family{model.IPv4})
				if firewall == model.HybridFirewall {
					extensions = append(extensions, hybrid)
				}
				return newNode(firewall, extensions...), hybrid
			}
			random, wired := rand.New(rand.NewPCG(1, 2)), 0
			running, hybrid := start()
			for step := range 200 {
				for i := range 1 + random.IntN(3) {
					running.change(random, model.OFPort(100+3*step+i))
					switch random.IntN(6) {
					case 0: // A pass fails between its phases.
						running.devices(true)
					case 1: // A pass does without its devices.
						running.devices(false)
						running.Flows()
					}
				}
				running.pass()

				// A restarted agent finds the same interfaces and rules, and so the same local VLANs and zones.
				fresh, freshHybrid := start()
				if hybrid.Want != nil {
					freshHybrid.Inherit(hybrid.Want)
				}
				for name, iface := range running.state.Interfaces {
					fresh.state.SeeInterface(name, iface)
				}
				wanted := running.state.Wanted
				fresh.state.Accept(model.SwitchUpdate{Groups: wanted.Groups, AddressSets: wanted.AddressSets, Forwarding: wanted.Forwarding, DVRMACs: wanted.DVRMACs})
				for _, p := range running.state.Ports {
					if p.Answer != nil {
						fresh.answer(p.Answer)
					}
				}
				fresh.pass()

				if want, got := fresh.tables(), running.tables(); !maps.EqualFunc(want, got, slices.Equal) {
					t.Fatalf("step %d: the flows differ (-fresh +running):\n%s", step, cmp.Diff(want, got))
				}
				if !reflect.DeepEqual(hybrid.Want, freshHybrid.Want) {
					t.Fatalf("step %d: the firewall is %+v, want %+v", step, hybrid.Want, freshHybrid.Want)
				}
				for id := range running.state.Ports {
					got, want := running.Port(id), fresh.Port(id)
					if got.Verdict != want.Verdict || got.Zone != want.Zone || got.Uniform != want.Uniform {
						t.Fatalf("step %d: port %s is %+v, want %+v", step, id, got, want)
					}
					if got.IsWired() {
						wired++
					}
				}
			}
			if wired < 200 {
				t.Errorf("only %d wired ports were compared", wired)
			}
		})
	}
}

// shareFunc is an extension with nothing but a port's share.
type shareFunc func(flows.Port) plan.Share

func (f shareFunc) Port(_ *plan.Pass, p plan.Port) plan.Share { return f(p.Wired) }

func TestOnlyAVerdictFromEveryExtensionAcceleratesAPort(t *testing.T) {
	for _, verdict := range []model.Verdict{{}, model.StaySlow("it is mirrored"), model.Accelerate()} {
		n := newNode(model.OVSFirewall, new(ovsfw.Extension), shareFunc(func(flows.Port) plan.Share { return plan.Share{Verdict: verdict} }), dvr.Extension{})
		p := newPort(1, 0)
		n.plug(p.ID, 10)
		n.answer(p)
		n.pass()
		if got := n.Port(p.ID); !got.IsWired() || got.Verdict != verdict {
			t.Errorf("the verdict %+v gives %+v", verdict, got)
		}
	}
}

func TestAnyChangeOfAShareButAnotherGrantSuspendsThePort(t *testing.T) {
	// The plan takes a grant on trust, so any flow will do for one.
	flow := func(p flows.Port, protocol model.Protocol) []flows.Flow {
		return flows.Deny(p, policy.Match{Protocol: protocol})
	}
	for name, test := range map[string]struct {
		change   func(*plan.Share, flows.Port)
		suspends bool
	}{
		"nothing":            {func(*plan.Share, flows.Port) {}, false},
		"another grant":      {func(s *plan.Share, p flows.Port) { s.Grants = append(s.Grants, flow(p, model.ICMP)...) }, false},
		"a grant less":       {func(s *plan.Share, _ flows.Port) { s.Grants = nil }, true},
		"another flow":       {func(s *plan.Share, p flows.Port) { s.Flows = append(s.Flows, flow(p, model.ICMP)...) }, true},
		"a flow less":        {func(s *plan.Share, _ flows.Port) { s.Flows = s.Flows[1:] }, true},
		"an outer flow":      {func(s *plan.Share, p flows.Port) { s.OuterFlows = flow(p, model.ICMP) }, true},
		"a zone":             {func(s *plan.Share, _ flows.Port) { s.Zone = 9 }, true},
		"no verdict":         {func(s *plan.Share, _ flows.Port) { s.Verdict = model.Verdict{} }, true},
		"flows made unequal": {func(s *plan.Share, _ flows.Port) { s.Uniform = false }, true},
	} {
		changed := false
		n := newNode(model.NoFirewall, shareFunc(func(p flows.Port) plan.Share {
			share := plan.Share{Flows: flow(p, model.TCP), Grants: flow(p, model.UDP), Uniform: true, Verdict: model.Accelerate()}
			if changed {
				test.change(&share, p)
			}
			return share
		}))
		p := newPort(1, 0)
		n.plug(p.ID, 10)
		n.answer(p)
		if update := n.pass(); len(update.Narrowed) > 0 {
			t.Errorf("a new port suspends %v", set.Sorted(update.Narrowed))
		}
		changed = true
		n.answer(p)
		if got := n.pass().Narrowed.Has(p.ID); got != test.suspends {
			t.Errorf("%s: suspended is %t, want %t", name, got, test.suspends)
		}
	}
}

func TestANewLimitOnWhatAPortSendsSuspendsIt(t *testing.T) {
	n := newNode(model.NoFirewall)
	n.plug(newPort(1, 0).ID, 10)
	for _, step := range []struct {
		kbps     uint32
		suspends bool
	}{{0, false}, {1000, true}, {1000, false}, {500, true}} {
		p := newPort(1, 0)
		p.QoS.Egress.Kbps = step.kbps
		n.answer(p)
		if got := n.pass().Narrowed.Has(p.ID); got != step.suspends {
			t.Errorf("%+v: suspended is %t", step, got)
		}
	}
}

func TestATunnelPortThatCannotBeMadeHoldsUpNoRevocation(t *testing.T) {
	n, p := newNode(model.OVSFirewall, new(ovsfw.Extension)), newPort(1, 0, "a")
	tunnel := model.Tunnel{Type: model.NetworkVXLAN, Peer: netip.MustParseAddr("192.0.2.1")}
	n.plug(p.ID, 10)
	n.answer(p)
	n.state.Accept(model.SwitchUpdate{Groups: map[model.GroupID]*model.SecurityGroup{"a": {ID: "a", Rules: []model.Rule{{Direction: model.Ingress, Family: model.IPv4}}}}})
	n.pass()

	n.state.Accept(model.SwitchUpdate{
		Groups:     map[model.GroupID]*model.SecurityGroup{"a": {ID: "a"}},
		Forwarding: map[model.NetworkID]*model.Forwarding{p.Network: {Flood: []netip.Addr{tunnel.Peer}}},
	})
	n.devices(false)
	if update := n.Flows(); !update.Narrowed.Has(p.ID) || update.Tunnels[tunnel] {
		t.Errorf("without the tunnel port the update is %+v", update)
	}
	if update := n.pass(); !update.Tunnels[tunnel] {
		t.Errorf("the next pass does not make the tunnel port: %+v", update)
	}
}

func TestAPortHasFlowsOnlyWhileItHasANumber(t *testing.T) {
	n, p := newNode(model.OVSFirewall, new(ovsfw.Extension)), newPort(1, 0, "a")
	n.pass()
	empty := n.tables()
	for _, number := range []model.OFPort{0, 5, 0, 6} {
		n.plug(p.ID, number)
		n.answer(p)
		n.pass()
		if got := n.Port(p.ID).Wired.OFPort; got != number || reflect.DeepEqual(n.tables(), empty) != (number == 0) {
			t.Errorf("with the number %d, the port is wired as %d: %s", number, got, cmp.Diff(empty, n.tables()))
		}
	}
}
