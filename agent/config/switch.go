package config

import (
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"shunt/agent/model"
)

// Topology is what a topology file asks of a node.
type Topology struct {
	TunnelAddress                                 netip.Addr
	TunnelTypes                                   []model.NetworkType
	DistributedRouting, QoS, LocalIPs, DHCP, Logs bool
	FirewallGroups                                bool
}

// FollowTopology changes the defaults to those that put a topology file into effect.
func (c *Config) FollowTopology(t Topology) {
	c.tunnelAddress = t.TunnelAddress
	if t.TunnelAddress.IsValid() {
		var types []string
		for _, name := range t.TunnelTypes {
			types = append(types, string(name))
		}
		c.defaults[key{"agent", "tunnel_types"}] = strings.Join(types, ",")
		c.defaults[key{"ovs", "local_ip"}] = t.TunnelAddress.String()
	}
	if t.DistributedRouting {
		c.defaults[key{"agent", "enable_distributed_routing"}] = "true"
		c.defaults[key{"agent", "l2_population"}] = "true"
	}
	var extensions []string
	if t.QoS {
		extensions = append(extensions, "qos")
	}
	if t.LocalIPs {
		extensions = append(extensions, "local_ip")
	}
	if t.DHCP {
		extensions = append(extensions, "dhcp")
	}
	if t.Logs {
		extensions = append(extensions, "log")
	}
	if t.FirewallGroups {
		extensions = append(extensions, "fwaas_v2")
	}
	c.defaults[key{"fwaas", "firewall_l2_driver"}] = string(model.OVSGroupDriver)
	if extensions != nil {
		c.defaults[key{"agent", "extensions"}] = strings.Join(extensions, ",")
	}
}

// Switch returns the settings of the L2 agent.
func (c *Config) Switch() (model.SwitchSettings, error) {
	r := c.reader()
	r.option("agent", "baremetal_smartnic").unsupported("smart NIC ports")
	distributed := r.option("agent", "enable_distributed_routing")
	settings := model.SwitchSettings{
		Host:                r.host(),
		OVS:                 r.ovs(),
		Controller:          r.controller(),
		Tunnels:             r.tunnels(),
		Firewall:            r.firewall(),
		PermittedEtherTypes: r.option("securitygroup", "permitted_ethertypes").etherTypes(),
		NoIPSets:            !r.option("securitygroup", "enable_ipset").boolean(),
		DropFlowsOnStart:    r.option("agent", "drop_flows_on_start").boolean(),
		EgressDirect:        r.option("agent", "explicitly_egress_direct").boolean(),
		DistributedRouting:  distributed.boolean(),
		MeterBandwidth:      r.option("ovs", "qos_meter_bandwidth").boolean(),
		NoTrunks:            !r.option("ovs", "trunk_enabled").boolean(),
		StaticNAT:           r.option("local_ip", "static_nat").boolean(),
		MACTableSize:        r.option("ovs", "bridge_mac_table_size").integer(1, math.MaxInt32),
		MaxConnections:      r.option("shunt", "max_network_connections").integer(0, math.MaxInt32),
		IGMP:                r.igmp(),
	}
	r.switchExtensions(&settings)
	settings.BridgeMappings = r.bridgeMappings(settings)
	if settings.MetadataPath != nil {
		r.addMetadataBridge(settings.BridgeMappings)
	}
	if settings.DistributedRouting && len(settings.Tunnels.Types) > 0 {
		if !settings.Tunnels.L2Population && r.err() == nil {
			distributed.fail("needs l2_population = true, because tunnel_types is set")
		}
		settings.Tunnels.ARPResponder = true
	}
	return settings, r.err()
}

// OVS returns how to reach Open vSwitch, whatever is wrong with an agent's other settings.
func (c *Config) OVS() (model.OVSSettings, error) {
	r := c.reader()
	return r.ovs(), r.err()
}

