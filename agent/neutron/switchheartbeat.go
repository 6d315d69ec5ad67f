package neutron

import "shunt/agent/model"

func (s *SwitchSource) heartbeat() agentState {
	s.eventsMu.Lock()
	defer s.eventsMu.Unlock()
	node, providers := s.node, s.settings.ResourceProviders
	extensions := []string{}
	if node.QoS {
		extensions = append(extensions, "qos")
	}
	var tunnelIP any
	if node.Tunnels.LocalIP.IsValid() {
		tunnelIP = node.Tunnels.LocalIP
	}
	return agentState{
		Binary: "neutron-openvswitch-agent", Type: "Open vSwitch agent", Host: node.Host, Topic: "N/A",
		ResourceVersions: zedVersions,
		Configurations: map[string]any{
			"bridge_mappings":       mapValues(node.BridgeMappings, same),
			"integration_bridge":    node.OVS.IntegrationBridge,
			"datapath_type":         node.OVS.Datapath,
			"tunnel_types":          asStrings(node.Tunnels.Types),
			"tunneling_ip":          tunnelIP,
			"l2_population":         node.Tunnels.L2Population,
			"arp_responder_enabled": node.Tunnels.ARPResponder && node.Tunnels.L2Population,
			"ovs_capabilities": map[string][]string{
				"datapath_types": asStrings(s.capabilities.DatapathTypes),
				"iface_types":    asStrings(s.capabilities.InterfaceTypes),
			},
			"devices":                    s.devices,
			"log_agent_heartbeats":       s.settings.LogHeartbeats,
			"vhostuser_socket_dir":       s.settings.VhostUserSocketDir,
			"extensions":                 extensions,
			"enable_distributed_routing": node.DistributedRouting,
			"in_distributed_mode":        node.DistributedRouting,
			"ovs_hybrid_plug":            node.Firewall == model.HybridFirewall,
			"baremetal_smartnic":         false,

			"resource_provider_hypervisors":                          mapValues(providers.Hypervisors, same),
			"resource_provider_bandwidths":                           mapValues(providers.Bandwidths, directed),
			"resource_provider_inventory_defaults":                   mapValues(providers.BandwidthInventory, same),
			"resource_provider_packet_processing_with_direction":     mapValues(providers.PacketRates, directed),
			"resource_provider_packet_processing_without_direction":  mapValues(providers.UndirectedPacketRates, undirected),
			"resource_provider_packet_processing_inventory_defaults": mapValues(providers.PacketRateInventory, same),
		},
	}
}

// mapValues never returns nil, which would be sent as null: the server iterates over these maps.
func mapValues[From, To any](m map[string]From, convert func(From) To) map[string]To {
	converted := make(map[string]To, len(m))
	for key, value := range m {
		converted[key] = convert(value)
	}
	return converted
}

func same[T any](value T) T { return value }

func directed(c model.DirectedCapacity) map[string]*int {
	return map[string]*int{"egress": c.Egress, "ingress": c.Ingress}
}

func undirected(capacity *int) map[string]*int { return map[string]*int{"any": capacity} }
