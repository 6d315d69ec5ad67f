package topology

import (
	"fmt"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// switchState is what a topology means for one node's L2 agent.
type switchState struct {
	ports       map[model.PortID]*model.Port
	groups      map[model.GroupID]*model.SecurityGroup
	addressSets map[model.AddressSetID][]model.Member
	forwarding  map[model.NetworkID]*model.Forwarding
	tunnels     map[model.Tunnel]bool
	// dvrMACs is nil without distributed routing.
	dvrMACs *model.DVRMACs
	release model.Release
}

// A boundPort is a port together with the name of its node.
type boundPort struct {
	*model.Port
	node string
}

// boundPorts returns every port of the cluster.
func (f *File) boundPorts() []boundPort {
	segments := make(map[string]model.Segment, len(f.Networks))
	for _, network := range f.Networks {
		segments[network.Name] = network.Segment()
	}
	ports, firewalls := make([]boundPort, 0, len(f.Ports)), f.firewallGroups()
	for _, port := range f.Ports {
		bound := boundPort{port.toModel(segments[port.Network]), port.Node}
		bound.Trunk, bound.Firewall = f.trunk(&port), firewalls.named(port.FirewallGroup)
		ports = append(ports, bound)
	}
	return append(ports, f.routerPorts(segments)...)
}

// switchState returns a node's share of a checked file.
func (f *File) switchState(node model.SwitchSettings) switchState {
	host := node.Host
	state := switchState{
		ports:       map[model.PortID]*model.Port{},
		groups:      map[model.GroupID]*model.SecurityGroup{},
		addressSets: map[model.AddressSetID][]model.Member{},
		forwarding:  map[model.NetworkID]*model.Forwarding{},
		tunnels:     map[model.Tunnel]bool{},
		release:     max(f.Release, model.Zed),
	}
	ports, dhcp := f.boundPorts(), f.dhcpSubnets()
	for _, port := range ports {
		if port.node == host && port.BelongsToVM() {
			bind(port.Port, dhcp[string(port.Network)])
		}
		if port.node == host {
			group := port.Firewall
			port.Firewall = nil
			port.AttachFirewall(group, node)
			port.Logs = f.logsOf(port.Port)
			state.ports[port.ID] = port.Port
		}
	}
	state.addGroups(f, ports)
	state.addTunnels(f, node, ports)
	if node.DistributedRouting {
		state.dvrMACs = f.dvrMACs(host)
	}
	return state
}

// dvrMACs derives each node's from its name, so that it stays when other nodes come and go.
func (f *File) dvrMACs(host string) *model.DVRMACs {
	macs := new(model.DVRMACs)
	for _, node := range f.Nodes {
		sum := digest(node.Name)
		if mac := (model.MAC{0xf6, sum[0], sum[1], sum[2], sum[3], sum[4]}); node.Name == host {
			macs.Local = mac
		} else {
			macs.Remote = append(macs.Remote, mac)
		}
	}
	slices.SortFunc(macs.Remote, model.MAC.Compare)
	return macs
}

// addGroups adds the groups of the node's ports, and the members of the groups that their rules name.
func (s switchState) addGroups(f *File, ports []boundPort) {
	members := map[model.AddressSetID][]model.Member{}
	used := map[model.GroupID]bool{}
	for _, port := range ports {
		for _, id := range port.Groups {
			members[model.AddressSetID(id)] = append(members[model.AddressSetID(id)], port.Members()...)
			used[id] = used[id] || s.ports[port.ID] != nil
		}
	}
	for id, set := range members {
		slices.SortFunc(set, model.Member.Compare)
		members[id] = slices.Compact(set)
	}
	for _, written := range f.SecurityGroups {
		if !used[model.GroupID(written.Name)] {
			continue
		}
		group := written.toModel()
		s.groups[group.ID] = group
		for _, rule := range group.Rules {
			if rule.RemoteSet != "" {
				s.addressSets[rule.RemoteSet] = members[rule.RemoteSet]
			}
		}
	}
}

// addTunnels adds the other nodes, and their ports on the tunnel networks that this one is on.
func (s switchState) addTunnels(f *File, settings model.SwitchSettings, ports []boundPort) {
	host := settings.Host
	addresses := map[string]netip.Addr{}
	for _, node := range f.Nodes {
		if node.Name != host && node.TunnelAddress.IsValid() {
			addresses[node.Name] = node.TunnelAddress
			for _, kind := range settings.Tunnels.Types {
				s.tunnels[model.Tunnel{Type: kind, Peer: node.TunnelAddress}] = true
			}
		}
	}
	for _, port := range s.ports {
		if port.Segment.Type.Tunnelled() {
			s.forwarding[port.Network] = new(model.Forwarding)
		}
	}
	copies := map[model.PortID]int{}
	for _, port := range ports {
		copies[port.ID]++
	}
	for _, port := range ports {
		if forwarding := s.forwarding[port.Network]; forwarding != nil && port.node != host && port.AdminUp {
			peer := addresses[port.node]
			forwarding.Flood = append(forwarding.Flood, peer)
			// Which copy of a router's port answers is learned from its traffic.
			if copies[port.ID] == 1 && !port.Distributed() {
				forwarding.Remotes = append(forwarding.Remotes, model.RemotePort{MAC: port.MAC, IPs: port.IPs, Peer: peer})
			}
		}
	}
	for _, forwarding := range s.forwarding {
		slices.SortFunc(forwarding.Flood, netip.Addr.Compare)
		forwarding.Flood = slices.Compact(forwarding.Flood)
		slices.SortFunc(forwarding.Remotes, func(a, b model.RemotePort) int { return a.MAC.Compare(b.MAC) })
	}
}

func (p *Port) toModel(segment model.Segment) *model.Port {
	port := &model.Port{
		ID:           model.PortID(p.Name),
		Network:      model.NetworkID(p.Network),
		Segment:      segment,
		MAC:          p.MAC,
		IPs:          p.Addresses,
		Owner:        "compute:topology",
		AdminUp:      isTrue(p.AdminUp),
		PortSecurity: isTrue(p.PortSecurity),
		QoS:          p.QoS.toModel(),
		TxSteering:   p.TxSteering,
		LocalIPs:     p.localIPs(),
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(p.SecurityGroups))) {
		port.Groups = append(port.Groups, model.GroupID(name))
	}
	for _, pair := range p.AddressPairs {
		mac := p.MAC
		if pair.MAC != nil {
			mac = *pair.MAC
		}
		port.AddressPairs = append(port.AddressPairs, model.AddressPair{MAC: mac, Prefix: pair.Address.Prefix})
	}
	return port
}

