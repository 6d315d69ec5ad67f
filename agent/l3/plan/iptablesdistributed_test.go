package plan_test

import (
	"net/netip"
	"slices"
	"testing"

	"shunt/agent/l3/plan"
	"shunt/agent/model"
)

func TestAStockDistributedRouterNeedsNoChange(t *testing.T) {
	gateway := &model.Gateway{RouterPort: scopedPort("3575a194-9e", "", "203.0.113.120/24"), SNAT: true}
	bare := model.Router{
		ID: "1d6d4c2c-1a94", Gateway: gateway,
		Interfaces: []model.RouterPort{scopedPort("c06e69bd-8e", "", "10.5.0.1/24"), scopedPort("c545df8a-54", "", "10.4.0.1/24")},
	}
	local := bare
	local.FloatingIPs = []model.FloatingIP{{Address: ip("203.0.113.252"), FixedIP: ip("10.4.0.190")}}
	central := model.Router{
		Gateway: gateway, SNATPorts: []model.RouterPort{scopedPort("b224a970-6c", "", "10.5.0.214/24"), scopedPort("d85fbc83-fe", "", "10.4.0.39/24")},
	}
	for file, test := range map[string]struct {
		view   model.Router
		role   plan.Role
		family model.Family
	}{
		"stock-local.ipv4":      {local, plan.Distributed, model.IPv4},
		"stock-local.ipv6":      {local, plan.Distributed, model.IPv6},
		"stock-local-bare.ipv4": {bare, plan.Distributed, model.IPv4},
		"stock-central.ipv4":    {central, plan.SNAT, model.IPv4},
		"stock-central.ipv6":    {central, plan.SNAT, model.IPv6},
		"stock-floating.ipv4":   {model.Router{}, plan.Floating, model.IPv4},
		"stock-floating.ipv6":   {model.Router{}, plan.Floating, model.IPv6},
	} {
		have := parse(t, read(t, file))
		if script := plan.Owner.Diff(have, defaults().RulesOf(&test.view, test.role, test.family, have)); script != "" {
			t.Errorf("%s would be changed:\n%s", file, script)
		}
	}
}

func TestFloatingIPsAreReadBack(t *testing.T) {
	for file, want := range map[string][]netip.Addr{
		"stock.ipv4": {ip("203.0.113.117")}, "stock-local.ipv4": {ip("203.0.113.252")}, "stock-local-bare.ipv4": nil,
	} {
		if got := plan.TranslatedAddresses(parse(t, read(t, file))); !slices.Equal(got, want) {
			t.Errorf("%s has %v, want %v", file, got, want)
		}
	}
}
