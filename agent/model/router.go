package model

import (
	"net/netip"
	"slices"
)

// RouterID names a router: a Neutron UUID, or a name in a topology file.
type RouterID string

// FloatingIPID names a floating IP.
type FloatingIPID string

// AddressScope names an address scope. The empty one holds every subnet that is in no other.
type AddressScope string

// Router is a router that is scheduled to this node, as this node sees it.
type Router struct {
	ID   RouterID
	Name Name
	// AdminUp is false for a router that is not to exist on the node.
	AdminUp         bool
	HA, Distributed bool
	// Invalid says why the source could not read the router. Only ID is then set, and the agent leaves whatever the
	// node has of the router as it is.
	Invalid error

	Interfaces []RouterPort
	Gateway    *Gateway
	// FloatingIPs take effect only with a gateway.
	FloatingIPs []FloatingIP
	// Routes with one destination share its traffic.
	Routes   []Route
	Services RouterServices

	// VPNConnections take effect where the gateway is: for a distributed router, in its SNAT namespace.
	VPNConnections []VPNConnection
	// VPNOutdated says that the source cannot tell them now. They are then the last that it knew, if any.
	VPNOutdated bool

	// VRRP is this node's part in an HA router. A distributed one has it only on the nodes that may do its SNAT.
	VRRP *VRRP

	// The rest is set only on a distributed router.

	// SNATPorts are the legs of the router's SNAT namespace, one in each network of Interfaces. Every node has them,
	// and sends there what it cannot route out itself.
	SNATPorts []RouterPort
	// HostsSNAT says that the SNAT namespace is on this node. It is set whenever VRRP is.
	HostsSNAT bool
	// AgentGateway is this node's own port on the gateway's network, which all its distributed routers share. It is
	// nil if the node does not reach that network. Its SNAT and Limits mean nothing.
	AgentGateway *Gateway
}

// RouterPort is a router's leg in one network.
type RouterPort struct {
	ID      PortID
	Network NetworkID
	MAC     MAC
	// Addresses are the fixed IPs, each with the prefix length of its subnet, such as 10.0.0.1/24.
	Addresses []netip.Prefix
	// Subnets are those that the addresses are in.
	Subnets []Subnet
	// MTU is the network's. Zero leaves the device's own.
	MTU                  int
	ScopeIPv4, ScopeIPv6 AddressScope
	AdminUp              bool
	// Neighbours are set only on a distributed router's interfaces, which cannot ask for them: every node's has the
	// same MAC, so no answer would find its way back. They are the network's other ports, with those allowed address
	// pairs that are single addresses. The SNAT ports may be left out.
	Neighbours []Neighbour
	// Firewall is set only with the extension fwaas_v2, on interfaces and SNAT ports.
	Firewall *FirewallGroup
}

// Neighbour is a static ARP or neighbour discovery entry.
type Neighbour struct {
	Address netip.Addr
	MAC     MAC
}

// Scope returns the port's address scope for one IP version.
func (p *RouterPort) Scope(family Family) AddressScope {
	if family == IPv4 {
		return p.ScopeIPv4
	}
	return p.ScopeIPv6
}

// Subnet is a range of addresses on a network.
type Subnet struct {
	Prefix netip.Prefix
	// Gateway is the zero Addr if the subnet has none. It may lie outside Prefix.
	Gateway     netip.Addr
	Nameservers []netip.Addr
	RAMode      RAMode
}

// RAMode is what a router advertises about an IPv6 subnet.
type RAMode string

// The values of ipv6_ra_mode. With RANone the router advertises itself, but not the subnet's prefix.
const (
	RANone      RAMode = ""
	RASLAAC     RAMode = "slaac"
	RAStateless RAMode = "dhcpv6-stateless"
	RAStateful  RAMode = "dhcpv6-stateful"
)

// Gateway is a router's port on an external network.
type Gateway struct {
	RouterPort
	// ExtraSubnets are the external network's other subnets, which are reached on link.
	ExtraSubnets []netip.Prefix
	SNAT         bool
	// Limits apply to each of the port's IPv4 addresses. They are set only with the extension gateway_ip_qos.
	Limits RateLimits
}

