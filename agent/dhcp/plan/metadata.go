package plan

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"shunt/agent/haproxy"
	"shunt/agent/model"
)

// metadataSubnets has the subnets that make a network a router's metadata network.
var metadataSubnets = netip.MustParsePrefix("169.254.0.0/16")

// MetadataIPv6 is the proxy's IPv6 address as a device has it.
var MetadataIPv6 = hostPrefix(model.MetadataIPv6)

func isRouterInterface(port model.DHCPPort) bool {
	return slices.Contains(model.RouterInterfaceOwners, port.Owner)
}

func (c *compiler) findRouters() {
	c.routed = map[string]bool{}
	subnets := c.subnets()
	for _, port := range c.ports {
		if !isRouterInterface(port) {
			continue
		}
		for _, a := range port.Addresses {
			if slices.ContainsFunc(subnets, func(s model.DHCPSubnet) bool { return s.ID == a.Subnet && s.Gateway == a.Address }) {
				c.routed[a.Subnet] = true
			}
		}
	}
}

// proxies reports whether a subnet's guests get their metadata from this namespace, rather than from a router.
func (c *compiler) proxies(subnet model.DHCPSubnet) bool {
	return c.settings.ForceMetadata || c.settings.IsolatedMetadata && !c.routed[subnet.ID]
}

// Proxy returns the daemon of a network's proxy, or of its router's if that is given, as one that is not to run.
func Proxy(network model.NetworkID, router model.RouterID, settings *model.DHCPSettings) model.Daemon {
	return haproxy.Proxy{Network: network, Router: router}.Daemon(&settings.Metadata, settings.Daemons.PIDDir)
}

func (c *compiler) addProxy() {
	c.plan.Proxy = Proxy(c.ID, "", c.settings)
	if !c.settings.Metadata.Enabled {
		return
	}
	proxy := haproxy.Proxy{Network: c.ID, Binds: []string{netip.AddrPortFrom(model.MetadataIPv4, 80).String()}}
	subnets := c.subnets()
	metadataNetwork := c.settings.MetadataNetwork && slices.ContainsFunc(subnets, func(s model.DHCPSubnet) bool {
		return s.Prefix.Bits() >= metadataSubnets.Bits() && metadataSubnets.Contains(s.Prefix.Addr())
	})
	if i := slices.IndexFunc(c.ports, isRouterInterface); metadataNetwork && i >= 0 && CheckID(c.ports[i].Device) == nil {
		proxy.Router = model.RouterID(c.ports[i].Device)
	}
	for i := range c.plan.Servers {
		s := &c.plan.Servers[i]
		s.Addresses, s.ProxyRouter = append(s.Addresses, hostPrefix(model.MetadataIPv4)), proxy.Router
		if c.holdsMetadataIPv6(s) {
			s.Addresses = append(s.Addresses, MetadataIPv6)
			proxy.Binds = append(proxy.Binds, fmt.Sprint(netip.AddrPortFrom(model.MetadataIPv6, 80), " interface ", s.Device))
		}
	}
	if metadataNetwork || slices.ContainsFunc(subnets, c.proxies) {
		c.plan.Proxy = proxy.Daemon(&c.settings.Metadata, c.settings.Daemons.PIDDir)
	}
}

// holdsMetadataIPv6 picks one of a link's servers for that address. No route says which one a guest is to use, so with
// several a connection could begin with one and go on with another. The stock agents leave it to duplicate address
// detection, by which the first keeps it. Going by the ports' ages gives the same, also before a port is wired.
func (c *compiler) holdsMetadataIPv6(s *Server) bool {
	i := slices.IndexFunc(s.Addresses, func(p netip.Prefix) bool { return p.Addr().Is6() })
	if i < 0 {
		return false
	}
	own, link := c.port(s.Port), s.Addresses[i]
	return c.facts.HoldsMetadataIPv6 || !slices.ContainsFunc(c.ports, func(other model.DHCPPort) bool {
		return other.Owner == model.OwnerDHCP && other.Device != model.ReservedDHCPPort &&
			cmp.Or(other.Created.Compare(own.Created), cmp.Compare(other.ID, own.ID)) < 0 &&
			slices.ContainsFunc(other.Addresses, func(a model.DHCPAddress) bool { return link.Contains(a.Address) })
	})
}
