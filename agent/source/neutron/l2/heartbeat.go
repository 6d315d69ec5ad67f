package l2

import (
	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

func (s *Source) heartbeat() rpc.AgentState {
	s.eventsMu.Lock()
	defer s.eventsMu.Unlock()
	node, providers := s.node, s.Settings.ResourceProviders
	extensions := []string{}
	add := func(name string, on bool) {
		if on {
			extensions = append(extensions, name)
		}
	}
	add("qos", node.QoS)
	add("log", node.NetworkLog != nil)
	add("fdb", node.SharedNICs != nil)
	add("local_ip", node.LocalIPs)
	add("dhcp", node.DHCP != nil)
	add("dns_forwarder", node.DNSForwarder != nil)
	add("metadata_path", node.MetadataPath != nil)
	var tunnelIP any
	if node.Tunnels.LocalIP.IsValid() {
		tunnelIP = node.Tunnels.LocalIP
	}
	return rpc.AgentState{
		Binary: "neutron-openvswitch-agent", Type: "Open vSwitch agent", Host: node.Host, Topic: "N/A",
		ResourceVersions: rpc.ZedVersions,
		Configurations: map[string]any{
			"bridge_mappings":       mapValues(node.BridgeMappings, same),
			"integration_bridge":    node.OVS.IntegrationBridge,
			"datapath_type":         node.OVS.Datapath,
			"tunnel_types":          orEmpty(node.Tunnels.Types),
			"tunneling_ip":          tunnelIP,
			"l2_population":         node.Tunnels.L2Population,
			"arp_responder_enabled": node.Tunnels.ARPResponder && node.Tunnels.L2Population,
			"ovs_capabilities": map[string][]string{
				"datapath_types": orEmpty(s.capabilities.DatapathTypes),
				"iface_types":    orEmpty(s.capabilities.InterfaceTypes),
			},
			"devices":                    s.devices,
			"log_agent_heartbeats":       s.Settings.LogHeartbeats,
			"vhostuser_socket_dir":       s.Settings.VhostUserSocketDir,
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

// orEmpty is to lists what mapValues is to maps.
func orEmpty[T any](list []T) []T { return append([]T{}, list...) }

func same[T any](value T) T { return value }

func directed(c model.DirectedCapacity) map[string]*int {
	return map[string]*int{"egress": c.Egress, "ingress": c.Ingress}
}

func undirected(capacity *int) map[string]*int { return map[string]*int{"any": capacity} }
