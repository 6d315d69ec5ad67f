// Package portforward leads some ports of a floating IP to a fixed IP.
package portforward

import (
	"fmt"
	"slices"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
)

// Share is a plan.Extension. The fast path takes each connection's translation from conntrack.
func Share(in plan.Input) plan.Share {
	// No path leads to an address that forwards ports.
	share := plan.Share{Uniform: true, Verdict: model.Accelerate()}
	var chains []string
	for _, floating := range in.Router.FloatingIPs {
		for _, forwarding := range floating.Forwardings {
			external, internal := forwarding.ExternalPorts, forwarding.InternalPorts
			target := ruleset.FormatPorts(internal, "-")
			if external.Min != external.Max && internal.Min != internal.Max {
				// The base makes the kernel shift each port instead of picking any.
				target += fmt.Sprintf("/%d", external.Min)
			}
			chain := fmt.Sprintf("pf-%.8s", forwarding.ID)
			share.AddRule(model.IPv4, "nat", chain, "-d %s/32 -p %[2]s -m %[2]s --dport %s -j DNAT --to-destination %s:%s",
				floating.Address, ruleset.ProtocolName(forwarding.Protocol), ruleset.FormatPorts(external, ":"), forwarding.InternalIP, target)
			chains = append(chains, chain)
		}
	}
	if len(chains) > 0 {
		share.AddRule(model.IPv4, "nat", "PREROUTING", "-j %sfip-pf", plan.Owner.Prefix)
	}
	slices.Sort(chains)
	for _, chain := range slices.Compact(chains) {
		share.AddRule(model.IPv4, "nat", "fip-pf", "-j %s%s", plan.Owner.Prefix, chain)
	}
	return share
}
