package config

import "shunt/agent/model"

// firewallGroupDriver reads firewall_l2_driver, for the L2 agent's extension fwaas_v2.
func (o option) firewallGroupDriver(firewall model.Firewall) model.FirewallGroupDriver {
	switch driver := model.FirewallGroupDriver(o.text); {
	case driver == "" || driver == model.NoopGroupDriver:
		o.warn("is noop, so firewall groups on VM ports are reported as active and filter nothing; set it to ovs")
	case driver != model.OVSGroupDriver:
		o.reject(o.text, "a driver for firewall groups on VM ports: ovs or noop")
	case firewall == model.HybridFirewall:
		o.fail("ovs does not work with [securitygroup] firewall_driver = iptables_hybrid, whose ports the server keeps out of firewall groups")
	default:
		return driver
	}
	return model.NoopGroupDriver
}
