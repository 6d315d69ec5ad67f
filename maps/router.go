package maps

import (
	"cmp"
	"math"
	"net/netip"
	"slices"

	"shunt/agent/model"
	"shunt/bpf"
)

// defaultMTU is the MTU of a router's port whose network names none.
const defaultMTU = 1500

// RouterEntries is what one router adds to the maps.
type RouterEntries struct {
	Ports       map[bpf.ShuntEntrance]bpf.ShuntRouterPort
	Routes      map[bpf.ShuntRouteKey]bpf.ShuntRoute
	FloatingIPs map[bpf.ShuntNatKey]bpf.ShuntNat
}

// CompileRouter returns a router's entries. They need only be right for the flows that are to be accelerated: where
// the namespace does something else, it never confirms the prediction.
//
// Connections open through those of RouterDevices that are named in hooked, as far as filters lets them.
func CompileRouter(router *model.Router, slot Slot, hooked []string, filters RouterFilters) RouterEntries {
	c := routerCompiler{slot: uint32(slot), key: KeyOfRouter(router.ID), onLink: map[netip.Prefix]bpf.ShuntRoute{}, RouterEntries: RouterEntries{
		Ports:       map[bpf.ShuntEntrance]bpf.ShuntRouterPort{},
		Routes:      map[bpf.ShuntRouteKey]bpf.ShuntRoute{},
		FloatingIPs: map[bpf.ShuntNatKey]bpf.ShuntNat{},
	}}
	c.gatewayHooked = router.Gateway != nil && slices.Contains(hooked, gatewayDevice(router))
	c.excludes = filters.excludes
	if router.Gateway != nil {
		c.gatewayFilters = filters.numbers[gatewayDevice(router)]
	}
	if router.Distributed {
		c.addAgentGateway(router)
	} else {
		c.addGateway(router)
	}
	masquerade := c.masquerade
	for i := range router.Interfaces {
		if port := &router.Interfaces[i]; port.AdminUp {
			route := routeOut(port)
			route.Distributed, route.Hooked = router.Distributed, slices.Contains(hooked, interfaceDevice(router, port))
			route.Filters = filters.numbers[interfaceDevice(router, port)]
			c.masquerade = masqueradeAt(router, port, masquerade)
			c.addEntrance(route, netip.Addr{})
			beside := func(leg model.RouterPort) bool { return leg.Network == port.Network }
			if slices.ContainsFunc(router.SNATPorts, beside) && !router.LeavesLocally(*port) {
				c.leadToSNAT(route)
			}
			c.addSubnets(port, route)
		}
	}
	for _, extra := range router.Routes {
		if route, found := c.routeToNeighbour(extra.NextHop); found {
			c.addRoute(extra.Destination, route)
		}
	}
	for prefix, route := range c.onLink {
		c.addRoute(prefix, route)
	}
	return c.RouterEntries
}

type routerCompiler struct {
	RouterEntries
	slot uint32
	key  RouterKey
	// gatewayHooked and gatewayFilters are for the device by which the router's own namespace reaches the external network.
	gatewayHooked  bool
	gatewayFilters uint8
	excludes       bool
	onLink         map[netip.Prefix]bpf.ShuntRoute
	// masquerade is for the ports that are added from now on.
	masquerade bpf.ShuntMasquerade
}

func (c *routerCompiler) addGateway(router *model.Router) {
	if gateway := router.Gateway; gateway != nil && gateway.AdminUp {
		c.addEntrance(c.wayOut(gateway), netip.Addr{})
		c.addWayOut(gateway, false)
		for _, floating := range router.FloatingIPs {
			c.addFloatingIP(floating)
		}
		c.addTracked(router)
	}
}

// addTracked covers SNAT and port forwarding, where conntrack chooses for each connection.
func (c *routerCompiler) addTracked(router *model.Router) {
	addresses, limited := trackedAddresses(router)
	route := routeOut(&router.Gateway.RouterPort)
	route.Tracked = true
	for _, address := range addresses {
		if limited {
			c.masquerade = bpf.ShuntMasqueradeMASQUERADE_SLOW
			c.addNAT(bpf.ShuntNatKindNAT_DESTINATION, address, slowAddress)
		} else {
			c.masquerade = bpf.ShuntMasqueradeMASQUERADE_TRACKED
			c.onLink[netip.PrefixFrom(address, address.BitLen())] = route
		}
	}
}

// masqueradeAt narrows what a router does to sources down to those behind one interface.
func masqueradeAt(router *model.Router, port *model.RouterPort, masquerade bpf.ShuntMasquerade) bpf.ShuntMasquerade {
	if gateway := router.Gateway; masquerade == bpf.ShuntMasqueradeMASQUERADE_TRACKED &&
		(!gateway.SNAT || port.ScopeIPv4 != "" && port.ScopeIPv4 == gateway.ScopeIPv4) {
		return bpf.ShuntMasqueradeMASQUERADE_EXEMPT
	}
	return masquerade
}

