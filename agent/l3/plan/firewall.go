package plan

import (
	"cmp"
	"net/netip"
	"slices"

	"shunt/agent/model"
	"shunt/agent/policy"
)

// CutMark is the bit of a conntrack entry's mark that says that a firewall group has cut the connection.
const CutMark = 0x8000

// FirewallPort is a device of a namespace that a firewall group filters.
type FirewallPort struct {
	Port   model.PortID
	Device string
	Group  *model.FirewallGroup
	// Across, if set, is the only device whose traffic with this one is filtered.
	Across string
}

// FirewallPorts returns those of a namespace, sorted by group. view is the router that the namespace amounts to.
//
// Between a distributed router's own networks, each direction of a connection is routed on its sender's node. Conntrack
// cannot follow that, so the router namespace filters only what crosses to the floating namespace.
func FirewallPorts(view *model.Router, role Role) (ports []FirewallPort) {
	for _, port := range view.Interfaces {
		switch {
		case port.Firewall == nil:
		case role != Distributed:
			ports = append(ports, FirewallPort{port.ID, port.InterfaceDevice(), port.Firewall, ""})
		case view.Gateway != nil:
			ports = append(ports, FirewallPort{port.ID, port.InterfaceDevice(), port.Firewall, view.ID.ToFloatingDevice()})
		}
	}
	for _, port := range view.SNATPorts {
		if port.Firewall != nil && role == SNAT {
			ports = append(ports, FirewallPort{port.ID, port.SNATDevice(), port.Firewall, ""})
		}
	}
	slices.SortStableFunc(ports, func(a, b FirewallPort) int { return cmp.Compare(a.Group.ID, b.Group.ID) })
	return ports
}

// Bystander reports whether all that firewall groups could filter of the router crosses other nodes.
func (p *Plan) Bystander() bool {
	r, active := p.Router, p.HA() == nil || p.HA().State == model.HAPrimary
	if !r.Distributed {
		return !active
	}
	return r.Gateway != nil && (p.SNAT == nil || !active) && len(p.View.FloatingIPs) == 0 && !slices.ContainsFunc(r.Interfaces, r.LeavesLocally)
}

// warnOfFirewalls notes where the groups do not do what their owner may expect.
func (c *compiler) warnOfFirewalls() {
	groups := c.router.FirewallGroups()
	for _, group := range groups {
		for _, rule := range slices.Concat(group.Ingress, group.Egress) {
			if rule.Invalid != "" && !rule.Disabled {
				c.plan.warn("rule %s of firewall group %s denies, because it cannot be understood: %s", rule.ID, group.ID, rule.Invalid)
			}
		}
	}
	if len(groups) > 0 && c.router.Distributed && len(c.router.Interfaces) > 1 {
		c.plan.warn("firewall groups do not filter the traffic between the networks of a distributed router")
	}
	for _, port := range c.router.Interfaces {
		if port.Firewall != nil && c.router.LeavesLocally(port) {
			c.plan.warn("%s is in the gateway's address scope, so firewall group %s drops its external connections unless the upstream "+
				"router sends each guest's packets to that guest's node", port.InterfaceDevice(), port.Firewall.ID)
		}
	}
}

// Denied returns a test for the connections whose first packet the firewall groups of one of the plan's namespaces
// would not let through. It returns nil if the namespace has no group.
func (p *Plan) Denied(ns *Namespace) func(Connection) bool {
	ports := FirewallPorts(ns.View, ns.Role)
	if len(ports) == 0 {
		return nil
	}
	own, sides := map[netip.Addr]bool{}, sidesOf(ns.View, p.Router.Routes)
	for _, device := range ns.Devices {
		for _, address := range slices.Concat(device.Addresses, device.Virtual) {
			own[address.Addr()] = true
		}
	}
	forwarded := func(addr netip.Addr) bool { return addr.IsGlobalUnicast() && !own[addr] }
	crossings := map[[2]*model.FirewallGroup]policy.Rules{}
	denies := func(from, to side, packet policy.Packet) bool {
		if ns.Role == Distributed && from.inside == to.inside {
			return false
		}
		key := [2]*model.FirewallGroup{from.group, to.group}
		rules, known := crossings[key]
		if !known {
			rules = policy.OfCrossing(from.group, to.group)
			crossings[key] = rules
		}
		return rules.Evaluate(packet, nil).Action != policy.Allow
	}
	return func(c Connection) bool {
		if !forwarded(c.Source.Addr()) || !forwarded(c.NewDestination.Addr()) {
			return false
		}
		packet := policy.Packet{Protocol: c.Protocol, Source: c.Source, Destination: c.NewDestination}
		for _, from := range sides.of(c.Source.Addr()) {
			for _, to := range sides.of(c.NewDestination.Addr()) {
				if denies(from, to, packet) {
					return true
				}
			}
		}
		return false
	}
}

// A side is where a prefix lies: behind one of the router's interfaces, or else outside.
type side struct {
	prefix netip.Prefix
	inside bool
	group  *model.FirewallGroup
}

// sides are sorted from the longest prefix to the shortest.
type sides []side

// sidesOf stands in for the devices that conntrack does not record.
func sidesOf(view *model.Router, routes []model.Route) sides {
	var connected sides
	for _, port := range slices.Concat(view.Interfaces, view.SNATPorts) {
		for _, address := range port.Addresses {
			connected = append(connected, side{address.Masked(), true, port.Firewall})
		}
	}
	if view.Gateway != nil {
		for _, prefix := range slices.Concat(view.Gateway.Addresses, view.Gateway.ExtraSubnets) {
			connected = append(connected, side{prefix: prefix.Masked()})
		}
	}
	longestFirst := func(a, b side) int { return b.prefix.Bits() - a.prefix.Bits() }
	slices.SortStableFunc(connected, longestFirst)
	all := slices.Clone(connected)
	for _, route := range routes {
		if hop := connected.of(route.NextHop)[0]; hop.prefix.IsValid() {
			all = append(all, side{route.Destination.Masked(), hop.inside, hop.group})
		}
	}
	slices.SortStableFunc(all, longestFirst)
	return all
}

// of returns at least one side. There are several where routes share a destination.
func (s sides) of(addr netip.Addr) (found sides) {
	for _, side := range s {
		if side.prefix.Contains(addr) && (found == nil || side.prefix == found[0].prefix) {
			found = append(found, side)
		}
	}
	if found == nil {
		return sides{{}}
	}
	return found
}
