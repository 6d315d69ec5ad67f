package neutron

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"pgregory.net/rapid"

	"shunt/agent/iptables"
	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/router"
	"shunt/flows"
	fastmaps "shunt/maps"
)

// compiled is all that the compilers make of what a source has said.
type compiled struct {
	// Commands are flows, iptables rules and daemons' configurations, line by line.
	Commands []string
	// Data is what reaches the node in binary: map entries, links and routes.
	Data []string
}

func (c *compiled) addCommands(text string) {
	c.Commands = slices.AppendSeq(c.Commands, strings.Lines(text))
}

func (c *compiled) addData(values ...any) {
	for _, value := range values {
		c.Data = append(c.Data, fmt.Sprintf("%+v", value))
	}
}

var families = []model.Family{model.IPv4, model.IPv6}

// switchRig takes the steps of a SwitchSource's loop one by one, and keeps its updates as the agent does.
type switchRig struct {
	*SwitchSource
	replay
	handlers []oslo.Endpoint

	ports      map[model.PortID]*model.Port
	groups     map[model.GroupID]*model.SecurityGroup
	sets       map[model.AddressSetID][]netip.Prefix
	forwarding map[model.NetworkID]*model.Forwarding
	peers      map[model.Tunnel]bool
}

func newSwitchRig(t rapid.TB, firewall model.Firewall, l2population bool) *switchRig {
	source, err := NewSwitchSource(offline, model.SwitchSettings{
		Host: "node1", Firewall: firewall, QoS: true, DistributedRouting: true,
		Tunnels: model.TunnelSettings{Types: []model.NetworkType{model.NetworkVXLAN}, LocalIP: addr("10.91.0.1"), L2Population: l2population},
	}, quiet)
	if err != nil {
		t.Fatal(err)
	}
	r := &switchRig{
		SwitchSource: source, handlers: source.endpoints(),
		ports: map[model.PortID]*model.Port{}, groups: map[model.GroupID]*model.SecurityGroup{},
		sets: map[model.AddressSetID][]netip.Prefix{}, forwarding: map[model.NetworkID]*model.Forwarding{},
		peers: map[model.Tunnel]bool{},
	}
	source.exchange = r.exchange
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

func (r *switchRig) hear(m message) (err error) {
	r.tasks.Go(func() { err = deliver(r.handlers, m) })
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
func (r *switchRig) compile() (c compiled) {
	var (
		integration, tunnel flows.Table
		hybrid              []iptables.HybridPort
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
		integration.Set(flows.Unit(id), bridge.Port(wired, conjunctions))
		for set, conjunction := range conjunctions {
			integration.Set(flows.Unit("set "+set), bridge.AddressSet(conjunction, r.sets[set]))
		}
		hybrid = append(hybrid, iptables.HybridPort{ID: id, Port: p, Zone: 5000, Groups: wired.SecurityGroups, Sets: r.sets, NoIPSets: i%2 == 1})
		fast[p.Network] = append(fast[p.Network], fastmaps.Port{Port: p, Filtered: p.Filtered(), Device: &fastmaps.Attachment{Ifindex: fastmaps.Ifindex(i + 1)}})
		c.addData(p.QoS, p.Trunk)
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
		c.addData(fastmaps.CompileNetwork(fastmaps.Network{
			ID: ids[i], Segment: n.Segment, Exit: new(fastmaps.Attachment), Ports: fast[ids[i]], Remotes: forwarding.Remotes,
		}))
	}
	for _, entry := range slices.Concat(integration.Entries(), tunnel.Entries()) {
		c.addCommands(entry.String())
	}
	if r.node.Firewall == model.HybridFirewall {
		r.compileHybrid(&c, hybrid)
	}
	c.addData(r.peers, r.dvr.sent)
	return c
}

func (r *switchRig) compileHybrid(c *compiled, ports []iptables.HybridPort) {
	for _, family := range families {
		var rules []iptables.PortRules
		for _, p := range ports {
			rules = append(rules, p.Compile(family))
		}
		c.addCommands(iptables.DiffHybrid(nil, iptables.Assemble(rules)))
		for _, id := range slices.Sorted(maps.Keys(r.sets)) {
			for _, member := range iptables.SetMembers(r.sets[id], family) {
				c.addCommands(fmt.Sprintln(iptables.SetName(id, family), member))
			}
		}
	}
}

// routerRig is a RouterSource that has registered.
type routerRig struct {
	*RouterSource
	replay
	ids []model.RouterID
}

func newRouterRig(t rapid.TB, c conversation) *routerRig {
	source, err := NewRouterSource(offline, model.RouterSettings{
		Host: "node1", Mode: model.ModeDVRSNAT,
		Extensions: model.RouterExtensions{PortForwarding: true, FloatingIPQoS: true, GatewayQoS: true},
	}, quiet)
	if err != nil {
		t.Fatal(err)
	}
	r := &routerRig{RouterSource: source, replay: replay{conversation: c}}
	source.exchange, source.notices = r.exchange, make(chan model.RouterNotice, 16)
	close(source.registered)
	if r.ids, err = source.RouterIDs(context.Background()); err != nil {
		t.Fatal(err)
	}
	slices.Sort(r.ids)
	return r
}

// compile fetches the routers. built counts those that the agent would not leave as they are.
func (r *routerRig) compile() (c compiled, built int, err error) {
	routers, err := r.Routers(context.Background(), r.ids)
	c, built = r.compileRouters(routers)
	return c, built, err
}

func (r *routerRig) compileRouters(routers []*model.Router) (c compiled, built int) {
	slices.SortFunc(routers, func(a, b *model.Router) int { return strings.Compare(string(a.ID), string(b.ID)) })
	for _, desired := range routers {
		facts := router.Facts{
			IPv6: true, Link: router.Link{Subnet: prefix("169.254.64.2/31")}, Priorities: map[netip.Addr]int{}, Connected: true, Electing: true, Primary: true,
		}
		for i, floating := range desired.FloatingIPs {
			facts.Priorities[floating.Address] = router.FirstFloatingPriority + i
		}
		plan, err := router.Compile(desired, &r.node, facts)
		if err != nil {
			continue
		}
		built++
		c.addData(fastmaps.CompileRouter(plan.Router, 1, true))
		for _, ns := range plan.Namespaces() {
			c.addData(ns.Devices, ns.Routes, ns.Rules)
			for _, family := range families {
				c.addCommands(iptables.L3Agent.Diff(nil, iptables.Compile(ns.View, family, iptables.Options{Settings: &r.node, Part: ns.Part}, nil)))
			}
			for _, daemon := range ns.Daemons {
				c.addCommands(daemon.Config)
			}
			if ns.Election != nil {
				c.addCommands(ns.Election.Keepalived.Config)
			}
		}
	}
	return c, built
}