// trackedAddresses returns the addresses that serve SNAT or port forwarding, and says whether one has a rate limit.
func trackedAddresses(router *model.Router) (addresses []netip.Addr, limited bool) {
	if router.Gateway == nil {
		return nil, false
	}
	if address := router.Gateway.SNATAddress(); router.Gateway.SNAT && address.IsValid() {
		addresses, limited = append(addresses, address), RateLimited(router.Gateway.Limits)
	}
	for _, floating := range router.FloatingIPs {
		if floating.Address.Is4() && len(floating.Forwardings) > 0 {
			addresses, limited = append(addresses, floating.Address), limited || RateLimited(floating.Limits)
		}
	}
	return addresses, limited
}

// addAgentGateway covers the floating IPs of this node's ports.
func (c *routerCompiler) addAgentGateway(router *model.Router) {
	if gateway := router.AgentGateway; gateway != nil && gateway.AdminUp {
		c.addWayOut(gateway, true)
		for _, floating := range router.FloatingIPs {
			if floating.Placement != model.PlacedCentrally && c.addFloatingIP(floating) {
				c.addEntrance(c.wayOut(gateway), floating.Address)
			}
		}
	}
}

func routeOut(port *model.RouterPort) bpf.ShuntRoute {
	return bpf.ShuntRoute{Port: macKey(KeyOf(port.Network), port.MAC), Mtu: uint16(min(cmp.Or(port.MTU, defaultMTU), math.MaxUint16))}
}

// addEntrance leads the packets for a route's port to the router: all of them, or else those for one floating IP.
func (c *routerCompiler) addEntrance(route bpf.ShuntRoute, floating netip.Addr) {
	entrance := bpf.ShuntEntrance{Port: route.Port}
	copy(entrance.FloatingIp[:], floating.AsSlice())
	c.Ports[entrance] = bpf.ShuntRouterPort{
		Slot: c.slot, Key: uint32(c.key), Mtu: route.Mtu, Masquerade: c.masquerade,
		Gateway: route.Gateway, Hooked: route.Hooked, Filters: route.Filters, Excludes: c.excludes,
	}
}

// leadToSNAT has what the router cannot send out itself go back by the port that it came in by.
func (c *routerCompiler) leadToSNAT(route bpf.ShuntRoute) {
	entrance := bpf.ShuntEntrance{Port: route.Port}
	port := c.Ports[entrance]
	port.ToSnat = route
	c.Ports[entrance] = port
}

func (c *routerCompiler) wayOut(gateway *model.Gateway) bpf.ShuntRoute {
	route := routeOut(&gateway.RouterPort)
	route.Gateway, route.Hooked, route.Filters = true, c.gatewayHooked, c.gatewayFilters
	return route
}

func (c *routerCompiler) addWayOut(gateway *model.Gateway, relayed bool) {
	route := c.wayOut(gateway)
	route.Relayed = relayed
	c.addSubnets(&gateway.RouterPort, route)
	for _, prefix := range gateway.ExtraSubnets {
		c.onLink[prefix] = route
	}
	c.addRoute(netip.PrefixFrom(netip.IPv4Unspecified(), 0), route)
	c.addRoute(netip.PrefixFrom(netip.IPv6Unspecified(), 0), route)
}

func (c *routerCompiler) addSubnets(port *model.RouterPort, route bpf.ShuntRoute) {
	for _, address := range port.Addresses {
		c.onLink[address.Masked()] = route
	}
}

func (c *routerCompiler) addRoute(prefix netip.Prefix, route bpf.ShuntRoute) {
	const slotAndVersionBits = 32
	key := bpf.ShuntRouteKey{
		PrefixLength: uint32(slotAndVersionBits + prefix.Bits()), Slot: uint16(c.slot), Destination: AddressOf(prefix.Masked().Addr()),
	}
	if prefix.Addr().Is6() {
		key.Ipv6 = 1
	}
	c.Routes[key] = route
}

func (c *routerCompiler) routeToNeighbour(neighbour netip.Addr) (bpf.ShuntRoute, bool) {
	for bits := neighbour.BitLen(); bits >= 0; bits-- {
		if route, found := c.onLink[netip.PrefixFrom(neighbour, bits).Masked()]; found {
			return route, true
		}
	}
	return bpf.ShuntRoute{}, false
}

// slowAddress is what an address with a rate limit is translated to, where only the namespace enforces the limit.
var slowAddress = netip.IPv4Unspecified()

func (c *routerCompiler) addFloatingIP(floating model.FloatingIP) (fast bool) {
	if !floating.Address.Is4() || !floating.FixedIP.Is4() {
		return false
	}
	inward, outward := floating.FixedIP, floating.Address
	if fast = !RateLimited(floating.Limits); !fast {
		inward, outward = slowAddress, slowAddress
	}
	c.addNAT(bpf.ShuntNatKindNAT_DESTINATION, floating.Address, inward)
	c.addNAT(bpf.ShuntNatKindNAT_SOURCE, floating.FixedIP, outward)
	return fast
}

func (c *routerCompiler) addNAT(kind bpf.ShuntNatKind, from, to netip.Addr) {
	c.FloatingIPs[bpf.ShuntNatKey{Slot: c.slot, Kind: kind, From: from.As4()}] = bpf.ShuntNat{To: to.As4()}
}

// RateLimited reports whether an address with these limits stays on the slow path.
func RateLimited(limits model.RateLimits) bool {
	return limits.Ingress.Kbps != 0 || limits.Egress.Kbps != 0
}
