package plan

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"

	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
)

// deviceIDLength is how much of its port's ID a device's name has.
const deviceIDLength = 11

func (c *compiler) addServer(want model.DHCPServer, port *model.DHCPPort) {
	prefix := InternalPrefix
	if c.settings.UseVeth {
		prefix = VethPrefix
	}
	s := Server{Port: port.ID, MAC: port.MAC, MTU: c.MTU}
	s.Device = prefix + string(port.ID[:min(len(port.ID), deviceIDLength)])
	s.Path = filepath.Join(c.settings.ConfigDir, want.Segment, string(c.ID))
	// A server stays where it is found: Zed's agent has no folders for segments.
	if i := slices.IndexFunc(c.facts.Folders, func(f Folder) bool { return f.Device == s.Device }); i >= 0 {
		s.Path = c.facts.Folders[i].Path
	}
	for _, subnet := range want.Subnets {
		if subnet.Prefix.Addr().Is6() && !c.facts.IPv6 {
			c.warn("subnet %s is not served, because the node has no IPv6", subnet.Prefix)
			continue
		}
		for _, a := range port.Addresses {
			if a.Subnet == subnet.ID {
				s.Addresses = append(s.Addresses, netip.PrefixFrom(a.Address, subnet.Prefix.Bits()))
			}
		}
		if own := addressIn(port, subnet); own.IsValid() && own != subnet.Gateway {
			c.addDefaultRoute(s.Device, subnet)
		}
	}
	(&dnsmasq{compiler: c, server: &s, own: port, subnets: slices.Concat(want.Subnets, c.Remote)}).compile()
	c.plan.Servers = append(c.plan.Servers, s)
}

// addDefaultRoute lets dnsmasq reach its forwarders and relays, through the first gateway of each IP version.
func (c *compiler) addDefaultRoute(device string, subnet model.DHCPSubnet) {
	gateway := subnet.Gateway
	everywhere := netip.PrefixFrom(gateway, 0).Masked()
	if !gateway.IsValid() || subnet.Delegated || slices.ContainsFunc(c.plan.Routes, func(r Route) bool { return r.Destination == everywhere }) {
		return
	}
	if !subnet.Prefix.Contains(gateway) {
		c.plan.Routes = append(c.plan.Routes, Route{Destination: hostPrefix(gateway), Device: device})
	}
	c.plan.Routes = append(c.plan.Routes, Route{everywhere, gateway, device})
}

func (c *compiler) addNamespace() {
	c.plan.Sysctls = []model.Sysctl{
		{Path: "net/ipv4/conf/all/promote_secondaries", Value: "1"},
		{Path: "net/ipv4/ip_nonlocal_bind", Value: "1"},
	}
	c.plan.IPTables = map[model.Family]ruleset.Ruleset{model.IPv4: checksumRules(68)}
	if c.facts.IPv6 {
		c.plan.Sysctls = append(c.plan.Sysctls,
			model.Sysctl{Path: "net/ipv6/conf/default/accept_ra", Value: "0"},
			// DHCPv6 is answered from the link-local address, which would otherwise be unusable for a second or two.
			model.Sysctl{Path: "net/ipv6/conf/default/accept_dad", Value: "0"})
		c.plan.IPTables[model.IPv6] = checksumRules(546)
	}
}

// checksumRules finish the checksums of replies. A client reads them from a raw socket, where it would find an
// offloaded one wrong.
func checksumRules(clientPort int) ruleset.Ruleset {
	rules := ruleset.Ruleset{}
	rules.Append("mangle", "POSTROUTING", "-j "+ChecksumChain)
	rules.Append("mangle", ChecksumChain, fmt.Sprintf("-p udp -m udp --dport %d -j CHECKSUM --checksum-fill", clientPort))
	return rules
}

func hostPrefix(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }
