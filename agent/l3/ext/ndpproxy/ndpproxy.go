// Package ndpproxy lets the external network reach only those IPv6 addresses that a router publishes. The plan itself
// has the gateway answer for them.
package ndpproxy

import (
	"net/netip"
	"slices"

	"shunt/agent/l3/plan"
	"shunt/agent/model"
	"shunt/agent/policy"
)

// Share is a plan.Extension. Its rules must come before a firewall's, which accept for good.
func Share(in plan.Input) plan.Share {
	share := plan.Share{Uniform: true, Verdict: model.Accelerate()}
	r := in.Router
	if !r.Services.NDPProxy || in.Role == plan.Distributed {
		return share
	}
	gateway, pass := r.Gateway.Device(), "ACCEPT"
	if len(plan.FirewallPorts(r, in.Role)) > 0 {
		pass = "RETURN"
	}
	// The rules keep no state, and drop replies too. So an address that is not published opens nothing outwards either.
	inward := policy.Rules{{Match: policy.Match{Family: model.IPv4}, Action: policy.Allow}}
	for _, published := range r.Services.Published {
		if !published.Local {
			share.AddRule(model.IPv6, "filter", "NDP", "-d %s/128 -i %s -j %s", published.Address, gateway, pass)
			inward = append(inward, allowTo(netip.PrefixFrom(published.Address, published.Address.BitLen())))
		}
	}
	share.AddRule(model.IPv6, "filter", "NDP", "-i %s -j DROP", gateway)
	for _, subnet := range plan.ProxiedSubnets(r) {
		share.AddRule(model.IPv6, "filter", "FORWARD", "-d %s -i %s -j %sNDP", subnet, gateway, plan.Owner.Prefix)
	}
	outward := slices.Clone(inward)
	for i, rule := range outward {
		outward[i].Match = rule.Reply()
	}
	share.Filters = []policy.Filter{{Device: gateway, Rules: inward}, {Device: gateway, Leaving: true, Rules: outward}}
	return share
}

func allowTo(prefix netip.Prefix) policy.Rule {
	return policy.Rule{Match: policy.Match{Family: model.IPv6, Destination: policy.Selector{Prefix: prefix}}, Action: policy.Allow}
}
