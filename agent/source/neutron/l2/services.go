package l2

import (
	"cmp"
	"net/netip"
	"slices"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
)

// addDHCP binds the port's lowest address of each IP version that lies in a subnet with DHCP.
func (c *composition) addDHCP() {
	complete := c.has(cache.NetworkQuery.For(string(c.port.Network)))
	var subnets []*cache.Subnet
	for _, id := range c.source.SubnetIDs {
		complete = c.has(cache.SubnetQuery.For(id)) && complete
		if s := c.cache.Subnets.Get(id); s != nil && s.DHCP {
			subnets = append(subnets, s)
		}
	}
	if !complete {
		// An address that the port has lost may be another's by now.
		c.port.DHCP = slices.DeleteFunc(slices.Clone(c.former.DHCP), func(b model.DHCPBinding) bool { return !slices.Contains(c.port.IPs, b.Address) })
		return
	}
	var mtu int
	if network := c.cache.Networks.Get(string(c.port.Network)); network != nil {
		mtu = network.MTU
	}
	for _, address := range c.port.IPs {
		for _, s := range subnets {
			if s.Prefix.Contains(address) {
				c.port.Bind(model.DHCPBinding{Address: address, Subnet: s.Subnet, Routes: s.Routes, MTU: mtu})
			}
		}
	}
}

func (c *composition) addMetadataPath() {
	c.port.Instance = c.source.Device
	q := cache.DHCPPortsQuery.For(string(c.port.Network))
	if !c.has(q) {
		c.port.DHCPServers = c.former.DHCPServers
		return
	}
	for _, server := range c.cache.Ports.In(q) {
		for _, address := range server.IPs {
			if address.Is4() {
				c.port.DHCPServers = append(c.port.DHCPServers, model.AddressPair{MAC: server.MAC, Prefix: netip.PrefixFrom(address, address.BitLen())})
			}
		}
	}
	slices.SortFunc(c.port.DHCPServers, func(a, b model.AddressPair) int { return cmp.Or(a.Prefix.Compare(b.Prefix), a.MAC.Compare(b.MAC)) })
}
