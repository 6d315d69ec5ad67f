package iptables

import (
	"net/netip"
	"slices"
	"testing"

	"shunt/agent/model"
)

func TestAStockDistributedRouterNeedsNoChange(t *testing.T) {
	gateway := &model.Gateway{RouterPort: port("3575a194-9e", "", "203.0.113.120/24"), SNAT: true}
	bare := model.Router{
		ID: "1d6d4c2c-1a94", Gateway: gateway,
		Interfaces: []model.RouterPort{port("c06e69bd-8e", "", "10.5.0.1/24"), port("c545df8a-54", "", "10.4.0.1/24")},
	}
	local := bare
	local.FloatingIPs = []model.FloatingIP{{Address: ip("203.0.113.252"), FixedIP: ip("10.4.0.190")}}
	central := model.Router{
		Gateway: gateway, SNATPorts: []model.RouterPort{port("b224a970-6c", "", "10.5.0.214/24"), port("d85fbc83-fe", "", "10.4.0.39/24")},
	}
	for file, test := range map[string]struct {
		view   model.Router
		part   model.RouterPart
		family model.Family
	}{
		"stock-local.ipv4":      {local, model.PartLocal, model.IPv4},
		"stock-local.ipv6":      {local, model.PartLocal, model.IPv6},
		"stock-local-bare.ipv4": {bare, model.PartLocal, model.IPv4},
		"stock-central.ipv4":    {central, model.PartCentral, model.IPv4},
		"stock-central.ipv6":    {central, model.PartCentral, model.IPv6},
		"stock-floating.ipv4":   {model.Router{}, model.PartFloating, model.IPv4},
		"stock-floating.ipv6":   {model.Router{}, model.PartFloating, model.IPv6},
	} {
		have, options := parse(t, read(t, file)), defaults()
		options.Part = test.part
		if script := L3Agent.Diff(have, Compile(&test.view, test.family, options, have)); script != "" {
			t.Errorf("%s would be changed:\n%s", file, script)
		}
	}
}

func TestFloatingIPsAreReadBack(t *testing.T) {
	for file, want := range map[string][]netip.Addr{
		"stock.ipv4": {ip("203.0.113.117")}, "stock-local.ipv4": {ip("203.0.113.252")}, "stock-local-bare.ipv4": nil,
	} {
		if got := FloatingIPs(parse(t, read(t, file))); !slices.Equal(got, want) {
			t.Errorf("%s has %v, want %v", file, got, want)
		}
	}
}
