package bench

import (
	"context"
	"fmt"
	"net/netip"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab/load"
)

const firewallRules = 100

// perimeter blocks some networks and opens some services. Only its last rule matches a workload.
func perimeter(w workload) topology.FirewallGroup {
	group := topology.FirewallGroup{Name: "perimeter"}
	for i := range uint16(firewallRules - 1) {
		rule := topology.FirewallRule{Action: model.FirewallDeny, Source: topology.Prefix{Prefix: netip.MustParsePrefix(fmt.Sprintf("198.18.%d.0/24", i))}}
		if i >= firewallRules/2 {
			rule = topology.FirewallRule{
				Action: model.FirewallAllow, Protocol: []topology.Protocol{topology.TCP, topology.UDP}[i%2],
				DestinationPorts: topology.PortRange{Min: 1000 + i, Max: 1000 + i},
			}
		}
		group.Ingress = append(group.Ingress, rule)
	}
	last := topology.FirewallRule{Action: model.FirewallAllow, Protocol: topology.TCP, DestinationPorts: topology.PortRange{Min: firstPort, Max: crowdPort - 1}}
	if w.pattern == load.Datagrams {
		last.Protocol = topology.UDP
	}
	group.Ingress = append(group.Ingress, last)
	return group
}

// addFirewall puts a group on the router's interface in the server's network, until remove is called.
func (m *meter) addFirewall(ctx context.Context, w workload) (remove func() error, _ error) {
	file := m.cluster.Topology
	attach := func(name string) error {
		for i := range file.Routers[0].Interfaces {
			if port := &file.Routers[0].Interfaces[i]; port.Network == file.Port(w.server).Network {
				port.FirewallGroup = name
			}
		}
		return m.cluster.Apply(ctx, file)
	}
	file.FirewallGroups = []topology.FirewallGroup{perimeter(w)}
	if err := attach(file.FirewallGroups[0].Name); err != nil {
		return nil, err
	}
	status, err := m.cluster.Member(file.Routers[0].Node).RoutingStatus(ctx)
	if err != nil {
		return nil, err
	}
	if groups := status.Routers[0].FirewallGroups; len(groups) != 1 || groups[0].Status != model.FirewallActive || groups[0].IngressRules != firewallRules {
		return nil, fmt.Errorf("the router has the firewall groups %+v", groups)
	}
	return func() error { return attach("") }, nil
}
