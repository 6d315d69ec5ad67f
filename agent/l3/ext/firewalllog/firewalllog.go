// Package firewalllog logs what firewall groups accept and drop on a router.
package firewalllog

import (
	"shunt/agent/l3/ext/firewall"
	"shunt/agent/l3/plan"
	"shunt/agent/model"
	"shunt/agent/policy"
)

// Share is a plan.Extension. It must come before the firewall's, which ends the chains that these rules go into.
func Share(in plan.Input) plan.Share {
	share := plan.Share{Uniform: true, Verdict: model.Accelerate()}
	points := plan.LogPoints(in.Router, in.Role)
	log := func(device string, accepted bool, chains ...string) (asked bool) {
		point := plan.FirewallLogPoint(device, accepted)
		if _, asked = points[point]; !asked {
			return false
		}
		target := plan.LogTarget(in.Settings, point)
		for _, family := range []model.Family{model.IPv4, model.IPv6} {
			for _, chain := range chains {
				share.AddRule(family, "filter", chain, "-i %s %s", device, target)
				share.AddRule(family, "filter", chain, "-o %s %s", device, target)
			}
		}
		return true
	}
	for _, port := range plan.FirewallPorts(in.Router, in.Role) {
		// The fast path never drops, but iptables would not see the first packet of a connection that opens there.
		if log(port.Device, true, firewall.AcceptedChain) {
			share.Filters = append(share.Filters, policy.Filter{Device: port.Device}, policy.Filter{Device: port.Device, Leaving: true})
		}
		log(port.Device, false, firewall.DroppedChain, firewall.RejectedChain)
	}
	return share
}