func (r *reader) ovs() model.OVSSettings {
	connection := r.option("ovs", "ovsdb_connection")
	var files model.TLSFiles
	switch method, _, _ := strings.Cut(connection.line(), ":"); method {
	case "tcp", "unix":
	case "ssl":
		files.CA, files.Certificate = r.option("ovs", "ssl_ca_cert_file").path(), r.option("ovs", "ssl_cert_file").path()
		files.Key = r.option("ovs", "ssl_key_file").path()
	default:
		connection.reject(connection.text, "tcp:HOST:PORT, ssl:HOST:PORT or unix:PATH")
	}
	datapath := r.option("ovs", "datapath_type")
	return model.OVSSettings{
		Connection:        connection.text,
		TLS:               files,
		Timeout:           r.option("ovs", "ovsdb_timeout").seconds(time.Second, forever),
		RunDir:            r.option("shunt", "ovs_run_dir").path(),
		IntegrationBridge: r.option("ovs", "integration_bridge").device(),
		Datapath:          model.Datapath(datapath.choice(string(model.KernelDatapath), string(model.UserspaceDatapath))),
	}
}

func (r *reader) controller() string {
	address := r.option("ovs", "of_listen_address")
	if address.text == "" {
		address.fail("must not be empty")
	}
	return "tcp:" + netip.AddrPortFrom(address.address(), r.option("ovs", "of_listen_port").port()).String()
}

func (r *reader) tunnels() model.TunnelSettings {
	localIP, checksum := r.option("ovs", "local_ip"), r.option("agent", "tunnel_csum")
	tunnels := model.TunnelSettings{
		Types:            tunnelTypes(r.option("agent", "tunnel_types")),
		Bridge:           r.option("ovs", "tunnel_bridge").device(),
		IntegrationPatch: r.option("ovs", "int_peer_patch_port").device(),
		TunnelPatch:      r.option("ovs", "tun_peer_patch_port").device(),
		LocalIP:          localIP.address(),
		VXLANPort:        r.option("agent", "vxlan_udp_port").port(),
		DontFragment:     r.option("agent", "dont_fragment").boolean(),
		Checksum:         checksum.boolean(),
		TOS:              r.tunnelTOS(),
		L2Population:     r.option("agent", "l2_population").boolean(),
	}
	tunnels.NoChecksum = checksum.isSet() && !tunnels.Checksum
	if responder := r.option("agent", "arp_responder"); responder.boolean() {
		if tunnels.ARPResponder = tunnels.L2Population; !tunnels.ARPResponder {
			responder.warn("has no effect without l2_population")
		}
	}
	switch tunnelAddress := r.config.tunnelAddress; {
	case len(tunnels.Types) == 0:
	case localIP.text == "":
		localIP.fail("must be set, because [agent] tunnel_types is")
	case tunnels.LocalIP.Zone() != "" || tunnels.LocalIP.Is4In6():
		localIP.reject(localIP.text, "a plain IPv4 or IPv6 address")
	case tunnelAddress.IsValid() && tunnels.LocalIP.IsValid() && tunnels.LocalIP != tunnelAddress:
		localIP.fail("%s differs from this node's tunnel_address in the topology, %s", tunnels.LocalIP, tunnelAddress)
	}
	return tunnels
}

func tunnelTypes(o option) (types []model.NetworkType) {
	for _, name := range o.entries() {
		if kind := model.NetworkType(name); !kind.Tunnelled() {
			o.reject(name, "a tunnel type: vxlan, gre or geneve")
		} else if !slices.Contains(types, kind) {
			types = append(types, kind)
		}
	}
	return types
}

func (r *reader) tunnelTOS() string {
	dscp := 0
	if o := r.option("agent", "dscp"); o.text != "" {
		dscp = o.integer(0, 63)
	}
	switch {
	case r.option("agent", "dscp_inherit").boolean():
		return "inherit"
	case dscp != 0:
		return strconv.Itoa(dscp << 2)
	}
	return ""
}

