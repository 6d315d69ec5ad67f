package l3

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"shunt/agent/l3/ext/metadata"
	"shunt/agent/l3/ext/portforward"
	"shunt/agent/l3/ext/qos"
	"shunt/agent/l3/ext/radvd"
	"shunt/agent/l3/plan"
	"shunt/agent/model"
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
		facts := plan.Facts{
			IPv6: true, Link: plan.Link{Subnet: netip.MustParsePrefix("169.254.64.2/31")}, Priorities: map[netip.Addr]int{}, Connected: true, Running: true, Primary: true,
		}
		for i, floating := range desired.FloatingIPs {
			facts.Priorities[floating.Address] = plan.FirstFloatingPriority + i
		}
		compiler := plan.Compiler{Settings: &r.node, Extensions: []plan.Extension{metadata.Share, radvd.Share, portforward.Share, qos.Share}}
		p, err := compiler.Compile(desired, facts)
		if err != nil {
			continue
		}
		built++
		c.AddData(fastmaps.CompileRouter(p.Router, 1, nil, fastmaps.RouterFilters{}))
		for _, ns := range p.Namespaces() {
			c.AddData(ns.Devices, ns.Routes, ns.Rules)
			for _, family := range rpctest.Families {
				c.AddCommands(plan.Owner.Diff(nil, ns.IPTables[family]))
			}
			for _, daemon := range ns.Daemons {
				c.AddCommands(daemon.Config)
			}
			if ns.VRRP != nil {
				c.AddCommands(ns.VRRP.Keepalived.Config)
			}
		}
	}
	return c, built
}
