package apply

import (
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/netdev"
	"shunt/agent/model"
	"shunt/agent/namespace"
	"shunt/agent/set"
)

// defaultIPv6Metric is what the kernel gives an IPv6 route that names none.
const defaultIPv6Metric = 1024

type routeKey struct {
	table       plan.Table
	destination netip.Prefix
}

// heldRoute is a route that the kernel has.
type heldRoute struct {
	hops     []plan.NextHop
	protocol netlink.RouteProtocol
	// rivalled says that another route to its destination has other hops.
	rivalled bool
}

// routing is a set of routes and of the rules that choose among their tables.
type routing struct {
	routes map[routeKey]heldRoute
	rules  []plan.Rule
}

func (p *pass) compareRouting() error {
	if p.keepalivedRuns() {
		return p.compareVirtualRoutes()
	}
	have, err := p.readRouting()
	if err != nil {
		return err
	}
	for _, route := range p.plan.Routes {
		key := routeKey{route.Table, route.Destination}
		held, replaces := have.routes[key]
		delete(have.routes, key)
		if slices.Equal(held.hops, route.NextHops) && held.protocol != unix.RTPROT_KEEPALIVED {
			continue
		}
		if replaces {
			p.Change(model.Remove, "route", describeRoute(key, held.hops), func() error { return nil })
		}
		p.Change(model.Add, "route", describeRoute(key, route.NextHops), func() error { return p.replaceRoute(route, unix.RTPROT_STATIC) })
	}
	for _, rule := range set.Without(p.plan.Rules, have.rules) {
		p.Change(model.Add, "routing rule", describeRule(rule), func() error { return p.NS.RuleAdd(toNetlinkRule(rule)) })
	}
	p.removeRouting(routing{have.routes, set.Without(have.rules, p.plan.Rules)})
	return nil
}

// removeRouting leaves the rules if a route stays, since only they say whose its table is.
func (p *pass) removeRouting(stale routing) {
	routeStays := false
	for key, held := range stale.routes {
		p.Change(model.Remove, "route", describeRoute(key, held.hops), func() error {
			route := &netlink.Route{Dst: netdev.IPNet(key.destination), Table: int(key.table), Scope: netlink.SCOPE_NOWHERE, Protocol: held.protocol}
			err := namespace.Unless(unix.ESRCH, p.NS.RouteDel(route))
			routeStays = routeStays || err != nil
			return err
		})
	}
	for _, rule := range stale.rules {
		p.Change(model.Remove, "routing rule", describeRule(rule), func() error {
			if routeStays {
				return nil
			}
			return namespace.Unless(unix.ENOENT, p.NS.RuleDel(toNetlinkRule(rule)))
		})
	}
}

// readRouting returns what is the agent's: the rules for tables that are numbered its way, those tables, and the main
// table's routes with the default metric that are static, or that a killed keepalived has left. In a floating namespace
// it leaves out what is another router's.
func (p *pass) readRouting() (routing, error) {
	have := routing{routes: map[routeKey]heldRoute{}}
	if p.NS == nil {
		return have, nil
	}
	tables, err := p.readRoutingRules(&have)
	if err != nil {
		return have, err
	}
	routes, err := netdev.Consistent(func() ([]netlink.Route, error) {
		return p.NS.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Table: unix.RT_TABLE_UNSPEC}, netlink.RT_FILTER_TABLE)
	})
	if err != nil {
		return have, fmt.Errorf("list routes: %w", err)
	}
	names := map[int]string{}
	for name, link := range p.Links {
		names[link.Attrs().Index] = name
	}
	for _, route := range routes {
		table := plan.Table(route.Table)
		if table == unix.RT_TABLE_MAIN && (route.Protocol == unix.RTPROT_STATIC || route.Protocol == unix.RTPROT_KEEPALIVED) {
			table = 0
		}
		if !tables[table] || route.Dst == nil || p.leadsToAnother(names[route.LinkIndex]) ||
			(route.Priority != 0 && (route.Family != netlink.FAMILY_V6 || route.Priority != defaultIPv6Metric)) {
			continue
		}
		hops := []plan.NextHop{{Device: names[route.LinkIndex], Via: netdev.Addr(route.Gw)}}
		if len(route.MultiPath) > 0 {
			hops = nil
		}
		for _, hop := range route.MultiPath {
			hops = append(hops, plan.NextHop{Device: names[hop.LinkIndex], Via: netdev.Addr(hop.Gw)})
		}
		slices.SortFunc(hops, plan.NextHop.Compare)
		key := routeKey{table, netdev.Prefix(route.Dst)}
		other, twice := have.routes[key]
		have.routes[key] = heldRoute{hops, route.Protocol, other.rivalled || twice && !slices.Equal(other.hops, hops)}
	}
	return have, nil
}

