package neutron

// defaultInventory holds the parameters of a Placement inventory that are not configured.
var defaultInventory = map[string]float64{"allocation_ratio": 1, "min_unit": 1, "step_size": 1, "reserved": 0}

func (s *SwitchSource) heartbeat() agentState {
	s.eventsMu.Lock()
	defer s.eventsMu.Unlock()
	node, none := s.node, struct{}{}
	mappings, hypervisors := map[string]string{}, map[string]string{}
	for physicalNetwork, bridge := range node.BridgeMappings {
		mappings[physicalNetwork], hypervisors[bridge] = bridge, node.Host
	}
	var tunnelIP any
	if node.Tunnels.LocalIP.IsValid() {
		tunnelIP = node.Tunnels.LocalIP
	}
	return agentState{
		Binary: "neutron-openvswitch-agent", Type: "Open vSwitch agent", Host: node.Host, Topic: "N/A",
		ResourceVersions: resourceVersions,
		Configurations: map[string]any{
			"bridge_mappings":       mappings,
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
			"extensions":                 []string{},
			"enable_distributed_routing": false,
			"in_distributed_mode":        false,
			"ovs_hybrid_plug":            false,
			"baremetal_smartnic":         false,

			"resource_provider_hypervisors":                          hypervisors,
			"resource_provider_bandwidths":                           none,
			"resource_provider_inventory_defaults":                   defaultInventory,
			"resource_provider_packet_processing_with_direction":     none,
			"resource_provider_packet_processing_without_direction":  none,
			"resource_provider_packet_processing_inventory_defaults": defaultInventory,
		},
	}
}
