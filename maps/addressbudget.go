package maps

import (
	"net/netip"
	"slices"

	"shunt/agent/model"
	"shunt/bpf"
)

// HasLimits reports whether any of a router's addresses has a rate limit.
func HasLimits(router *model.Router) bool {
	return router.Gateway != nil && RateLimited(router.Gateway.Limits) ||
		slices.ContainsFunc(router.FloatingIPs, func(floating model.FloatingIP) bool { return RateLimited(floating.Limits) })
}

// WithoutLimits returns the router that is to be compiled once budgets keep its limits.
func WithoutLimits(router *model.Router) *model.Router {
	free := *router
	if router.Gateway != nil {
		gateway := *router.Gateway
		gateway.Limits, free.Gateway = model.RateLimits{}, &gateway
	}
	free.FloatingIPs = slices.Clone(router.FloatingIPs)
	for i := range free.FloatingIPs {
		free.FloatingIPs[i].Limits = model.RateLimits{}
	}
	return &free
}

// AddAddressBudget adds the limit on what a router receives for an IPv4 address, or sends from it.
func AddAddressBudget(to map[bpf.ShuntAddressKey]bpf.ShuntBudget, router RouterKey, address netip.Addr, outward bool, policer model.Policer) {
	key := bpf.ShuntAddressKey{Router: uint32(router), Address: address.As4()}
	if outward {
		key.Outward = 1
	}
	to[key] = budget(uint64(policer.BytesPerSecond), uint64(policer.BurstBytes))
}

// CompileLimitedGateway is for a router that has an external device.
func CompileLimitedGateway(router *model.Router) bpf.ShuntLimitedGateway {
	gateway := router.Gateway
	if router.Distributed {
		gateway = router.AgentGateway
	}
	return bpf.ShuntLimitedGateway{Router: uint32(KeyOfRouter(router.ID)), Mac: gateway.MAC}
}
