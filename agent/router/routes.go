package router

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// Route is a route in the namespace's main table. The kernel's own routes to connected subnets are not listed.
type Route struct {
	Destination netip.Prefix
	// NextHops are sorted. Several share the traffic.
	NextHops []NextHop
}

// NextHop is a way out of the router. Without Via, the destination is on the device's link.
type NextHop struct {
	Device string
	Via    netip.Addr
}

// Compare orders next hops.
func (h NextHop) Compare(other NextHop) int {
	return cmp.Or(h.Via.Compare(other.Via), cmp.Compare(h.Device, other.Device))
}

// upstreamRouters returns the next hops of the default routes. Of several in one family the last one counts.
func upstreamRouters(gateway *model.Gateway, ipv6Gateway netip.Addr, ipv6 bool) []netip.Addr {
	var upstream []netip.Addr
	for _, subnet := range gateway.Subnets {
		if isUnicast(subnet.Gateway) {
			upstream = append(upstream, subnet.Gateway)
		}
	}
	if ipv6 && ipv6Gateway.IsValid() && !slices.ContainsFunc(upstream, netip.Addr.Is6) {
		upstream = append(upstream, ipv6Gateway)
	}
	return upstream
}

// links gives the device of each prefix that the router reaches without a next hop.
type links map[netip.Prefix]string

// device returns the device whose link addr is on, or "".
func (l links) device(addr netip.Addr) string {
	for bits := addr.BitLen(); bits > 0; bits-- {
		if device, ok := l[netip.PrefixFrom(addr, bits).Masked()]; ok {
			return device
		}
	}
	return ""
}

func (p *Plan) addRoutes(upstream []netip.Addr, v *vetter) {
	onLink := links{}
	for _, device := range p.Devices {
		for _, address := range device.Addresses {
			onLink[address.Masked()] = device.Name
		}
	}
	routes := map[netip.Prefix][]NextHop{}
	if gateway := p.Router.Gateway; gateway != nil {
		addOnLink := func(prefix netip.Prefix) {
			if onLink[prefix] == "" {
				onLink[prefix] = gateway.Device()
				p.Routes = append(p.Routes, Route{prefix, []NextHop{{Device: gateway.Device()}}})
			}
		}
		for _, subnet := range slices.SortedFunc(slices.Values(gateway.ExtraSubnets), netip.Prefix.Compare) {
			if subnet.IsValid() && v.unusable(subnet, gateway.MTU) == "" {
				addOnLink(subnet.Masked())
			}
		}
		for _, via := range upstream {
			if v.taken[via] {
				p.warn("the default route via %s is left out: that is the router's own address", via)
				continue
			}
			if onLink.device(via) != gateway.Device() && (via.Is4() || !via.IsLinkLocalUnicast()) {
				addOnLink(hostPrefix(via))
			}
			routes[netip.PrefixFrom(via, 0).Masked()] = []NextHop{{gateway.Device(), via}}
		}
	}
	// An extra route to everywhere takes the place of the gateway's.
	maps.Copy(routes, p.extraRoutes(onLink, v.taken))
	for _, destination := range slices.SortedFunc(maps.Keys(routes), netip.Prefix.Compare) {
		hops := routes[destination]
		slices.SortFunc(hops, NextHop.Compare)
		p.Routes = append(p.Routes, Route{destination, slices.Compact(hops)})
	}
}

func (p *Plan) extraRoutes(onLink links, own map[netip.Addr]bool) map[netip.Prefix][]NextHop {
	routes := map[netip.Prefix][]NextHop{}
	for _, route := range p.Router.Routes {
		destination, via := route.Destination.Masked(), route.NextHop
		var reason string
		switch {
		case !destination.IsValid() || !isUnicast(via) || destination.Addr().Is4() != via.Is4():
			reason = "it needs a prefix and a unicast next hop of one IP version"
		case onLink[destination] != "":
			reason = "the router is connected to that subnet"
		case own[via]:
			reason = "that is the router's own address"
		case onLink.device(via) == "":
			reason = "no port that is up leads to the next hop"
		default:
			routes[destination] = append(routes[destination], NextHop{onLink.device(via), via})
			continue
		}
		p.warn("the route to %s via %q is left out: %s", route.Destination, via, reason)
	}
	return routes
}
