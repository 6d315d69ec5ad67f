package l2

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"shunt/agent/l2/ext/hybridfw"
	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/policy"
	"shunt/flows"
	fastmaps "shunt/maps"
	"shunt/test/rpctest"
)

type fields = map[string]any

func TestMain(m *testing.M) { rpctest.Main(m) }

// switchRig takes the steps of a SwitchSource's loop one by one, and keeps its updates as the agent does.
type switchRig struct {
	*Source
	rpctest.Replay
	handlers []oslo.Endpoint

	ports      map[model.PortID]*model.Port
	groups     map[model.GroupID]*model.SecurityGroup
	sets       map[model.AddressSetID][]model.Member
	forwarding map[model.NetworkID]*model.Forwarding
	peers      map[model.Tunnel]bool
}

func newSwitchRig(t rapid.TB, firewall model.Firewall, l2population bool) *switchRig {
	source, err := New(rpctest.Offline, model.SwitchSettings{
		Host: "node1", Firewall: firewall, QoS: true, DistributedRouting: true,
		Tunnels: model.TunnelSettings{Types: []model.NetworkType{model.NetworkVXLAN}, LocalIP: netip.MustParseAddr("10.91.0.1"), L2Population: l2population},
	}, rpctest.Quiet)
	if err != nil {
		t.Fatal(err)
	}
	r := &switchRig{
		Source: source, handlers: source.endpoints(),
		ports: map[model.PortID]*model.Port{}, groups: map[model.GroupID]*model.SecurityGroup{},
		sets: map[model.AddressSetID][]model.Member{}, forwarding: map[model.NetworkID]*model.Forwarding{},
		peers: map[model.Tunnel]bool{},
	}
	source.Exchange = r.Answer
	return r
}

func (r *switchRig) set(id model.PortID, state model.PortState) {
	r.Notify(model.SwitchEvent{Ports: map[model.PortID]model.PortState{id: state}})
	r.takeEvents()
	if state == model.PortUnplugged {
		delete(r.ports, id)
	}
}

// drain returns once the handlers and calls that are under way have had their effect.
func (r *switchRig) drain() {
	go func() {
		r.tasks.Wait()
		r.inbox <- nil
	}()
	for do := <-r.inbox; do != nil; do = <-r.inbox {
		do()
	}
}

func (r *switchRig) hear(m rpctest.Message) (err error) {
	r.tasks.Go(func() { err = rpctest.Deliver(r.handlers, m) })
	r.drain()
	return err
}

func (r *switchRig) flush() {
	u, _ := r.nextUpdate()
	maps.Copy(r.ports, u.Ports)
	maps.Copy(r.groups, u.Groups)
	maps.Copy(r.sets, u.AddressSets)
	maps.Copy(r.forwarding, u.Forwarding)
	maps.Copy(r.peers, u.Tunnels)
	for id, p := range u.Ports {
		if p != nil {
			r.set(id, model.PortUp)
		}
	}
}

// settle makes the calls that are due. The rounds are enough for a port, its group, a remote group and the reports.
func (r *switchRig) settle() {
	for range 6 {
		r.flush()
		for _, start := range []func(context.Context){r.startPulls, r.startTunnelSync, r.startDVRFetch, r.startReport, r.startTrunkReport} {
			start(context.Background())
		}
		r.drain()
	}
	r.flush()
}

// compile numbers ports, networks and peers by their order, where the agent has OVS's numbers.
func (r *switchRig) compile() (c rpctest.Compiled) {
	var (
		integration, tunnel flows.Table
		hybrid              []hybridfw.Port
		networks            []flows.Network
		ids                 []model.NetworkID
		fast                = map[model.NetworkID][]fastmaps.Port{}
		bridge              = flows.Integration{Firewall: r.node.Firewall, Distributed: true}
	)
	for i, id := range slices.Sorted(maps.Keys(r.ports)) {
		p := r.ports[id]
		if p == nil || !p.AdminUp {
			continue
		}
		if !slices.Contains(ids, p.Network) {
			ids = append(ids, p.Network)
			networks = append(networks, flows.Network{VLAN: model.LocalVLAN(len(ids)), Segment: p.Segment})
		}
		wired := flows.Port{Port: p, OFPort: model.OFPort(i + 1), VLAN: networks[slices.Index(ids, p.Network)].VLAN}
		for _, group := range p.Groups {
			wired.SecurityGroups = append(wired.SecurityGroups, r.groups[group])
		}
		conjunctions := flows.NewConjunctionIDs(bridge.AddressSets(wired))
		integration.Set(flows.Unit(id), slices.Concat(bridge.Port(wired), bridge.Rules(wired, conjunctions)))
		for set, conjunction := range conjunctions {
			integration.Set(flows.Unit("set "+set), bridge.AddressSet(conjunction, r.sets[set]))
		}
		hybrid = append(hybrid, hybridfw.Port{ID: id, Port: p, Zone: 5000, Policy: policy.OfGroups(wired.SecurityGroups), Sets: r.sets, NoIPSets: i%2 == 1})
		fast[p.Network] = append(fast[p.Network], fastmaps.Port{Port: p, Filtered: p.Filtered(), Device: &fastmaps.Attachment{Ifindex: fastmaps.Ifindex(i + 1)}})
		c.AddData(p.QoS, p.Trunk)
	}
	for i, n := range networks {
		var forwarding model.Forwarding
		if known := r.forwarding[ids[i]]; known != nil {
			forwarding = *known
		}
		compiler, peers := flows.Tunnel{Patch: 1, ARPResponder: true}, flows.Tunnels{}
		for j, peer := range forwarding.Flood {
			peers[peer] = model.OFPort(j + 2)
		}
		tunnel.Set(flows.Unit(ids[i]), slices.Concat(compiler.Network(n), compiler.Flood(n, forwarding.Flood, peers), compiler.Remotes(n, forwarding.Remotes, peers)))
		c.AddData(fastmaps.CompileNetwork(fastmaps.Network{
			ID: ids[i], Segment: n.Segment, Exit: new(fastmaps.Attachment), Ports: fast[ids[i]], Remotes: forwarding.Remotes,
		}))
	}
	for _, entry := range slices.Concat(integration.Entries(), tunnel.Entries()) {
		c.AddCommands(entry.String())
	}
	if r.node.Firewall == model.HybridFirewall {
		r.compileHybrid(&c, hybrid)
	}
	c.AddData(r.peers, r.dvr.sent)
	return c
}

func (r *switchRig) compileHybrid(c *rpctest.Compiled, ports []hybridfw.Port) {
	for _, family := range rpctest.Families {
		var rules []hybridfw.PortRules
		for _, p := range ports {
			rules = append(rules, p.Compile(family))
		}
		c.AddCommands(hybridfw.Diff(nil, hybridfw.Assemble(rules)))
		for _, id := range slices.Sorted(maps.Keys(r.sets)) {
			for _, member := range hybridfw.SetMembers(r.sets[id], family) {
				c.AddCommands(fmt.Sprintln(hybridfw.SetName(id, family), member))
			}
		}
	}
}
