package config

import (
	"cmp"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"shunt/agent/model"
)

// Switch returns the settings of an L2 agent that a server drives. The defaults are the stock agent's.
func (c *Config) Switch() (model.SwitchSettings, error) {
	return c.switchSettings(switchDefaults{firewall: model.NoFirewall})
}

// TopologySwitch returns the settings of an L2 agent that a topology file drives. The defaults put the file into
// effect: security groups are enforced, and VXLAN ends at the node's tunnel address if it has one.
func (c *Config) TopologySwitch(tunnelAddress netip.Addr) (model.SwitchSettings, error) {
	return c.switchSettings(switchDefaults{firewall: model.OVSFirewall, tunnelAddress: tunnelAddress})
}

type switchDefaults struct {
	firewall      model.Firewall
	tunnelAddress netip.Addr
}

func (c *Config) switchSettings(defaults switchDefaults) (model.SwitchSettings, error) {
	r := c.reader()
	settings := model.SwitchSettings{
		Host:             r.host(),
		OVS:              r.ovs(),
		Controller:       r.controller(),
		Tunnels:          r.tunnels(defaults.tunnelAddress),
		Firewall:         r.firewall(defaults.firewall),
		DropFlowsOnStart: r.option("agent", "drop_flows_on_start", "false").boolean(),
	}
	settings.BridgeMappings = r.bridgeMappings(settings)
	r.checkSwitchFeatures()
	r.checkSwitchExtensions()
	return settings, r.err()
}

// OVS returns how to reach Open vSwitch, whatever is wrong with an agent's other settings.
func (c *Config) OVS() (model.OVSSettings, error) {
	r := c.reader()
	return r.ovs(), r.err()
}

func (r *reader) ovs() model.OVSSettings {
	connection := r.option("ovs", "ovsdb_connection", "tcp:127.0.0.1:6640")
	if text := connection.line(); !strings.HasPrefix(text, "tcp:") && !strings.HasPrefix(text, "unix:") {
		connection.reject(text, "tcp:HOST:PORT or unix:PATH")
	}
	datapath := r.option("ovs", "datapath_type", string(model.KernelDatapath))
	return model.OVSSettings{
		Connection:        connection.text,
		Timeout:           r.option("ovs", "ovsdb_timeout", "10").seconds(time.Second, forever),
		RunDir:            r.option("shunt", "ovs_run_dir", cmp.Or(os.Getenv("OVS_RUNDIR"), "/var/run/openvswitch")).path(),
		IntegrationBridge: r.option("ovs", "integration_bridge", "br-int", key{"ovs", "ovs_integration_bridge"}).device(),
		Datapath:          model.Datapath(datapath.choice(string(model.KernelDatapath), string(model.UserspaceDatapath))),
	}
}

func (r *reader) controller() string {
	address := r.option("ovs", "of_listen_address", "127.0.0.1")
	if address.text == "" {
		address.fail("must not be empty")
	}
	return "tcp:" + netip.AddrPortFrom(address.address(), r.option("ovs", "of_listen_port", "6633").port()).String()
}

func (r *reader) tunnels(tunnelAddress netip.Addr) model.TunnelSettings {
	var defaultTypes, defaultIP string
	if tunnelAddress.IsValid() {
		defaultTypes, defaultIP = string(model.NetworkVXLAN), tunnelAddress.String()
	}
	localIP := r.option("ovs", "local_ip", defaultIP)
	tunnels := model.TunnelSettings{
		Types:            tunnelTypes(r.option("agent", "tunnel_types", defaultTypes)),
		Bridge:           r.option("ovs", "tunnel_bridge", "br-tun").device(),
		IntegrationPatch: r.option("ovs", "int_peer_patch_port", "patch-tun").device(),
		TunnelPatch:      r.option("ovs", "tun_peer_patch_port", "patch-int").device(),
		LocalIP:          localIP.address(),
		VXLANPort:        r.option("agent", "vxlan_udp_port", "4789").port(),
		DontFragment:     r.option("agent", "dont_fragment", "true").boolean(),
		Checksum:         r.option("agent", "tunnel_csum", "false").boolean(),
		TOS:              r.tunnelTOS(),
		L2Population:     r.option("agent", "l2_population", "false").boolean(),
	}
	if responder := r.option("agent", "arp_responder", "false"); responder.boolean() {
		if tunnels.ARPResponder = tunnels.L2Population; !tunnels.ARPResponder {
			responder.warn("has no effect without l2_population")
		}
	}
	switch {
	case len(tunnels.Types) == 0:
	case localIP.text == "":
		localIP.fail("must be set, because [agent] tunnel_types is")
	case tunnels.LocalIP.Is6():
		localIP.fail("Shunt does not implement tunnels over IPv6")
	case tunnelAddress.IsValid() && tunnels.LocalIP.IsValid() && tunnels.LocalIP != tunnelAddress:
		localIP.fail("%s differs from this node's tunnel_address in the topology, %s", tunnels.LocalIP, tunnelAddress)
	}
	return tunnels
}

