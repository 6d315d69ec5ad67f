package topology

import (
	"crypto/sha256"
	"fmt"
	"net/netip"

	"shunt/agent/model"
)

// Router joins networks on one node.
type Router struct {
	Name string `yaml:"name"`
	Node string `yaml:"node"`
	// AdminUp is true when nil.
	AdminUp     *bool        `yaml:"admin_up,omitempty"`
	Interfaces  []Interface  `yaml:"interfaces,omitempty"`
	Gateway     *Gateway     `yaml:"gateway,omitempty"`
	FloatingIPs []FloatingIP `yaml:"floating_ips,omitempty"`
	Routes      []Route      `yaml:"routes,omitempty"`
}

// Interface is a router's port on a tenant network.
type Interface struct {
	Network string `yaml:"network"`
	// MAC is derived from the names of router and network when nil.
	MAC       *model.MAC   `yaml:"mac,omitempty"`
	Addresses []netip.Addr `yaml:"addresses,flow"`
	// RAMode and Nameservers are advertised for the IPv6 subnets of Addresses.
	RAMode      model.RAMode `yaml:"ra_mode,omitempty"`
	Nameservers []netip.Addr `yaml:"nameservers,omitempty,flow"`
	// AdminUp is true when nil.
	AdminUp *bool `yaml:"admin_up,omitempty"`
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

func (r *Router) mac(network string, written *model.MAC) model.MAC {
	if written != nil {
		return *written
	}
	sum := digest(r.Name, network)
	return model.MAC{0xfa, sum[0], sum[1], sum[2], sum[3], sum[4]}
}

// Desired returns a router of a checked file as the L3 agent gets it.
func (f *File) Desired(r *Router) *model.Router {
	router := &model.Router{ID: model.RouterID(r.Name), AdminUp: isTrue(r.AdminUp)}
	for _, written := range r.Interfaces {
		port := r.port(f.Network(written.Network), written.MAC, written.Addresses, written.AdminUp)
		for i, subnet := range port.Subnets {
			if subnet.Prefix.Addr().Is6() {
				port.Subnets[i].RAMode, port.Subnets[i].Nameservers = written.RAMode, written.Nameservers
			}
		}
		router.Interfaces = append(router.Interfaces, port)
	}
	if r.Gateway != nil {
		router.Gateway = r.gateway(f.Network(r.Gateway.Network))
	}
	for _, written := range r.FloatingIPs {
		floating := written.toModel(r.Gateway.Network)
		if network := r.networkOf(f.Network, written.FixedIP); network != nil {
			floating.FixedScope = network.AddressScope
		}
		router.FloatingIPs = append(router.FloatingIPs, floating)
	}
	for _, route := range r.Routes {
		router.Routes = append(router.Routes, model.Route{Destination: route.Destination.Prefix, NextHop: route.NextHop})
	}
	return router
}

// networkOf returns the network on which one of the router's interfaces shares a subnet with addr, or nil.
func (r *Router) networkOf(networks func(string) *Network, addr netip.Addr) *Network {
	for _, port := range r.Interfaces {
		network := networks(port.Network)
		if network == nil {
			continue
		}
		for _, own := range port.Addresses {
			if subnet, _ := network.Subnet(own); subnet.Contains(addr) {
				return network
			}
		}
	}
	return nil
}

func (r *Router) port(network *Network, mac *model.MAC, addresses []netip.Addr, adminUp *bool) model.RouterPort {
	port := model.RouterPort{
		ID: model.PortID(derivedID(r.Name, network.Name)), Network: model.NetworkID(network.Name),
		MAC: r.mac(network.Name, mac), MTU: network.EffectiveMTU(), AdminUp: isTrue(adminUp),
		ScopeIPv4: network.AddressScope, ScopeIPv6: network.AddressScope,
	}
	for _, address := range addresses {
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

func (r *Router) gateway(network *Network) *model.Gateway {
	written := r.Gateway
	gateway := &model.Gateway{
		RouterPort: r.port(network, written.MAC, written.Addresses, written.AdminUp),
		SNAT:       isTrue(written.SNAT), Limits: written.RateLimits.toModel(),
	}
	for _, hop := range written.NextHops {
		find(gateway.Subnets, func(s model.Subnet) bool { return s.Prefix.Addr().Is4() == hop.Is4() }).Gateway = hop
	}
	for _, subnet := range network.Subnets {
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

// routerPorts returns the ports of every router as the L2 agents see them.
func (f *File) routerPorts(segments map[string]model.Segment) []boundPort {
	var ports []boundPort
	for i, written := range f.Routers {
		add := func(port *model.RouterPort, owner string) {
			bound := &model.Port{
				ID: port.ID, Network: port.Network, Segment: segments[string(port.Network)], MAC: port.MAC,
				Owner: owner, AdminUp: port.AdminUp && isTrue(written.AdminUp),
			}
			for _, address := range port.Addresses {
				bound.IPs = append(bound.IPs, address.Addr())
			}
			ports = append(ports, boundPort{bound, written.Node})
		}
		router := f.Desired(&f.Routers[i])
		for _, port := range router.Interfaces {
			add(&port, "network:router_interface")
		}
		if router.Gateway != nil {
			add(&router.Gateway.RouterPort, "network:router_gateway")
		}
	}
	return ports
}
