package topology

import (
	"crypto/sha256"
	"fmt"
	"net/netip"

	"shunt/agent/model"
)

// Router joins networks.
type Router struct {
	Name string `yaml:"name"`
	// Node has the router, or the SNAT namespace of a distributed one. An HA router names its nodes in HA instead.
	Node string `yaml:"node,omitempty"`
	// Distributed also puts the router on every node that has a port on one of its networks.
	Distributed bool `yaml:"distributed,omitempty"`
	HA          *HA  `yaml:"ha,omitempty"`
	// AdminUp is true when nil.
	AdminUp     *bool        `yaml:"admin_up,omitempty"`
	Interfaces  []Interface  `yaml:"interfaces,omitempty"`
	Gateway     *Gateway     `yaml:"gateway,omitempty"`
	FloatingIPs []FloatingIP `yaml:"floating_ips,omitempty"`
	Routes      []Route      `yaml:"routes,omitempty"`

	ConntrackHelpers []ConntrackHelper `yaml:"conntrack_helpers,omitempty"`
	NDPProxy         *NDPProxy         `yaml:"ndp_proxy,omitempty"`

	VPNConnections []VPNConnection `yaml:"vpn_connections,omitempty"`
}

// Interface is a router's port on a tenant network.
type Interface struct {
	Network string `yaml:"network"`
	// MAC is derived from the names of router and network when nil.
	MAC       *model.MAC   `yaml:"mac,omitempty"`
	Addresses []netip.Addr `yaml:"addresses,flow"`
	// SNATAddresses are those of a distributed router's SNAT namespace. By default each subnet's last is taken.
	SNATAddresses []netip.Addr `yaml:"snat_addresses,omitempty,flow"`
	// RAMode and Nameservers are advertised for the IPv6 subnets of Addresses.
	RAMode      model.RAMode `yaml:"ra_mode,omitempty"`
	Nameservers []netip.Addr `yaml:"nameservers,omitempty,flow"`
	// AdminUp is true when nil.
	AdminUp       *bool  `yaml:"admin_up,omitempty"`
	FirewallGroup string `yaml:"firewall_group,omitempty"`
}

// Gateway is a router's port on an external network.
type Gateway struct {
	Network string `yaml:"network"`
	// MAC is derived from the names of router and network when nil.
	MAC       *model.MAC   `yaml:"mac,omitempty"`
	Addresses []netip.Addr `yaml:"addresses,flow"`
	// NextHops are those of the default routes, at most one for each IP version.
	NextHops []netip.Addr `yaml:"next_hops,omitempty,flow"`
	// SNAT and AdminUp are true when nil.
	SNAT       *bool      `yaml:"snat,omitempty"`
	AdminUp    *bool      `yaml:"admin_up,omitempty"`
	RateLimits RateLimits `yaml:"rate_limits,omitempty"`
}

// FloatingIP is an address on the gateway's network. It has either FixedIP or PortForwardings.
type FloatingIP struct {
	Address         netip.Addr       `yaml:"address"`
	FixedIP         netip.Addr       `yaml:"fixed_ip"`
	PortForwardings []PortForwarding `yaml:"port_forwardings,omitempty"`
	RateLimits      RateLimits       `yaml:"rate_limits,omitempty"`
}

// PortForwarding leads some ports of a floating IP to a fixed IP.
type PortForwarding struct {
	Protocol      Protocol   `yaml:"protocol"`
	ExternalPorts PortRange  `yaml:"external_ports"`
	FixedIP       netip.Addr `yaml:"fixed_ip"`
	// InternalPorts equals ExternalPorts when zero.
	InternalPorts PortRange `yaml:"internal_ports,omitempty"`
}

// Route is an extra route.
type Route struct {
	Destination Prefix     `yaml:"destination"`
	NextHop     netip.Addr `yaml:"next_hop"`
}

// RateLimits polices an external address. Ingress is what is sent to it.
type RateLimits struct {
	Ingress RateLimit `yaml:"ingress,omitempty,flow"`
	Egress  RateLimit `yaml:"egress,omitempty,flow"`
}

// RateLimit is a model.RateLimit.
type RateLimit struct {
	Kbps       uint32 `yaml:"kbps"`
	BurstKbits uint32 `yaml:"burst_kbits,omitempty"`
}

// Router returns the router of that name, or nil.
func (f *File) Router(name string) *Router {
	return find(f.Routers, func(r Router) bool { return r.Name == name })
}

// Interface returns the router's interface on that network, or nil.
func (r *Router) Interface(network string) *Interface {
	return find(r.Interfaces, func(i Interface) bool { return i.Network == network })
}

// derivedID names something that has no name of its own. Devices and chains take an ID's first few characters, so
// those must differ, which the names that it is made from need not.
func derivedID(parts ...string) string { return fmt.Sprintf("%.16x", digest(parts...)) }

func digest(parts ...string) [sha256.Size]byte { return sha256.Sum256(fmt.Appendf(nil, "%q", parts)) }

// A leg is a port of a router, before its network has been looked up.
type leg struct {
	// names tell the port from every other. Its ID is derived from them, and so is its MAC if that is nil.
	names     []string
	network   string
	mac       *model.MAC
	addresses []netip.Addr
	adminUp   *bool
}

func (r *Router) interfaceLeg(i Interface) leg {
	return leg{[]string{r.Name, i.Network}, i.Network, i.MAC, i.Addresses, i.AdminUp}
}

