package config

import (
	"math"
	"regexp"
	"strings"

	"shunt/agent/model"
)

var validDomain = regexp.MustCompile(`^([A-Za-z0-9_][A-Za-z0-9_.-]*)?$`)

func (o option) domain() string {
	if len(o.text) > 200 || !validDomain.MatchString(o.text) {
		o.reject(o.text, "a DNS domain of at most 200 characters")
	}
	return o.text
}

// DHCP returns the settings of the DHCP agent. The defaults are the stock agent's.
func (c *Config) DHCP() (model.DHCPSettings, error) {
	r := c.reader()
	option := func(name string) option { return r.option(defaultSection, name) }
	r.interfaceDriver()
	driver := option("dhcp_driver")
	if driver.text != dnsmasqDriver {
		driver.reject(driver.text, "the driver that Shunt implements: "+dnsmasqDriver)
	}
	settings := model.DHCPSettings{
		Host:             r.host(),
		OVS:              r.ovs(),
		UseVeth:          option("ovs_use_veth").boolean(),
		Driver:           driver.text,
		ConfigDir:        option("dhcp_confs").daemonPath(),
		LeaseSeconds:     option("dhcp_lease_duration").integer(-1, math.MaxInt32),
		RenewalSeconds:   option("dhcp_renewal_time").integer(0, math.MaxInt32),
		RebindingSeconds: option("dhcp_rebinding_time").integer(0, math.MaxInt32),
		MaxLeases:        option("dnsmasq_lease_max").integer(1, math.MaxInt32),
		Domain:           option("dns_domain").domain(),
		Forwarders:       option("dnsmasq_dns_servers").entries(),
		LocalResolver:    option("dnsmasq_local_resolv").boolean(),
		ConfigFile:       strings.TrimSpace(option("dnsmasq_config_file").line()),
		LogDir:           option("dnsmasq_base_log_dir").line(),
		TXTRecord:        option("dnsmasq_txt_record").line(),
		BroadcastReplies: option("dhcp_broadcast_reply").boolean(),
		AddressLists:     option("dnsmasq_enable_addr6_list").boolean(),
		IsolatedMetadata: option("enable_isolated_metadata").boolean(),
		ForceMetadata:    option("force_metadata").boolean(),
		MetadataNetwork:  option("enable_metadata_network").boolean(),
		Daemons:          r.daemons(),
	}
	settings.Metadata = r.proxy(option("state_path").daemonPath(), settings.IsolatedMetadata || settings.ForceMetadata)
	return settings, r.err()
}
