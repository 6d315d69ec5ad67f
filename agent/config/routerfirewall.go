package config

import "slices"

// iptablesFirewallClass is the other name of the driver iptables_v2.
const iptablesFirewallClass = "neutron_fwaas.services.firewall.service_drivers.agents.drivers.linux.iptables_fwaas_v2.IptablesFwaasDriver"

// routerFirewall reports whether the extension fwaas_v2 is to filter.
func (r *reader) routerFirewall(extensions option) bool {
	enabled, driver := r.option("fwaas", "enabled").boolean(), r.option("fwaas", "driver")
	switch {
	case !slices.Contains(extensions.entries(), "fwaas_v2"):
		return false
	case !enabled:
		extensions.warn("fwaas_v2 filters nothing, as in the stock agent, until [fwaas] enabled is true")
	case driver.text != "iptables_v2" && driver.text != iptablesFirewallClass:
		driver.reject(driver.text, "the firewall driver that Shunt implements: iptables_v2")
	}
	return enabled
}