func (r *Router) gatewayLeg() leg {
	g := r.Gateway
	return leg{[]string{r.Name, g.Network}, g.Network, g.MAC, g.Addresses, g.AdminUp}
}

func (l leg) effectiveMAC() model.MAC {
	if l.mac != nil {
		return *l.mac
	}
	sum := digest(l.names...)
	return model.MAC{0xfa, sum[0], sum[1], sum[2], sum[3], sum[4]}
}

// Desired returns what is the same on every node of a router of a checked file. For one that is neither distributed
// nor HA, that is all that the L3 agent gets.
func (f *File) Desired(r *Router) *model.Router {
	router := &model.Router{ID: model.RouterID(r.Name), AdminUp: isTrue(r.AdminUp), Distributed: r.Distributed, HA: r.HA != nil}
	for _, written := range r.Interfaces {
		port := f.routerPort(r.interfaceLeg(written))
		for i, subnet := range port.Subnets {
			if subnet.Prefix.Addr().Is6() {
				port.Subnets[i].RAMode, port.Subnets[i].Nameservers = written.RAMode, written.Nameservers
			}
		}
		router.Interfaces = append(router.Interfaces, port)
		if r.hasSNATPorts() {
			router.SNATPorts = append(router.SNATPorts, f.routerPort(r.snatLeg(written, f.Network(written.Network))))
		}
	}
	f.attachFirewalls(r, router)
	router.Services = f.routerServices(r)
	router.AttachFirewallLogs(f.firewallLogs())
	if r.Gateway != nil {
		router.Gateway = f.externalPort(r.gatewayLeg(), r.Gateway.NextHops)
		router.Gateway.SNAT, router.Gateway.Limits = isTrue(r.Gateway.SNAT), r.Gateway.RateLimits.toModel()
	}
	for _, written := range r.FloatingIPs {
		floating := written.toModel(r.Gateway.Network)
		if network := f.networkOf(r, written.FixedIP); network != nil {
			floating.FixedScope = network.AddressScope
		}
		router.FloatingIPs = append(router.FloatingIPs, floating)
	}
	router.VPNConnections = r.vpnConnections(router.Interfaces)
	for _, route := range r.Routes {
		router.Routes = append(router.Routes, model.Route{Destination: route.Destination.Prefix, NextHop: route.NextHop})
	}
	return router
}

// networkOf returns the network on which one of the router's interfaces shares a subnet with addr, or nil.
func (f *File) networkOf(r *Router, addr netip.Addr) *Network {
	for _, port := range r.Interfaces {
		network := f.Network(port.Network)
		for _, own := range port.Addresses {
			if subnet, _ := network.Subnet(own); subnet.Contains(addr) {
				return network
			}
		}
	}
	return nil
}

func (f *File) routerPort(l leg) model.RouterPort {
	network := f.Network(l.network)
	port := model.RouterPort{
		ID: model.PortID(derivedID(l.names...)), Network: model.NetworkID(network.Name),
		MAC: l.effectiveMAC(), MTU: network.EffectiveMTU(), AdminUp: isTrue(l.adminUp),
		ScopeIPv4: network.AddressScope, ScopeIPv6: network.AddressScope,
	}
	for _, address := range l.addresses {
		subnet, _ := network.Subnet(address)
		port.Addresses = append(port.Addresses, netip.PrefixFrom(address, subnet.Bits()))
		if !hasSubnet(&port, subnet) {
			port.Subnets = append(port.Subnets, model.Subnet{Prefix: subnet})
		}
	}
	return port
}

func hasSubnet(port *model.RouterPort, prefix netip.Prefix) bool {
	return find(port.Subnets, func(s model.Subnet) bool { return s.Prefix == prefix }) != nil
}

// externalPort leaves out a next hop of an IP version that the port has no address of.
func (f *File) externalPort(l leg, nextHops []netip.Addr) *model.Gateway {
	gateway := &model.Gateway{RouterPort: f.routerPort(l)}
	for _, hop := range nextHops {
		if subnet := find(gateway.Subnets, func(s model.Subnet) bool { return s.Prefix.Addr().Is4() == hop.Is4() }); subnet != nil {
			subnet.Gateway = hop
		}
	}
	for _, subnet := range f.Network(l.network).Subnets {
		if !hasSubnet(&gateway.RouterPort, subnet) {
			gateway.ExtraSubnets = append(gateway.ExtraSubnets, subnet)
		}
	}
	return gateway
}

func (f *FloatingIP) toModel(network string) model.FloatingIP {
	floating := model.FloatingIP{
		ID: model.FloatingIPID(network + "/" + f.Address.String()), Address: f.Address, FixedIP: f.FixedIP,
		Limits: f.RateLimits.toModel(),
	}
	for _, written := range f.PortForwardings {
		forwarding := model.PortForwarding{
			ID:       derivedID(f.Address.String(), fmt.Sprint(written.Protocol, written.ExternalPorts)),
			Protocol: model.Protocol(written.Protocol), InternalIP: written.FixedIP,
			ExternalPorts: model.PortRange(written.ExternalPorts), InternalPorts: model.PortRange(written.InternalPorts),
		}
		if written.InternalPorts == (PortRange{}) {
			forwarding.InternalPorts = forwarding.ExternalPorts
		}
		floating.Forwardings = append(floating.Forwardings, forwarding)
	}
	return floating
}

func (l RateLimits) toModel() model.RateLimits {
	return model.RateLimits{Ingress: model.RateLimit(l.Ingress), Egress: model.RateLimit(l.Egress)}
}
