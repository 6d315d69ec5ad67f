package diagnose

import (
	"shunt/agent/admin"
	"shunt/agent/l2/ext/hybridfw/applier"
	"shunt/agent/linux/iptables"
	"shunt/agent/model"
	"shunt/agent/ovs"
)

// firewallPrograms reports whether the programs that the firewall needs are there.
func (c *checker) firewallPrograms(firewall model.Firewall) bool {
	ready := true
	if firewall == model.HybridFirewall {
		for _, name := range iptables.Programs(applier.Families()) {
			ready = c.program(SeverityError, name, "handles the firewall's rules") && ready
		}
	}
	return ready
}

// hybridPlugs finds the ports that are plugged for another firewall than the node's.
func (c *checker) hybridPlugs(db *ovs.DB, firewall model.Firewall, ports []admin.PortDryRun) {
	var direct, leftBehind grouped
	for _, port := range ports {
		switch _, bridged := db.Interface(port.ID.SwitchVeth()); {
		case firewall == model.HybridFirewall && port.Filtered && !bridged:
			direct.add("not plugged through a Linux bridge, so the stock agent does not enforce its security groups; Shunt does, with OpenFlow", port.Label())
		case firewall != model.HybridFirewall && bridged:
			leftBehind.add("plugged through a Linux bridge, where any rules that iptables_hybrid has left still apply", port.Label())
		}
	}
	for _, line := range direct.lines() {
		c.warn("firewall", line, "check that its groups allow the traffic that it needs")
	}
	for _, line := range leftBehind.lines() {
		c.warn("firewall", line, "migrate the VM so that Nova plugs it anew, or delete the neutron-openvswi chains")
	}
}