func (r *reader) bridgeMappings(settings model.SwitchSettings) map[string]string {
	o := r.option("ovs", "bridge_mappings")
	mappings := map[string]string{}
	taken := map[string]bool{settings.OVS.IntegrationBridge: true, settings.Tunnels.Bridge: len(settings.Tunnels.Types) > 0}
	for _, mapping := range o.entries() {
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

// FirewallNamed reports whether firewall_driver has a value. Without one the stock agent filters nothing.
func (c *Config) FirewallNamed() bool {
	driver := c.reader().option("securitygroup", "firewall_driver")
	return driver.isSet() && driver.text != ""
}

// firewall fails closed: an empty driver is the default one, and security groups go unenforced only on request.
func (r *reader) firewall() model.Firewall {
	driver := r.option("securitygroup", "firewall_driver")
	if !r.option("securitygroup", "enable_security_group").boolean() {
		return model.NoFirewall
	}
	switch driver.text {
	case "noop", "neutron.agent.firewall.NoopFirewallDriver":
		return model.NoFirewall
	case "", "openvswitch", "neutron.agent.linux.openvswitch_firewall.OVSFirewallDriver",
		"neutron.agent.linux.openvswitch_firewall.firewall.OVSFirewallDriver":
		return model.OVSFirewall
	case "iptables_hybrid", "neutron.agent.linux.iptables_firewall.OVSHybridIptablesFirewallDriver":
		return model.HybridFirewall
	}
	driver.reject(driver.text, "a firewall driver that Shunt implements: openvswitch, iptables_hybrid or noop")
	return model.NoFirewall
}

// etherTypes skips a bad entry as the stock agent does. That permits less, never more.
func (o option) etherTypes() (types []model.EtherType) {
	for _, entry := range o.entries() {
		digits, hexadecimal := strings.CutPrefix(strings.ToLower(entry), "0x")
		number, err := strconv.ParseUint(digits, 16, 16)
		if !hexadecimal || err != nil {
			first, _, _ := strings.Cut(entry, "\n")
			o.warn("%q is ignored, because it is not a hexadecimal number such as 0x4008", first)
		} else if !slices.Contains(types, model.EtherType(number)) {
			types = append(types, model.EtherType(number))
		}
	}
	return types
}

func (r *reader) igmp() model.IGMPSettings {
	if !r.option("ovs", "igmp_snooping_enable").boolean() {
		return model.IGMPSettings{}
	}
	ifSet := func(name string) *bool {
		if o := r.option("ovs", name); o.isSet() {
			return new(o.boolean())
		}
		return nil
	}
	return model.IGMPSettings{
		Snooping: true, Flood: ifSet("igmp_flood"), FloodReports: ifSet("igmp_flood_reports"), FloodUnregistered: ifSet("igmp_flood_unregistered"),
	}
}

// switchExtensions turns on those that are named.
func (r *reader) switchExtensions(settings *model.SwitchSettings) {
	extensions, nics := r.option("agent", "extensions"), r.option("fdb", "shared_physical_device_mappings")
	groupDriver := r.option("fwaas", "firewall_l2_driver")
	for _, name := range extensions.entries() {
		switch name {
		case "qos":
			settings.QoS = true
		case "local_ip":
			settings.LocalIPs = true
		case "fdb":
			settings.SharedNICs = nics.sharedNICs()
		case "dhcp":
			settings.DHCP = r.nodeDHCP()
		case "dns_forwarder":
			settings.DNSForwarder = r.dnsForwarder()
		case "metadata_path":
			settings.MetadataPath = r.metadataPath()
		case "fwaas_v2":
			settings.FirewallGroups = groupDriver.firewallGroupDriver(settings.Firewall)
		case "log":
			settings.NetworkLog = r.networkLog()
			if settings.Firewall != model.OVSFirewall {
				extensions.warn("log records only what the firewall driver openvswitch decides")
			}
		default:
			extensions.refuseExtension(name, l2Only)
		}
	}
}

func (o option) sharedNICs() map[string][]string {
	mappings := o.entries()
	if len(mappings) == 0 {
		o.fail("must be set, because [agent] extensions has fdb")
	}
	nics, taken := map[string][]string{}, map[string]bool{}
	for _, mapping := range mappings {
		network, nic, _ := strings.Cut(mapping, ":")
		network, nic = strings.TrimSpace(network), strings.TrimSpace(nic)
		switch {
		case network == "" || strings.Contains(network, "\n") || !validDevice.MatchString(nic):
			o.reject(mapping, "PHYSICAL_NETWORK:DEVICE, such as physnet1:eth2")
		case taken[nic]:
			o.fail("device %s is listed twice", nic)
		default:
			nics[network], taken[nic] = append(nics[network], nic), true
		}
	}
	return nics
}