// readRoutingRules returns the tables that are the agent's.
func (p *pass) readRoutingRules(have *routing) (map[plan.Table]bool, error) {
	rules, err := netdev.Consistent(func() ([]netlink.Rule, error) { return p.NS.RuleList(netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list routing rules: %w", err)
	}
	tables := map[plan.Table]bool{0: true, plan.FloatingTable: true}
	for _, route := range p.plan.Routes {
		tables[route.Table] = true
	}
	var others []plan.Table
	for _, listed := range rules {
		rule := plan.Rule{Priority: listed.Priority, Device: listed.IifName, Table: plan.Table(listed.Table)}
		if listed.Src != nil {
			rule.From = netdev.Prefix(listed.Src)
		}
		switch {
		case rule.Priority < plan.FirstFloatingPriority || (rule.Table != plan.FloatingTable && int(rule.Table) != rule.Priority):
		case p.leadsToAnother(rule.Device):
			others = append(others, rule.Table)
		default:
			have.rules, tables[rule.Table] = append(have.rules, rule), true
		}
	}
	for _, table := range others {
		delete(tables, table)
	}
	return tables, nil
}

func toNetlinkRule(rule plan.Rule) *netlink.Rule {
	r := netlink.NewRule()
	r.Priority, r.IifName, r.Table = rule.Priority, rule.Device, int(rule.Table)
	if rule.From.IsValid() {
		r.Src = netdev.IPNet(rule.From)
	}
	return r
}

func describeRoute(key routeKey, hops []plan.NextHop) string {
	text := key.destination.String()
	for _, hop := range hops {
		if hop.Via.IsValid() {
			text += " via " + hop.Via.String()
		}
		text += " dev " + hop.Device
	}
	if key.table != 0 {
		text += fmt.Sprint(" table ", key.table)
	}
	return text
}

func describeRule(rule plan.Rule) string {
	text := fmt.Sprint("priority ", rule.Priority)
	if rule.From.IsValid() {
		text += " from " + rule.From.String()
	}
	if rule.Device != "" {
		text += " iif " + rule.Device
	}
	return fmt.Sprint(text, " lookup ", rule.Table)
}

func (p *pass) replaceRoute(want plan.Route, protocol netlink.RouteProtocol) error {
	route := &netlink.Route{Dst: netdev.IPNet(want.Destination), Table: int(want.Table), Protocol: protocol}
	for _, hop := range want.NextHops {
		link := p.Links[hop.Device]
		if link == nil {
			return fmt.Errorf("%s is not plugged", hop.Device)
		}
		route.MultiPath = append(route.MultiPath, &netlink.NexthopInfo{LinkIndex: link.Attrs().Index, Gw: net.IP(hop.Via.AsSlice())})
	}
	if only := route.MultiPath[0]; len(route.MultiPath) == 1 {
		route.LinkIndex, route.Gw, route.MultiPath = only.LinkIndex, only.Gw, nil
		if only.Gw == nil {
			route.Scope = netlink.SCOPE_LINK
		}
	}
	return p.NS.RouteReplace(route)
}
