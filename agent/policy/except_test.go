package policy_test

import (
	"net/netip"
	"slices"
	"testing"

	"shunt/agent/model"
	"shunt/agent/policy"
)

func TestExceptTakesOutTheAddressesAndNothingElse(t *testing.T) {
	prefix := netip.MustParsePrefix
	taken := []netip.Addr{netip.MustParseAddr("10.0.0.53"), netip.MustParseAddr("10.0.0.55"), netip.MustParseAddr("fd00::53")}
	members := []model.Member{{Prefix: prefix("10.0.0.53/32")}, {Prefix: prefix("10.0.0.54/31")}, {Prefix: prefix("fd00::/64")}}
	sets, fewer := policy.Sets{"set": members}, policy.Sets{"set": policy.MembersExcept(members, taken)}
	var probes []netip.Addr
	for _, address := range taken {
		for bit := range address.BitLen() {
			bytes := address.AsSlice()
			bytes[bit/8] ^= 1 << (bit % 8)
			near, _ := netip.AddrFromSlice(bytes)
			probes = append(probes, address, near)
		}
	}
	for _, rule := range []model.Rule{
		{Family: model.IPv4}, {Family: model.IPv6}, {Family: model.IPv4, RemoteSet: "set"}, {Family: model.IPv6, RemoteSet: "set"},
		{Family: model.IPv4, RemotePrefix: prefix("10.0.0.0/24")}, {Family: model.IPv4, RemotePrefix: prefix("10.0.0.53/32")},
		{Family: model.IPv4, RemotePrefix: prefix("10.0.1.0/24")},
	} {
		for _, rule.Direction = range []model.Direction{model.Ingress, model.Egress} {
			whole := policy.OfGroups([]*model.SecurityGroup{{Rules: []model.Rule{rule}}})
			rest := whole.Except(taken)
			for _, remote := range probes {
				packet := policy.Packet{Protocol: model.UDP, Source: netip.AddrPortFrom(remote, 53), Destination: netip.AddrPortFrom(remote, 53)}
				want := whole.Rules(rule.Direction).Evaluate(packet, sets).Action == policy.Allow && !slices.Contains(taken, remote)
				if got := rest.Rules(rule.Direction).Evaluate(packet, fewer).Action == policy.Allow; got != want {
					t.Errorf("under %+v, %s is allowed: %t", rule, remote, got)
				}
			}
		}
	}
}
