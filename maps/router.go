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
	Ports       map[bpf.ShuntMacKey]bpf.ShuntRouterPort
	Routes      map[bpf.ShuntRouteKey]bpf.ShuntRoute
	FloatingIPs map[bpf.ShuntNatKey]bpf.ShuntNat
}

// CompileRouter returns a router's entries. They need only be right for the flows that are to be accelerated: where
// the namespace does something else, such as SNAT or port forwarding, it never confirms the prediction.
//
// Without tcp, TCP stays on the slow path.
func CompileRouter(router *model.Router, slot Slot, tcp bool) RouterEntries {
	c := routerCompiler{slot: uint32(slot), tcp: tcp, onLink: map[netip.Prefix]bpf.ShuntRoute{}, RouterEntries: RouterEntries{
		Ports:       map[bpf.ShuntMacKey]bpf.ShuntRouterPort{},
		Routes:      map[bpf.ShuntRouteKey]bpf.ShuntRoute{},
		FloatingIPs: map[bpf.ShuntNatKey]bpf.ShuntNat{},
	}}
	if gateway := router.Gateway; gateway != nil && gateway.AdminUp {
		route := c.addPort(&gateway.RouterPort, true)
		for _, prefix := range gateway.ExtraSubnets {
			c.onLink[prefix] = route
		}
		c.addRoute(netip.PrefixFrom(netip.IPv4Unspecified(), 0), route)
		for _, floating := range router.FloatingIPs {
			c.addFloatingIP(floating)
		}
	}
	for i := range router.Interfaces {
		if port := &router.Interfaces[i]; port.AdminUp {
			c.addPort(port, false)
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

// addPort returns the route that leads out of the port.
func (c *routerCompiler) addPort(port *model.RouterPort, gateway bool) bpf.ShuntRoute {
	key := macKey(KeyOf(port.Network), port.MAC)
	mtu := uint16(min(cmp.Or(port.MTU, defaultMTU), math.MaxUint16))
	c.Ports[key] = bpf.ShuntRouterPort{Slot: c.slot, Mtu: mtu, TcpAllowed: c.tcp}
	route := bpf.ShuntRoute{Port: key, Mtu: mtu, Gateway: gateway}
	for _, address := range port.Addresses {
		c.onLink[address.Masked()] = route
	}
	return route
}

func (c *routerCompiler) addRoute(prefix netip.Prefix, route bpf.ShuntRoute) {
	if prefix.Addr().Is4() {
		const slotBits = 32
		key := bpf.ShuntRouteKey{PrefixLength: uint32(slotBits + prefix.Bits()), Slot: c.slot, Destination: prefix.Masked().Addr().As4()}
		c.Routes[key] = route
	}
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
func (c *routerCompiler) addFloatingIP(floating model.FloatingIP) {
	if !floating.Address.Is4() || !floating.FixedIP.Is4() || RateLimited(floating) {
		return
	}
	external, fixed := floating.Address.As4(), floating.FixedIP.As4()
	c.FloatingIPs[bpf.ShuntNatKey{Slot: c.slot, Kind: bpf.ShuntNatKindNAT_DESTINATION, From: external}] = bpf.ShuntNat{To: fixed}
	c.FloatingIPs[bpf.ShuntNatKey{Slot: c.slot, Kind: bpf.ShuntNatKindNAT_SOURCE, From: fixed}] = bpf.ShuntNat{To: external}
}

// RateLimited reports whether a floating IP stays on the slow path because of a rate limit.
func RateLimited(floating model.FloatingIP) bool {
	return floating.Limits.Ingress.Kbps != 0 || floating.Limits.Egress.Kbps != 0
}