// SNATAddress returns the address that the gateway translates to, or the zero Addr if it has no IPv4 address.
func (g *Gateway) SNATAddress() netip.Addr {
	for _, address := range g.Addresses {
		if address.Addr().Is4() {
			return address.Addr()
		}
	}
	return netip.Addr{}
}

// FloatingIP is an external IPv4 address that leads either to one fixed IP or to port forwardings.
type FloatingIP struct {
	ID      FloatingIPID
	Address netip.Addr
	// FixedIP is the zero Addr if the floating IP serves Forwardings.
	FixedIP netip.Addr
	// FixedScope is the address scope of FixedIP.
	FixedScope AddressScope
	// Forwardings are set only with the extension port_forwarding.
	Forwardings []PortForwarding
	// Limits are set only with the extension fip_qos.
	Limits RateLimits
	// Status is the one that the source has on record. It spares the agent a report where nothing has changed.
	Status FloatingIPStatus
	// Placement is set only on a distributed router. The source leaves out the floating IPs that other nodes serve.
	Placement Placement
}

// Placement says how this node serves a floating IP of a distributed router.
type Placement uint8

// The placements.
const (
	// PlacedLocally is for a port on this node, and needs AgentGateway.
	PlacedLocally Placement = iota
	// PlacedAhead is for a port that is migrating to this node. The address is made ready, and not yet announced.
	PlacedAhead
	// PlacedCentrally needs HostsSNAT. It is for port forwardings, for a port that is unbound, and for one whose node
	// does not reach the external network.
	PlacedCentrally
)

// FloatingIPStatus says whether a floating IP carries traffic.
type FloatingIPStatus string

// The statuses, spelt as Neutron spells them.
const (
	FloatingIPActive FloatingIPStatus = "ACTIVE"
	FloatingIPDown   FloatingIPStatus = "DOWN"
	FloatingIPError  FloatingIPStatus = "ERROR"
)

// PortForwarding leads some ports of a floating IP to a fixed IP.
type PortForwarding struct {
	// ID names the forwarding's iptables chain by its first eight characters.
	ID       string
	Protocol Protocol
	// InternalPorts is one port, or a range as long as ExternalPorts.
	ExternalPorts, InternalPorts PortRange
	InternalIP                   netip.Addr
}

// Route is an extra route.
type Route struct {
	Destination netip.Prefix
	NextHop     netip.Addr
}

// RateLimits polices the traffic of one external address. Ingress is what is sent to the address.
type RateLimits struct{ Ingress, Egress RateLimit }

// RateLimit is a QoS bandwidth limit rule. Zero Kbps is no limit, and zero BurstKbits is 80% of Kbps.
type RateLimit struct{ Kbps, BurstKbits uint32 }

// LeavesLocally reports whether the subnets of a distributed router's port are routable on the external network, and
// reach it from this node. Nothing leads IPv6 back through the floating namespace, so a port that has any goes through
// the SNAT namespace.
func (r *Router) LeavesLocally(port RouterPort) bool {
	return r.AgentGateway != nil && port.ScopeIPv4 != "" && port.ScopeIPv4 == r.Gateway.ScopeIPv4 && !port.HasIPv6()
}

// HasIPv6 reports whether the port has an IPv6 address.
func (p RouterPort) HasIPv6() bool {
	return slices.ContainsFunc(p.Addresses, func(address netip.Prefix) bool { return address.Addr().Is6() })
}

// SNATPart returns a distributed router's SNAT namespace as a router that is not distributed.
func (r *Router) SNATPart() *Router {
	part := &Router{ID: r.ID.SNATPart(), AdminUp: r.AdminUp, Interfaces: r.SNATPorts, Gateway: r.Gateway, Routes: r.Routes}
	for _, floating := range r.FloatingIPs {
		if floating.Placement == PlacedCentrally || len(floating.Forwardings) > 0 {
			part.FloatingIPs = append(part.FloatingIPs, floating)
		}
	}
	return part
}
