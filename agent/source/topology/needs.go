package topology

import (
	"fmt"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// Needs is what a topology asks of one node's L2 agent that is fixed when the agent starts.
type Needs struct {
	TunnelAddress netip.Addr
	// TunnelTypes has VXLAN, and the other types that networks have.
	TunnelTypes                                   []model.NetworkType
	DistributedRouting, QoS, LocalIPs, DHCP, Logs bool
	FirewallGroups                                bool
}

// Needs returns those of the node called host, which must be in the file.
func (f *File) Needs(host string) Needs {
	needs := Needs{TunnelAddress: f.Node(host).TunnelAddress, TunnelTypes: []model.NetworkType{model.NetworkVXLAN}}
	needs.Logs = slices.ContainsFunc(f.Logs, Log.isForPorts)
	for _, network := range f.Networks {
		needs.DHCP = needs.DHCP || len(network.DHCP) > 0
		if network.Type.Tunnelled() && !slices.Contains(needs.TunnelTypes, network.Type) {
			needs.TunnelTypes = append(needs.TunnelTypes, network.Type)
		}
	}
	for _, port := range f.boundPorts() {
		// A node without the router still has to recognise what the others have routed.
		needs.DistributedRouting = needs.DistributedRouting || port.Distributed()
		needs.QoS = needs.QoS || port.node == host && port.QoS != model.QoS{}
		needs.FirewallGroups = needs.FirewallGroups || port.node == host && port.Firewall != nil
		needs.LocalIPs = needs.LocalIPs || port.node == host && len(port.LocalIPs) > 0
	}
	return needs
}

// Fits says why an L2 agent with these settings would leave a part of the file without effect.
func (f *File) Fits(settings model.SwitchSettings) error {
	const advice = "; set it, or leave the option out, and restart the agent"
	switch needs := f.Needs(settings.Host); {
	case needs.QoS && !settings.QoS:
		return fmt.Errorf("a port of %s has qos, which needs [agent] extensions = qos"+advice, settings.Host)
	case needs.LocalIPs && !settings.LocalIPs:
		return fmt.Errorf("a port of %s has local_ips, which needs [agent] extensions = local_ip"+advice, settings.Host)
	case needs.FirewallGroups && settings.FirewallGroups != model.OVSGroupDriver:
		return fmt.Errorf("a port of %s has a firewall_group, which needs [agent] extensions = fwaas_v2 and [fwaas] firewall_l2_driver = ovs"+advice, settings.Host)
	case settings.Firewall == model.NoFirewall && slices.ContainsFunc(f.Ports, func(p Port) bool {
		return p.Node == settings.Host && p.FirewallGroup != "" && !isTrue(p.PortSecurity)
	}):
		return fmt.Errorf("a port of %s has a firewall_group but no port security, which needs [securitygroup] firewall_driver = openvswitch"+advice, settings.Host)
	case needs.DHCP && settings.DHCP == nil:
		return fmt.Errorf("a network has dhcp, which needs [agent] extensions = dhcp on %s"+advice, settings.Host)
	case needs.Logs && settings.NetworkLog == nil:
		return fmt.Errorf("the file has logs, which need [agent] extensions = log on %s"+advice, settings.Host)
	case settings.NoTrunks && slices.ContainsFunc(f.Ports, func(p Port) bool { return p.Node == settings.Host && len(p.Subports) > 0 }):
		return fmt.Errorf("a port of %s has subports, which needs [ovs] trunk_enabled = true"+advice, settings.Host)
	case needs.DistributedRouting && !settings.DistributedRouting:
		return fmt.Errorf("a router is distributed, which needs [agent] enable_distributed_routing = true on %s"+advice, settings.Host)
	}
	return nil
}
