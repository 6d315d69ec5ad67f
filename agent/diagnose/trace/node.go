package trace

import (
	"context"
	"net/netip"
	"slices"
	"strings"

	"shunt/agent/admin"
	"shunt/agent/diagnose"
	"shunt/agent/l2/ext/hybridfw"
	"shunt/agent/l2/ext/hybridfw/applier"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/policy"
	"shunt/loader"
	"shunt/maps"
)

// node is what has been read of the node before a trace.
type node struct {
	runDir      string
	status      admin.SwitchStatus
	wiring      admin.Wiring
	routing     admin.RouterWiring
	names       model.Names
	routerNames map[model.RouterID]model.Name
	switchd     *ovs.Switchd
	attachments []ovs.Attachment
	routers     []*routerView
	// legs has the routers' devices that are plugged into OVS, except those of the ports in standby.
	legs []*leg
	// standby has the ports of HA routers whose primary, with the same MACs and addresses, is on another node.
	standby []model.PortID
	// firewall is nil unless the node has the hybrid one.
	firewall *hybridfw.Firewall
	// inspector is nil if the fast path is off. inspectErr does not end a trace: the rest is worth having.
	inspector  *loader.Inspector
	inspectErr error
	cached     []maps.Flow
}

// leg is a router's device, with the port that it is plugged in as.
type leg struct {
	*Leg
	router *routerView
	port   admin.Port
}

func readNode(ctx context.Context, runDir string) (n *node, err error) {
	n = &node{runDir: runDir}
	if n.status, err = admin.Query[admin.SwitchStatus](ctx, runDir, admin.L2); err != nil {
		return nil, err
	}
	if n.wiring, err = admin.Ask[admin.Wiring](ctx, runDir, admin.L2, admin.TopicWiring); err != nil {
		return nil, err
	}
	n.names, n.routerNames = n.wiring.Names, map[model.RouterID]model.Name{}
	routing, _ := admin.Query[admin.RoutingStatus](ctx, runDir, admin.L3) // Without it, routers go by their ids.
	for _, router := range routing.Routers {
		n.routerNames[router.ID] = router.Name
	}
	n.routing, _ = admin.Ask[admin.RouterWiring](ctx, runDir, admin.L3, admin.TopicRouterWiring) // Without it, iptables's rules are quoted.
	n.switchd = ovs.NewSwitchd(n.wiring.Settings.OVS)
	if n.attachments, err = n.switchd.Attachments(ctx, n.status.Datapath); err != nil {
		return nil, err
	}
	if settings := n.wiring.Settings; settings.Firewall == model.HybridFirewall {
		if n.firewall, err = new(applier.Dumper).Dump(ctx, !settings.NoIPSets); err != nil {
			return nil, err
		}
	}
	if n.routers, err = viewRouters(); err != nil {
		return nil, err
	}
	for _, router := range n.routers {
		n.addLegs(router)
	}
	if n.status.FastPath.Enabled {
		if n.inspector, n.inspectErr = loader.Inspect(n.wiring.PinPath); n.inspectErr == nil {
			n.cached, n.inspectErr = n.inspector.Flows()
		}
	}
	return n, nil
}

func (n *node) addLegs(router *routerView) {
	ha := slices.ContainsFunc(router.Legs, func(l Leg) bool { return strings.HasPrefix(l.Name, model.HAPrefix) })
	for i := range router.Legs {
		port, plugged := n.portOn(router.Legs[i].Name)
		switch l := (&leg{&router.Legs[i], router, port}); {
		case !plugged:
		case ha && !slices.ContainsFunc(port.Addresses, l.owns):
			n.standby = append(n.standby, port.ID)
		default:
			n.legs = append(n.legs, l)
		}
	}
}

// otherEnd returns the peer of a veth between a distributed router and a floating namespace, or nil.
func (n *node) otherEnd(device string) *leg {
	for near, far := range map[string]string{model.ToFloatingPrefix: model.ToRouterPrefix, model.ToRouterPrefix: model.ToFloatingPrefix} {
		id, found := strings.CutPrefix(device, near)
		for _, router := range n.routers {
			if i := slices.IndexFunc(router.Legs, func(l Leg) bool { return found && l.Name == far+id }); i >= 0 {
				return &leg{Leg: &router.Legs[i], router: router}
			}
		}
	}
	return nil
}

func (n *node) close() {
	if n.inspector != nil {
		n.inspector.Close()
	}
}

func find[T any](all []T, wanted func(T) bool) (found T, ok bool) {
	if i := slices.IndexFunc(all, wanted); i >= 0 {
		return all[i], true
	}
	return found, false
}

func (n *node) portOn(device string) (admin.Port, bool) {
	return find(n.status.Ports, func(p admin.Port) bool { return p.Device == device })
}

func (n *node) wired(id model.PortID) (admin.WiredPort, bool) {
	return find(n.wiring.Ports, func(p admin.WiredPort) bool { return p.ID == id })
}

func (n *node) attachment(name string) (ovs.Attachment, bool) {
	return find(n.attachments, func(a ovs.Attachment) bool { return a.Name == name })
}

// uplinks returns the ports by which a physical network's bridge reaches the wire.
func (n *node) uplinks(segment model.Segment) []ovs.Attachment {
	bridge := n.wiring.Settings.BridgeMappings[segment.PhysicalNetwork]
	return slices.DeleteFunc(slices.Clone(n.attachments), func(a ovs.Attachment) bool { return a.Bridge != bridge || !a.IsUplink() })
}

func (n *node) policyOf(p admin.WiredPort) policy.Port { return diagnose.PolicyOf(p, n.wiring.Groups) }

func (l *leg) owns(addr netip.Addr) bool {
	return slices.ContainsFunc(l.Addresses, func(p netip.Prefix) bool { return p.Addr() == addr })
}

func (l *leg) onLink(addr netip.Addr) bool {
	return slices.ContainsFunc(l.Addresses, func(p netip.Prefix) bool { return p.Contains(addr) })
}