func (g *SecurityGroup) toModel() *model.SecurityGroup {
	group := &model.SecurityGroup{ID: model.GroupID(g.Name), Stateless: g.Stateless}
	for i, written := range g.Rules {
		rule := model.Rule{
			ID:           fmt.Sprintf("%s-%d", g.Name, i),
			Direction:    written.Direction,
			Family:       written.family(),
			Protocol:     model.Protocol(written.Protocol),
			ICMPType:     written.ICMPType,
			ICMPCode:     written.ICMPCode,
			RemotePrefix: written.RemotePrefix.Prefix,
			RemoteSet:    model.AddressSetID(written.RemoteGroup),
		}
		if rule.Family == model.IPv6 && rule.Protocol == model.ICMP {
			rule.Protocol = model.ICMPv6
		}
		if written.Ports != (PortRange{}) {
			rule.Ports = new(model.PortRange(written.Ports))
		}
		group.Rules = append(group.Rules, rule)
	}
	return group
}

func (r *Rule) family() model.Family {
	if r.Family == IPv6 || r.Family == "" && (r.Protocol == ICMPv6 || r.RemotePrefix.Addr().Is6()) {
		return model.IPv6
	}
	return model.IPv4
}

// isTrue reads an option that is on unless it is switched off.
func isTrue(option *bool) bool { return option == nil || *option }