func tunnelTypes(o option) (types []model.NetworkType) {
	for _, name := range o.list() {
		switch name {
		case string(model.NetworkVXLAN):
			types = []model.NetworkType{model.NetworkVXLAN}
		case "gre", "geneve":
			o.fail("Shunt does not implement %s tunnels, only vxlan", name)
		default:
			o.reject(name, "a tunnel type; use vxlan")
		}
	}
	return types
}

func (r *reader) tunnelTOS() string {
	dscp := 0
	if o := r.option("agent", "dscp", ""); o.text != "" {
		dscp = o.integer(0, 63)
	}
	switch {
	case r.option("agent", "dscp_inherit", "false").boolean():
		return "inherit"
	case dscp != 0:
		return strconv.Itoa(dscp << 2)
	}
	return ""
}

func (r *reader) bridgeMappings(settings model.SwitchSettings) map[string]string {
	o := r.option("ovs", "bridge_mappings", "")
	mappings := map[string]string{}
	taken := map[string]bool{settings.OVS.IntegrationBridge: true, settings.Tunnels.Bridge: len(settings.Tunnels.Types) > 0}
	for _, mapping := range o.list() {
		if mapping == "" {
			continue
		}
		network, bridge, _ := strings.Cut(mapping, ":")
		network, bridge = strings.TrimSpace(network), strings.TrimSpace(bridge)
		switch {
		case network == "" || strings.Contains(network, "\n") || !validDevice.MatchString(bridge):
			o.reject(mapping, "PHYSICAL_NETWORK:BRIDGE, such as physnet1:br-ex")
		case mappings[network] != "":
			o.fail("physical network %q is mapped twice", network)
		case taken[bridge]:
			o.fail("bridge %s has another use already; each physical network needs its own", bridge)
		default:
			mappings[network], taken[bridge] = bridge, true
		}
	}
	return mappings
}

// firewall follows the stock agent: it filters nothing if no driver is named, or if security groups are disabled.
func (r *reader) firewall(fallback model.Firewall) model.Firewall {
	driver := r.option("securitygroup", "firewall_driver", string(fallback))
	if !r.option("securitygroup", "enable_security_group", "true").boolean() {
		return model.NoFirewall
	}
	if driver.text == "" || !driver.isSet() && fallback == model.NoFirewall {
		driver.warn("is not set, so security groups are not enforced; set it to openvswitch, or to noop if that is meant")
		return model.NoFirewall
	}
	switch driver.text {
	case "noop", "neutron.agent.firewall.NoopFirewallDriver":
		return model.NoFirewall
	case "openvswitch", "neutron.agent.linux.openvswitch_firewall.OVSFirewallDriver",
		"neutron.agent.linux.openvswitch_firewall.firewall.OVSFirewallDriver":
		if ethertypes := r.option("securitygroup", "permitted_ethertypes", ""); len(ethertypes.list()) > 0 {
			ethertypes.fail("Shunt does not implement this, and would drop those frames")
		}
	case "iptables_hybrid", "neutron.agent.linux.iptables_firewall.OVSHybridIptablesFirewallDriver":
		driver.fail("Shunt does not implement iptables_hybrid, only openvswitch and noop")
	default:
		driver.reject(driver.text, "a firewall driver that Shunt implements: openvswitch or noop")
	}
	return model.OVSFirewall
}

func (r *reader) checkSwitchFeatures() {
	r.option("agent", "enable_distributed_routing", "false").unsupported("distributed routing")
	r.option("agent", "baremetal_smartnic", "false").unsupported("smart NIC ports")
	r.option("ovs", "igmp_snooping_enable", "false").unsupported("IGMP snooping")
	for _, name := range []string{
		"resource_provider_bandwidths",
		"resource_provider_packet_processing_with_direction",
		"resource_provider_packet_processing_without_direction",
	} {
		if o := r.option("ovs", name, ""); o.text != "" {
			o.warn("Shunt reports no capacity to Placement, so ports with a guaranteed minimum are not bound here")
		}
	}
}

func (r *reader) checkSwitchExtensions() {
	extensions := r.option("agent", "extensions", "")
	for _, name := range extensions.list() {
		switch name {
		case "qos":
			extensions.warn("Shunt does not implement qos: bandwidth limits and DSCP marks on ports are NOT ENFORCED")
		case "log":
			extensions.warn("Shunt does not implement log: no security group events are logged")
		default:
			extensions.reject(name, "an extension that Shunt implements, and it may filter or steer traffic")
		}
	}
}
