package plan

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// Route is a static route. The kernel's own routes to connected subnets are not listed.
type Route struct {
	Destination netip.Prefix
	// NextHops are sorted. Several share the traffic.
	NextHops []NextHop
	Table    Table
}

// Table numbers a routing table. Zero is the main one.
type Table uint32

// NextHop is a way out of the router. Without Via, the destination is on the device's link.
type NextHop struct {
	Device string
	Via    netip.Addr
}

// Compare orders next hops.
func (h NextHop) Compare(other NextHop) int {
	return cmp.Or(h.Via.Compare(other.Via), cmp.Compare(h.Device, other.Device))
}

// upstream returns the next hops of the default routes. Of several in one family the last one counts.
func (c *compiler) upstream(gateway *model.Gateway) []netip.Addr {
	var upstream []netip.Addr
	for _, subnet := range gateway.Subnets {
		if IsUnicast(subnet.Gateway) {
			upstream = append(upstream, subnet.Gateway)
		}
	}
	if fallback := c.Settings.IPv6Gateway; c.hasIPv6(gateway.MTU) && fallback.IsValid() && !slices.ContainsFunc(upstream, netip.Addr.Is6) {
		upstream = append(upstream, fallback)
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

// wayOut is a namespace's leg in an external network.
type wayOut struct {
	*model.Gateway
	device   string
	upstream []netip.Addr
}

// A warner is told of the routes that are left out.
type warner func(format string, args ...any)

func quietly(string, ...any) {}

// routes returns the main table of a namespace with those devices. way may be nil.
func (c *compiler) routes(devices []Device, way *wayOut, warn warner) []Route {
	onLink := links{}
	for _, device := range devices {
		for _, address := range device.Addresses {
			onLink[address.Masked()] = device.Name
		}
	}
	var ordered []Route
	routes := map[netip.Prefix][]NextHop{}
	if way != nil {
		addOnLink := func(prefix netip.Prefix) {
			if onLink[prefix] == "" {
				onLink[prefix] = way.device
				ordered = append(ordered, Route{Destination: prefix, NextHops: []NextHop{{Device: way.device}}})
			}
		}
		for _, subnet := range slices.SortedFunc(slices.Values(way.ExtraSubnets), netip.Prefix.Compare) {
			if subnet.IsValid() && c.unusable(subnet, way.MTU) == "" {
				addOnLink(subnet.Masked())
			}
		}
		for _, via := range way.upstream {
			if c.taken[via] {
				warn("the default route via %s is left out: that is the router's own address", via)
				continue
			}
			if onLink.device(via) != way.device && (via.Is4() || !via.IsLinkLocalUnicast()) {
				addOnLink(hostPrefix(via))
			}
			routes[everywhere(via)] = []NextHop{{way.device, via}}
		}
	}
	// An extra route to everywhere takes the place of the gateway's.
	maps.Copy(routes, c.extraRoutes(onLink, warn))
	for _, destination := range slices.SortedFunc(maps.Keys(routes), netip.Prefix.Compare) {
		hops := routes[destination]
		slices.SortFunc(hops, NextHop.Compare)
		ordered = append(ordered, Route{Destination: destination, NextHops: slices.Compact(hops)})
	}
	return ordered
}

// everywhere returns the destination of a default route through via.
func everywhere(via netip.Addr) netip.Prefix { return netip.PrefixFrom(via, 0).Masked() }

func (c *compiler) extraRoutes(onLink links, warn warner) map[netip.Prefix][]NextHop {
	routes := map[netip.Prefix][]NextHop{}
	for _, route := range c.router.Routes {
		destination, via := route.Destination.Masked(), route.NextHop
		var reason string
		switch {
		case !destination.IsValid() || !IsUnicast(via) || destination.Addr().Is4() != via.Is4():
			reason = "it needs a prefix and a unicast next hop of one IP version"
		case onLink[destination] != "":
			reason = "the router is connected to that subnet"
		case c.taken[via]:
			reason = "that is the router's own address"
		case onLink.device(via) == "":
			reason = "no port that is up leads to the next hop"
		default:
			routes[destination] = append(routes[destination], NextHop{onLink.device(via), via})
			continue
		}
		warn("the route to %s via %q is left out: %s", route.Destination, via, reason)
	}
	return routes
}
