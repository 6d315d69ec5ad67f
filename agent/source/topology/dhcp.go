package topology

import (
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// These keep an answer within one packet.
const maxNameservers, maxHostRoutes = 16, 32

// DHCP has each node tell its ports their addresses in one of a network's subnets.
type DHCP struct {
	Subnet netip.Prefix `yaml:"subnet"`
	// Gateway is, when nil, the first address that a router has in the subnet.
	Gateway     *netip.Addr  `yaml:"gateway,omitempty"`
	Nameservers []netip.Addr `yaml:"nameservers,omitempty,flow"`
	Routes      []Route      `yaml:"routes,omitempty"`
}

// dhcpSubnets returns, by network, bindings that lack only an address.
func (f *File) dhcpSubnets() map[string][]model.DHCPBinding {
	routers := map[string][]netip.Addr{}
	for _, router := range f.Routers {
		for _, port := range router.Interfaces {
			routers[port.Network] = append(routers[port.Network], port.Addresses...)
		}
	}
	subnets := map[string][]model.DHCPBinding{}
	for _, network := range f.Networks {
		for _, d := range network.DHCP {
			b := model.DHCPBinding{Subnet: model.Subnet{Prefix: d.Subnet, Nameservers: d.Nameservers}, MTU: network.EffectiveMTU()}
			if d.Gateway != nil {
				b.Gateway = *d.Gateway
			} else if i := slices.IndexFunc(routers[network.Name], d.Subnet.Contains); i >= 0 {
				b.Gateway = routers[network.Name][i]
			}
			for _, route := range d.Routes {
				b.Routes = append(b.Routes, model.Route{Destination: route.Destination.Prefix, NextHop: route.NextHop})
			}
			subnets[network.Name] = append(subnets[network.Name], b)
		}
	}
	return subnets
}

// bind gives a port its first address of each IP version that lies in one of the subnets.
func bind(port *model.Port, subnets []model.DHCPBinding) {
	for _, address := range port.IPs {
		for _, b := range subnets {
			if b.Prefix.Contains(address) {
				b.Address = address
				port.Bind(b)
			}
		}
	}
}

func (c *checker) dhcp(network *Network, at path) {
	for i, d := range network.DHCP {
		at := at.index(i)
		if !slices.Contains(network.Subnets, d.Subnet) {
			c.add(at.key("subnet"), "must be one of the network's subnets")
			continue
		}
		c.claim("DHCP on "+network.Name, d.Subnet.String(), at.key("subnet"))
		family := model.FamilyOf(d.Subnet.Addr())
		fits := func(address netip.Addr, at path) {
			if !address.IsValid() || model.FamilyOf(address) != family {
				c.add(at, "must be an IPv%d address", family)
			}
		}
		if d.Gateway != nil && c.unicast(*d.Gateway, at.key("gateway")) {
			fits(*d.Gateway, at.key("gateway"))
		}
		if len(d.Nameservers) > maxNameservers {
			c.add(at.key("nameservers"), "has more than %d entries", maxNameservers)
		}
		for j, server := range d.Nameservers {
			fits(server, at.key("nameservers").index(j))
		}
		switch {
		case len(d.Routes) > maxHostRoutes:
			c.add(at.key("routes"), "has more than %d entries", maxHostRoutes)
		case len(d.Routes) > 0 && family == model.IPv6:
			c.add(at.key("routes"), "cannot be told by DHCPv6")
		default:
			for j, route := range d.Routes {
				fits(route.Destination.Addr(), at.key("routes").index(j).key("destination"))
				fits(route.NextHop, at.key("routes").index(j).key("next_hop"))
			}
		}
	}
}
