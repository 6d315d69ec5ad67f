// Package qos limits the rates of a router's floating IPs and of its gateway's addresses.
package qos

import (
	"cmp"
	"net/netip"

	"shunt/agent/l3/plan"
	"shunt/agent/model"
)

// Share is a plan.Extension. The fast path takes its budgets from the policers that it finds in the namespace.
func Share(in plan.Input) plan.Share {
	share := plan.Share{Ingress: map[netip.Addr]model.Policer{}, Egress: map[netip.Addr]model.Policer{}, Verdict: model.Accelerate()}
	police := func(addr netip.Addr, limits model.RateLimits) {
		if limits.Ingress.Kbps != 0 {
			share.Ingress[addr] = newPolicer(limits.Ingress)
		}
		if limits.Egress.Kbps != 0 {
			share.Egress[addr] = newPolicer(limits.Egress)
		}
	}
	for _, floating := range in.Router.FloatingIPs {
		police(floating.Address, floating.Limits)
	}
	if gateway := in.Router.Gateway; gateway != nil && in.Role != plan.Distributed {
		for _, address := range gateway.Addresses {
			if address.Addr().Is4() {
				police(address.Addr(), gateway.Limits)
			}
		}
	}
	return share
}

// newPolicer gives a burst that is not set the stock agent's value.
func newPolicer(limit model.RateLimit) model.Policer {
	return model.NewPolicer(limit.Kbps, cmp.Or(limit.BurstKbits, max(1, uint32(uint64(limit.Kbps)*8/10))))
}
