package host

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netdev"
	"shunt/agent/router"
)

// defaultIPv6Metric is what the kernel gives an IPv6 route that names none.
const defaultIPv6Metric = 1024

type routeKey struct {
	table       router.Table
	destination netip.Prefix
}

// routing is a set of routes and of the rules that choose among their tables.
type routing struct {
	routes map[routeKey][]router.NextHop
	rules  []router.Rule
}

func (p *pass) applyRouting() error {
	if p.keepalivedRuns() {
		return nil
	}
	have, err := p.readRouting()
	if err != nil {
		return err
	}
	routes, rules, stale := p.compareRouting(have)
	var errs []error
	for _, route := range routes {
		if err := p.replaceRoute(route); err != nil {
			errs = append(errs, fmt.Errorf("add the route to %s: %w", route.Destination, err))
		}
	}
	for _, rule := range rules {
		p.Changed = true
		if err := p.ns.RuleAdd(toNetlinkRule(rule)); err != nil {
			errs = append(errs, fmt.Errorf("add the routing rule %s: %w", describeRule(rule), err))
		}
	}
	return errors.Join(append(errs, p.removeRouting(stale))...)
}

// compareRouting returns what is to be written, and what of have is to go. It uses have up.
func (p *pass) compareRouting(have routing) (routes []router.Route, rules []router.Rule, stale routing) {
	for _, route := range p.plan.Routes {
		key := routeKey{route.Table, route.Destination}
		if !slices.Equal(have.routes[key], route.NextHops) {
			routes = append(routes, route)
		}
		delete(have.routes, key)
	}
	return routes, missingFrom(have.rules, p.plan.Rules), routing{have.routes, missingFrom(p.plan.Rules, have.rules)}
}

// removeRouting leaves the rules if a route stays, since only they say whose its table is.
func (p *pass) removeRouting(stale routing) error {
	var errs []error
	for key := range stale.routes {
		p.Changed = true
		route := &netlink.Route{Dst: netdev.IPNet(key.destination), Table: int(key.table), Scope: netlink.SCOPE_NOWHERE}
		if key.table == 0 {
			route.Protocol = unix.RTPROT_STATIC
		}
		if err := p.ns.RouteDel(route); err != nil && !errors.Is(err, unix.ESRCH) {
			errs = append(errs, fmt.Errorf("remove the route to %s: %w", key.destination, err))
		}
	}
	if len(errs) > 0 {
		return errors.Join(errs...)
	}
	for _, rule := range stale.rules {
		p.Changed = true
		if err := p.ns.RuleDel(toNetlinkRule(rule)); err != nil && !errors.Is(err, unix.ENOENT) {
			errs = append(errs, fmt.Errorf("remove the routing rule %s: %w", describeRule(rule), err))
		}
	}
	return errors.Join(errs...)
}

// readRouting returns what is the agent's: the rules for tables that are numbered its way, those tables, and the main
// table's static routes with the default metric. In a floating namespace it leaves out what is another router's.
func (p *pass) readRouting() (routing, error) {
	have := routing{routes: map[routeKey][]router.NextHop{}}
	tables, err := p.readRoutingRules(&have)
	if err != nil {
		return have, err
	}
	routes, err := netdev.Consistent(func() ([]netlink.Route, error) {
		return p.ns.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Table: unix.RT_TABLE_UNSPEC}, netlink.RT_FILTER_TABLE)
	})
	if err != nil {
		return have, fmt.Errorf("list routes: %w", err)
	}
	names := map[int]string{}
	for name, link := range p.links {
		names[link.Attrs().Index] = name
	}
	for _, route := range routes {
		table := router.Table(route.Table)
		if table == unix.RT_TABLE_MAIN && route.Protocol == unix.RTPROT_STATIC {
			table = 0
		}
		if !tables[table] || route.Dst == nil || p.leadsToAnother(names[route.LinkIndex]) ||
			(route.Priority != 0 && (route.Family != netlink.FAMILY_V6 || route.Priority != defaultIPv6Metric)) {
			continue
		}
		hops := []router.NextHop{{Device: names[route.LinkIndex], Via: netdev.Addr(route.Gw)}}
		if len(route.MultiPath) > 0 {
			hops = nil
		}
		for _, hop := range route.MultiPath {
			hops = append(hops, router.NextHop{Device: names[hop.LinkIndex], Via: netdev.Addr(hop.Gw)})
		}
		slices.SortFunc(hops, router.NextHop.Compare)
		have.routes[routeKey{table, netdev.Prefix(route.Dst)}] = hops
	}
	return have, nil
}

// readRoutingRules returns the tables that are the agent's.
func (p *pass) readRoutingRules(have *routing) (map[router.Table]bool, error) {
	rules, err := netdev.Consistent(func() ([]netlink.Rule, error) { return p.ns.RuleList(netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list routing rules: %w", err)
	}
	tables := map[router.Table]bool{0: true, router.FloatingTable: true}
	for _, route := range p.plan.Routes {
		tables[route.Table] = true
	}
	var others []router.Table
	for _, listed := range rules {
		rule := router.Rule{Priority: listed.Priority, Device: listed.IifName, Table: router.Table(listed.Table)}
		if listed.Src != nil {
			rule.From = netdev.Prefix(listed.Src)
		}
		switch {
		case rule.Priority < router.FirstFloatingPriority || (rule.Table != router.FloatingTable && int(rule.Table) != rule.Priority):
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

func toNetlinkRule(rule router.Rule) *netlink.Rule {
	r := netlink.NewRule()
	r.Priority, r.IifName, r.Table = rule.Priority, rule.Device, int(rule.Table)
	if rule.From.IsValid() {
		r.Src = netdev.IPNet(rule.From)
	}
	return r
}

func describeRule(rule router.Rule) string {
	text := fmt.Sprint("priority ", rule.Priority)
	if rule.From.IsValid() {
		text += " from " + rule.From.String()
	}
	if rule.Device != "" {
		text += " iif " + rule.Device
	}
	return fmt.Sprint(text, " lookup ", rule.Table)
}

func (p *pass) replaceRoute(want router.Route) error {
	route := &netlink.Route{Dst: netdev.IPNet(want.Destination), Table: int(want.Table), Protocol: unix.RTPROT_STATIC}
	for _, hop := range want.NextHops {
		link := p.links[hop.Device]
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
	p.Changed = true
	return p.ns.RouteReplace(route)
}
