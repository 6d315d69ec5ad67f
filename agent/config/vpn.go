package config

import (
	"strings"
	"time"

	"shunt/agent/model"
)

const (
	vpnDrivers       = "neutron_vpnaas.services.vpn.device_drivers."
	strongSwanDriver = vpnDrivers + "strongswan_ipsec.StrongSwanDriver"

	onlyStockTemplate = "With `vpnaas`, a template other than the stock one is refused"
)

var vpnDriver = key{"vpnagent", "vpn_device_driver"}

var vpnOptions = []group{
	{vpnDriver.section, l3Only, []definition{
		{vpnDriver.name, text, vpnDrivers + "libreswan_ipsec.LibreSwanDriver", supported,
			"With `vpnaas`, it must be `" + strongSwanDriver + "`. Any other is refused, the default too"},
	}},
	{"ipsec", l3Only, []definition{
		{"config_base_dir", text, "$state_path/ipsec", supported, ""},
		{"ipsec_status_check_interval", integer, "60", supported, "After a change, tunnels are looked at sooner"},
		{"enable_detailed_logging", boolean, "false", noEffect, "It is for Libreswan"},
	}},
	{"strongswan", l3Only, []definition{
		{"default_config_area", text, "/etc/strongswan.d", supported, "A daemon takes its copy when it starts"},
		{"ipsec_config_template", text, none, supported, onlyStockTemplate},
		{"ipsec_secret_template", text, none, supported, onlyStockTemplate},
		{"strongswan_config_template", text, none, supported, onlyStockTemplate},
	}},
}

// vpn is read without the extension too: a topology's routers need none, and what a daemon has left is to be removed. With
// it, what would have the stock agent run another daemon, or give strongSwan other files, is refused.
func (r *reader) vpn(extension bool) model.VPNSettings {
	driver := r.option(vpnDriver.section, vpnDriver.name)
	if extension && len(driver.entries()) == 0 {
		driver.fail("must be %s", strongSwanDriver)
	}
	for _, name := range driver.entries() {
		if extension && name != strongSwanDriver {
			driver.reject(name, "the VPN driver that Shunt implements: "+strongSwanDriver)
		}
	}
	for _, template := range []struct{ option, file string }{
		{"ipsec_config_template", "ipsec.conf"}, {"ipsec_secret_template", "ipsec.secret"}, {"strongswan_config_template", "strongswan.conf"},
	} {
		o := r.option("strongswan", template.option)
		if extension && o.isSet() && !strings.HasSuffix(o.text, "/device_drivers/template/strongswan/"+template.file+".template") {
			o.fail("Shunt reads no templates; remove the option, or keep the stock agent on this node")
		}
	}
	return model.VPNSettings{
		ConfigDir:      r.option("ipsec", "config_base_dir").daemonPath(),
		DefaultsDir:    r.option("strongswan", "default_config_area").path(),
		StatusInterval: r.option("ipsec", "ipsec_status_check_interval").seconds(time.Second, forever),
	}
}
