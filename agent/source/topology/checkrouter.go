package topology

import (
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// maxRouterName keeps a router's name fit to be part of namespace and file names.
const maxRouterName = 64

// A routerChecker checks one router.
type routerChecker struct {
	*checker
	router *Router
	at     path
	// subnets are those that the router has an address in.
	subnets []netip.Prefix
	// inside are those of its interfaces.
	inside []netip.Prefix
	// onLink adds the gateway network's other subnets.
	onLink []netip.Prefix
	own    []netip.Addr
	// central has the nodes that the router names, if they exist.
	central []*Node
}

func (c *checker) router(router *Router, at path) {
	if c.comparisons += router.comparisons(); c.comparisons > maxComparisons {
		c.add(at, "the routers up to this one have too many addresses, floating IPs, port forwardings and routes to be checked")
		return
	}
	c.declare("router", router.Name, at)
	if len(router.Name) > maxRouterName {
		c.add(at.key("name"), "must not be longer than %d characters", maxRouterName)
	}
	r := routerChecker{checker: c, router: router, at: at}
	r.placement()
	for i, port := range router.Interfaces {
		at := at.key("interfaces").index(i)
		if network := r.leg(router.interfaceLeg(port), at); network != nil {
			r.snatPort(port, network, at.key("snat_addresses"))
		}
		r.advertisements(port, at)
	}
	r.inside = r.subnets
	var external *Network
	if gateway := router.Gateway; gateway != nil {
		external = r.leg(router.gatewayLeg(), at.key("gateway"))
		r.gateway(gateway, at.key("gateway"))
	} else if len(router.FloatingIPs) > 0 {
		c.add(at.key("floating_ips"), "need a gateway")
	}
	r.onLink = r.subnets
	if external != nil {
		r.onLink = slices.Concat(r.subnets, external.Subnets)
		for i, floating := range router.FloatingIPs {
			r.floatingIP(floating, external, at.key("floating_ips").index(i))
		}
	}
	r.vpnConnections()
	for i, route := range router.Routes {
		r.route(route, at.key("routes").index(i))
	}
	r.services()
}

// leg checks what interfaces and the gateway have in common, and returns the network if it exists.
func (r *routerChecker) leg(l leg, at path) *Network {
	network := r.join(l.network, at.key("network"))
	if network == nil {
		return nil
	}
	r.legAddresses(l, network, at)
	others := r.subnets
	for i, address := range l.addresses {
		at := at.key("addresses").index(i)
		subnet, _ := network.Subnet(address)
		if j := slices.IndexFunc(others, subnet.Overlaps); j >= 0 {
			r.add(at, "its subnet %s overlaps %s, which the router is already on", subnet, others[j])
		}
		r.subnets, r.own = append(r.subnets, subnet), append(r.own, address)
	}
	return network
}

// join checks that the router's nodes can be on a network, and returns it if it exists.
func (r *routerChecker) join(name string, at path) *Network {
	network := refer(r.checker, r.networks, "networks", name, at)
	if network == nil {
		return nil
	}
	for _, node := range r.central {
		r.reaches(node, network, at)
	}
	r.claim("network of "+string(r.at), "network "+network.Name, at)
	return network
}

func (c *checker) reaches(node *Node, network *Network, at path) {
	if network.Type.Tunnelled() && !node.TunnelAddress.IsValid() {
		c.add(at, "%s needs a tunnel_address to join the %s network %s", node.Name, network.Type, network.Name)
	}
}

func (c *checker) legAddresses(l leg, network *Network, at path) {
	c.portMAC(network, l.effectiveMAC(), at.key("mac"))
	if len(l.addresses) == 0 {
		c.add(at.key("addresses"), "needs at least one entry")
	}
	for i, address := range l.addresses {
		c.subnetAddress(network, address, at.key("addresses").index(i))
	}
}

// subnetAddress is stricter than portAddress, because a router takes its prefix lengths from the subnets.
func (c *checker) subnetAddress(network *Network, address netip.Addr, at path) {
	switch {
	case !address.IsValid():
		c.add(at, "is missing")
	case len(network.Subnets) == 0:
		c.add(at, "network %s needs subnets to have a router", network.Name)
	default:
		c.portAddress(network, address, at)
	}
}

func (r *routerChecker) advertisements(port Interface, at path) {
	switch port.RAMode {
	case model.RANone:
	case model.RASLAAC, model.RAStateless, model.RAStateful:
		if !slices.ContainsFunc(port.Addresses, netip.Addr.Is6) {
			r.add(at.key("ra_mode"), "needs an IPv6 address in addresses")
		}
	default:
		r.add(at.key("ra_mode"), "must be slaac, dhcpv6-stateless or dhcpv6-stateful")
	}
	if len(port.Nameservers) > 0 && port.RAMode != model.RASLAAC {
		r.add(at.key("nameservers"), "are advertised only with ra_mode slaac")
	}
	for i, server := range port.Nameservers {
		if !server.Is6() {
			r.add(at.key("nameservers").index(i), "must be an IPv6 address")
		}
	}
}

func (r *routerChecker) gateway(gateway *Gateway, at path) {
	for i, hop := range gateway.NextHops {
		sameFamily := func(other netip.Addr) bool { return other.Is4() == hop.Is4() }
		switch at := at.key("next_hops").index(i); {
		case !r.unicast(hop, at):
		case slices.ContainsFunc(gateway.NextHops[:i], sameFamily):
			r.add(at, "is the second for IPv%d; put further next hops in routes", model.FamilyOf(hop))
		case !slices.ContainsFunc(gateway.Addresses, sameFamily):
			r.add(at, "needs an IPv%d address in addresses", model.FamilyOf(hop))
		case slices.Contains(r.own, hop):
			r.add(at, "%s is the router's own address", hop)
		}
	}
	r.rateLimits(gateway.RateLimits, at)
}

func (r *routerChecker) rateLimits(limits RateLimits, at path) {
	for key, limit := range map[string]RateLimit{"ingress": limits.Ingress, "egress": limits.Egress} {
		at := at.key("rate_limits").key(key)
		if _, given := r.lines[at]; given && limit.Kbps == 0 {
			r.add(at.key("kbps"), "must be given, above 0")
		}
	}
}

func (r *routerChecker) floatingIP(floating FloatingIP, external *Network, at path) {
	if floating.Address.Is6() {
		r.add(at.key("address"), "must be an IPv4 address")
	} else {
		r.subnetAddress(external, floating.Address, at.key("address"))
	}
	r.own = append(r.own, floating.Address)
	r.rateLimits(floating.RateLimits, at)
	switch {
	case floating.FixedIP.IsValid() == (len(floating.PortForwardings) > 0):
		r.add(at, "needs either fixed_ip or port_forwardings")
	case floating.FixedIP.IsValid():
		r.fixedIP(floating.FixedIP, at.key("fixed_ip"))
		r.claim("fixed IP of "+string(r.at), floating.FixedIP.String(), at.key("fixed_ip"))
	}
	for i, forwarding := range floating.PortForwardings {
		r.portForwarding(forwarding, floating.PortForwardings[:i], at.key("port_forwardings").index(i))
	}
}

func (r *routerChecker) fixedIP(addr netip.Addr, at path) {
	switch {
	case !addr.Is4():
		r.add(at, "must be given, as an IPv4 address")
	case !slices.ContainsFunc(r.inside, func(subnet netip.Prefix) bool { return subnet.Contains(addr) }):
		r.add(at, "%s is in no subnet that the router has an interface on", addr)
	}
}

func (r *routerChecker) portForwarding(forwarding PortForwarding, earlier []PortForwarding, at path) {
	if !slices.Contains([]Protocol{TCP, UDP, SCTP}, forwarding.Protocol) {
		r.add(at.key("protocol"), "must be tcp, udp or sctp")
	}
	r.fixedIP(forwarding.FixedIP, at.key("fixed_ip"))
	external, internal := forwarding.ExternalPorts, forwarding.InternalPorts
	switch {
	case external == PortRange{}:
		r.add(at.key("external_ports"), "is missing")
	case internal.Min != internal.Max && internal.Max-internal.Min != external.Max-external.Min:
		r.add(at.key("internal_ports"), "must be one port, or as many as external_ports")
	case slices.ContainsFunc(earlier, func(other PortForwarding) bool {
		return other.Protocol == forwarding.Protocol && other.ExternalPorts.Min <= external.Max && external.Min <= other.ExternalPorts.Max
	}):
		r.add(at.key("external_ports"), "overlap those of an earlier port forwarding")
	}
}

func (r *routerChecker) route(route Route, at path) {
	switch destination, hop := route.Destination.Prefix, route.NextHop; {
	case !destination.IsValid():
		r.add(at.key("destination"), "is missing")
	case slices.Contains(r.onLink, destination):
		r.add(at.key("destination"), "the router is connected to %s, and needs no route to it", destination)
	case !hop.IsValid() || hop.Is4() != destination.Addr().Is4():
		r.add(at.key("next_hop"), "must be given, as an IPv%d address", model.FamilyOf(destination.Addr()))
	case slices.Contains(r.own, hop):
		r.add(at.key("next_hop"), "%s is the router's own address", hop)
	case !slices.ContainsFunc(r.onLink, func(subnet netip.Prefix) bool { return subnet.Contains(hop) }):
		r.add(at.key("next_hop"), "%s is in no subnet that the router is on", hop)
	}
}
