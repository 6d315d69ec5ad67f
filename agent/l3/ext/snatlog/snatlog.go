// Package snatlog logs the connections that leave a router under its gateway's address.
package snatlog

import (
	"net/netip"

	"shunt/agent/l3/plan"
	"shunt/agent/model"
	"shunt/agent/policy"
)

// Share is a plan.Extension. The table nat sees only a connection's first packet, so each is logged once.
func Share(in plan.Input) plan.Share {
	share := plan.Share{Uniform: true, Verdict: model.Accelerate()}
	r := in.Router
	if _, asked := plan.LogPoints(r, in.Role)[plan.SNATLogPoint]; !asked {
		return share
	}
	target := plan.LogTarget(in.Settings, plan.SNATLogPoint)
	share.AddRule(model.IPv4, "nat", plan.BeforeSNAT, "! -s %s/32 %s", r.Gateway.SNATAddress(), target)

	// The SYN of a connection that opens in the fast path crosses the router as an ACK. Conntrack would take that for a
	// part of an earlier connection on the same ports, so only what SNAT leaves alone may open.
	untranslated := policy.Rules{{Match: policy.Match{Family: model.IPv6}, Action: policy.Allow}}
	for _, floating := range r.FloatingIPs {
		if floating.FixedIP.IsValid() {
			source := policy.Selector{Prefix: netip.PrefixFrom(floating.FixedIP, floating.FixedIP.BitLen())}
			untranslated = append(untranslated, policy.Rule{Match: policy.Match{Family: model.IPv4, Source: source}, Action: policy.Allow})
		}
	}
	share.Filters = []policy.Filter{{Device: r.Gateway.Device(), Leaving: true, Rules: untranslated}}
	return share
}
