package host

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/router"
)

// defaultIPv6Metric is what the kernel gives an IPv6 route that names none.
const defaultIPv6Metric = 1024

// applyRoutes treats the main table's static routes with the default metric as the agent's, and leaves all others.
func (p *pass) applyRoutes() error {
	have, err := p.readRoutes()
	if err != nil {
		return err
	}
	var errs []error
	for _, route := range p.plan.Routes {
		if !slices.Equal(have[route.Destination], route.NextHops) {
			if err := p.replaceRoute(route); err != nil {
				errs = append(errs, fmt.Errorf("add the route to %s: %w", route.Destination, err))
			}
		}
		delete(have, route.Destination)
	}
	for destination := range have {
		p.Changed = true
		err := p.ns.netlink.RouteDel(&netlink.Route{Dst: toIPNet(destination), Protocol: unix.RTPROT_STATIC, Scope: netlink.SCOPE_NOWHERE})
		if err != nil && !errors.Is(err, unix.ESRCH) {
			errs = append(errs, fmt.Errorf("remove the route to %s: %w", destination, err))
		}
	}
	return errors.Join(errs...)
}

func (p *pass) readRoutes() (map[netip.Prefix][]router.NextHop, error) {
	routes, err := consistent(func() ([]netlink.Route, error) {
		return p.ns.netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Protocol: unix.RTPROT_STATIC}, netlink.RT_FILTER_PROTOCOL)
	})
	if err != nil {
		return nil, fmt.Errorf("list routes: %w", err)
	}
	names := map[int]string{}
	for name, link := range p.links {
		names[link.Attrs().Index] = name
	}
	have := map[netip.Prefix][]router.NextHop{}
	for _, route := range routes {
		if route.Dst == nil || (route.Priority != 0 && (route.Family != netlink.FAMILY_V6 || route.Priority != defaultIPv6Metric)) {
			continue
		}
		hops := []router.NextHop{{Device: names[route.LinkIndex], Via: toAddr(route.Gw)}}
		if len(route.MultiPath) > 0 {
			hops = nil
		}
		for _, hop := range route.MultiPath {
			hops = append(hops, router.NextHop{Device: names[hop.LinkIndex], Via: toAddr(hop.Gw)})
		}
		slices.SortFunc(hops, router.NextHop.Compare)
		have[toPrefix(route.Dst)] = hops
	}
	return have, nil
}

func (p *pass) replaceRoute(want router.Route) error {
	route := &netlink.Route{Dst: toIPNet(want.Destination), Protocol: unix.RTPROT_STATIC}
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
	return p.ns.netlink.RouteReplace(route)
}
