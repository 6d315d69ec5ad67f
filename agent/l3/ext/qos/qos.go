// Package qos limits the rates of a router's floating IPs and of its gateway's addresses.
package qos

import (
	"fmt"
	"net/netip"

	"shunt/agent/l3/plan"
	"shunt/agent/model"
)

// Share is a plan.Extension. Only the namespace enforces a limit, so an address that has one stays slow.
func Share(in plan.Input) plan.Share {
	share := plan.Share{Ingress: map[netip.Addr]plan.Policer{}, Egress: map[netip.Addr]plan.Policer{}, Verdict: model.Accelerate()}
	police := func(addr netip.Addr, limits model.RateLimits) (limited bool) {
		if limits.Ingress.Kbps != 0 {
			share.Ingress[addr] = newPolicer(limits.Ingress)
		}
		if limits.Egress.Kbps != 0 {
			share.Egress[addr] = newPolicer(limits.Egress)
		}
		return limits.Ingress.Kbps != 0 || limits.Egress.Kbps != 0
	}
	for _, floating := range in.Router.FloatingIPs {
		if police(floating.Address, floating.Limits) {
			limit := fmt.Sprintf("floating IP %s stays slow: it has a rate limit", floating.Address)
			share.Verdict = model.Unanimous(share.Verdict, model.AccelerateExcept(limit))
		}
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

// newPolicer uses tc's units, as the stock agent does: a kilobit is 1,000 bits in a rate and 1,024 in a size.
func newPolicer(limit model.RateLimit) plan.Policer {
	const (
		maxBytes = 1<<32 - 1
		// The kernel takes the burst as a time, in 32 bits of 64 ns.
		maxBurstSeconds = 250
	)
	burstKbits := uint64(limit.BurstKbits)
	if burstKbits == 0 {
		burstKbits = max(1, uint64(limit.Kbps)*8/10)
	}
	rate := min(uint64(limit.Kbps)*1000/8, maxBytes)
	return plan.Policer{BytesPerSecond: uint32(rate), BurstBytes: uint32(min(burstKbits*1024/8, rate*maxBurstSeconds, maxBytes))}
}
