package l3

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"shunt/agent/iptables"
	"shunt/agent/model"
	"shunt/agent/router"
	fastmaps "shunt/maps"
	"shunt/test/rpctest"
)

type fields = map[string]any

func TestMain(m *testing.M) { rpctest.Main(m) }

// routerRig is a RouterSource that has registered.
type routerRig struct {
	*Source
	rpctest.Replay
	ids []model.RouterID
}

func newRouterRig(t rapid.TB, c rpctest.Conversation) *routerRig {
	source, err := New(rpctest.Offline, model.RouterSettings{
		Host: "node1", Mode: model.ModeDVRSNAT,
		Extensions: model.RouterExtensions{PortForwarding: true, FloatingIPQoS: true, GatewayQoS: true},
	}, rpctest.Quiet)
	if err != nil {
		t.Fatal(err)
	}
	r := &routerRig{Source: source, Replay: rpctest.Replay{Conversation: c}}
	source.Exchange, source.notices = r.Answer, make(chan model.RouterNotice, 16)
	close(source.registered)
	if r.ids, err = source.RouterIDs(context.Background()); err != nil {
		t.Fatal(err)
	}
	slices.Sort(r.ids)
	return r
}

// compile fetches the routers. built counts those that the agent would not leave as they are.
func (r *routerRig) compile() (c rpctest.Compiled, built int, err error) {
	routers, err := r.Routers(context.Background(), r.ids)
	c, built = r.compileRouters(routers)
	return c, built, err
}

func (r *routerRig) compileRouters(routers []*model.Router) (c rpctest.Compiled, built int) {
	slices.SortFunc(routers, func(a, b *model.Router) int { return strings.Compare(string(a.ID), string(b.ID)) })
	for _, desired := range routers {
		facts := router.Facts{
			IPv6: true, Link: router.Link{Subnet: netip.MustParsePrefix("169.254.64.2/31")}, Priorities: map[netip.Addr]int{}, Connected: true, Electing: true, Primary: true,
		}
		for i, floating := range desired.FloatingIPs {
			facts.Priorities[floating.Address] = router.FirstFloatingPriority + i
		}
		plan, err := router.Compile(desired, &r.node, facts)
		if err != nil {
			continue
		}
		built++
		c.AddData(fastmaps.CompileRouter(plan.Router, 1, true))
		for _, ns := range plan.Namespaces() {
			c.AddData(ns.Devices, ns.Routes, ns.Rules)
			for _, family := range rpctest.Families {
				c.AddCommands(iptables.L3Agent.Diff(nil, iptables.Compile(ns.View, family, iptables.Options{Settings: &r.node, Part: ns.Part}, nil)))
			}
			for _, daemon := range ns.Daemons {
				c.AddCommands(daemon.Config)
			}
			if ns.Election != nil {
				c.AddCommands(ns.Election.Keepalived.Config)
			}
		}
	}
	return c, built
}
