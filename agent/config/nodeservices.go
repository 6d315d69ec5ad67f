package config

import (
	"cmp"
	"maps"
	"math"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"time"

	"shunt/agent/model"
)

// The settings of the extensions by which the L2 agent serves its node's guests.

func (r *reader) nodeDHCP() *model.NodeDHCPSettings {
	return &model.NodeDHCPSettings{
		IPv6:             r.option("dhcp", "enable_ipv6").boolean(),
		MAC:              r.option(defaultSection, "base_mac").unicastMAC(),
		LeaseSeconds:     r.option(defaultSection, "dhcp_lease_duration").integer(-1, math.MaxInt32),
		RenewalSeconds:   r.option("dhcp", "dhcp_renewal_time").integer(0, math.MaxInt32),
		RebindingSeconds: r.option("dhcp", "dhcp_rebinding_time").integer(0, math.MaxInt32),
		Domain:           r.option(defaultSection, "dns_domain").domain(),
	}
}

func (r *reader) dnsForwarder() *model.DNSForwarderSettings {
	upstreams := r.option("dns_forwarder", "upstream_dns_server_ports")
	settings := &model.DNSForwarderSettings{
		Addresses: r.option("dns_forwarder", "client_dns_server_ports").endpoints(),
		Upstreams: upstreams.endpoints(),
		Timeout:   time.Duration(r.option("dns_forwarder", "upstream_dns_query_timeout").integer(1, math.MaxInt32)) * time.Second,
	}
	if len(settings.Upstreams) == 0 {
		upstreams.warn("is empty, so the extension dns_forwarder answers no query")
	}
	return settings
}

func (r *reader) metadataPath() *model.MetadataPathSettings {
	option := func(name string) option { return r.option("metadata", name) }
	const shortest, longest = 8, 30
	cidr := option("provider_cidr")
	aliases, err := netip.ParsePrefix(cidr.text)
	if err != nil || !aliases.Addr().Is4() || aliases.Bits() < shortest || aliases.Bits() > longest {
		cidr.reject(cidr.text, "an IPv4 prefix from /8 to /30")
	}
	settings := &model.MetadataPathSettings{
		Range:       aliases.Masked(),
		BaseMAC:     option("provider_base_mac").unicastMAC(),
		VLAN:        model.SegmentID(option("provider_vlan_id").integer(1, 4094)),
		ListenPort:  option("host_proxy_listen_port").port(),
		Nova:        net.JoinHostPort(option("nova_metadata_host").hostAddress(), strconv.Itoa(int(option("nova_metadata_port").port()))),
		Secret:      []byte(option("metadata_proxy_shared_secret").line()),
		StateDir:    r.option(defaultSection, "state_path").daemonPath(),
		PIDDir:      r.option(defaultSection, "external_pids").daemonPath(),
		KillScripts: r.option("agent", "kill_scripts_path").line(),
	}
	// The proxy changes to the agent's own account.
	var errUser, errGroup error
	settings.User, errUser = userName(strconv.Itoa(os.Geteuid()))
	settings.Group, errGroup = groupName(strconv.Itoa(os.Getegid()))
	if err := cmp.Or(errUser, errGroup); err != nil {
		r.option("agent", "extensions").fail("metadata_path needs the names of the agent's user and group: %v", err)
	}
	return settings
}

// addMetadataBridge maps the stock agent's default bridge, unless the operator has mapped one.
func (r *reader) addMetadataBridge(mappings map[string]string) {
	const bridge = "br-meta"
	switch {
	case mappings[model.MetadataPhysicalNetwork] != "":
	case slices.Contains(slices.Collect(maps.Values(mappings)), bridge):
		r.option("ovs", "bridge_mappings").fail("%s is the bridge of the extension metadata_path, unless %s is mapped to another", bridge, model.MetadataPhysicalNetwork)
	default:
		mappings[model.MetadataPhysicalNetwork] = bridge
	}
}

func (o option) unicastMAC() model.MAC {
	mac, err := model.ParseMAC(o.text)
	if err != nil || mac.IsMulticast() {
		o.reject(o.text, "a unicast MAC")
	}
	return mac
}

func (o option) endpoints() (all []netip.AddrPort) {
	for _, entry := range o.entries() {
		endpoint, err := netip.ParseAddrPort(entry)
		if address := endpoint.Addr(); err != nil || endpoint.Port() == 0 || address.Zone() != "" || address.Is4In6() || address.IsUnspecified() {
			o.reject(entry, "an address and a port, such as 192.0.2.53:53 or [2001:db8::53]:53")
			continue
		}
		all = append(all, endpoint)
	}
	return all
}
