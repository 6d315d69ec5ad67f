package maps

import (
	"cmp"
	"math"
	"net/netip"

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
// the namespace does something else, such as SNAT or port forwarding, it never confirms the prediction.
//
// Without tcp, TCP stays on the slow path.
func CompileRouter(router *model.Router, slot Slot, tcp bool) RouterEntries {
	c := routerCompiler{slot: uint32(slot), tcp: tcp, onLink: map[netip.Prefix]bpf.ShuntRoute{}, RouterEntries: RouterEntries{
		Ports:       map[bpf.ShuntEntrance]bpf.ShuntRouterPort{},
		Routes:      map[bpf.ShuntRouteKey]bpf.ShuntRoute{},
		FloatingIPs: map[bpf.ShuntNatKey]bpf.ShuntNat{},
	}}
	if router.Distributed {
		c.addAgentGateway(router)
	} else {
		c.addGateway(router)
	}
	for i := range router.Interfaces {
		if port := &router.Interfaces[i]; port.AdminUp {
			route := routeOut(port)
			route.Distributed = router.Distributed
			c.addEntrance(port, netip.Addr{})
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
	slot   uint32
	tcp    bool
	onLink map[netip.Prefix]bpf.ShuntRoute
}

func (c *routerCompiler) addGateway(router *model.Router) {
	if gateway := router.Gateway; gateway != nil && gateway.AdminUp {
		c.addEntrance(&gateway.RouterPort, netip.Addr{})
		c.addWayOut(gateway, false)
		for _, floating := range router.FloatingIPs {
			c.addFloatingIP(floating)
		}
	}
}

// addAgentGateway covers the floating IPs of this node's ports. The central part of the router stays slow.
func (c *routerCompiler) addAgentGateway(router *model.Router) {
	if gateway := router.AgentGateway; gateway != nil && gateway.AdminUp {
		c.addWayOut(gateway, true)
		for _, floating := range router.FloatingIPs {
			if floating.Placement != model.PlacedCentrally && c.addFloatingIP(floating) {
				c.addEntrance(&gateway.RouterPort, floating.Address)
			}
		}
	}
}

func routeOut(port *model.RouterPort) bpf.ShuntRoute {
	return bpf.ShuntRoute{Port: macKey(KeyOf(port.Network), port.MAC), Mtu: uint16(min(cmp.Or(port.MTU, defaultMTU), math.MaxUint16))}
}

// addEntrance leads the packets for a port to the router: all of them, or else those for one floating IP.
func (c *routerCompiler) addEntrance(port *model.RouterPort, floating netip.Addr) {
	route := routeOut(port)
	entrance := bpf.ShuntEntrance{Port: route.Port}
	copy(entrance.FloatingIp[:], floating.AsSlice())
	c.Ports[entrance] = bpf.ShuntRouterPort{Slot: c.slot, Mtu: route.Mtu, TcpAllowed: c.tcp}
}

func (c *routerCompiler) addWayOut(gateway *model.Gateway, relayed bool) {
	route := routeOut(&gateway.RouterPort)
	route.Gateway, route.Relayed = true, relayed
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

// addFloatingIP leaves out an address with a rate limit, which only the namespace enforces.
func (c *routerCompiler) addFloatingIP(floating model.FloatingIP) (added bool) {
	if !floating.Address.Is4() || !floating.FixedIP.Is4() || RateLimited(floating) {
		return false
	}
	external, fixed := floating.Address.As4(), floating.FixedIP.As4()
	c.FloatingIPs[bpf.ShuntNatKey{Slot: c.slot, Kind: bpf.ShuntNatKindNAT_DESTINATION, From: external}] = bpf.ShuntNat{To: fixed}
	c.FloatingIPs[bpf.ShuntNatKey{Slot: c.slot, Kind: bpf.ShuntNatKindNAT_SOURCE, From: fixed}] = bpf.ShuntNat{To: external}
	return true
}

// RateLimited reports whether a floating IP stays on the slow path because of a rate limit.
func RateLimited(floating model.FloatingIP) bool {
	return floating.Limits.Ingress.Kbps != 0 || floating.Limits.Egress.Kbps != 0
}
