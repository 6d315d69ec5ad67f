package policy_test

import (
	"errors"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/agent/policy/policytest"
)

func TestWithinAllowsWhatBothAllowOrSaysWhyNot(t *testing.T) {
	var allowed, leftOut int
	rapid.Check(t, func(t *rapid.T) {
		groups, group, sets := policytest.Groups(t), policytest.FirewallGroup(t, "fw"), policytest.Sets(t)
		for _, family := range []model.Family{model.IPv4, model.IPv6} {
			if direction := policytest.Directions.Draw(t, "open direction"); rapid.Bool().Draw(t, "is open") {
				groups = append(groups, &model.SecurityGroup{Rules: []model.Rule{{Direction: direction, Family: family}}})
			}
			if rapid.Bool().Draw(t, "ends with allow") {
				last := model.FirewallRule{Action: model.FirewallAllow, Family: family}
				group.Ingress, group.Egress = append(group.Ingress, last), append(group.Egress, last)
			}
		}
		security := policy.OfGroups(groups)
		for _, packet := range policytest.Packets(t) {
			direction, end := policytest.Directions.Draw(t, "direction"), packet.Destination.Addr()
			if direction == model.Egress {
				end = packet.Source.Addr()
			}
			own := netip.PrefixFrom(end, end.BitLen()-rapid.SampledFrom([]int{0, 0, 1}).Draw(t, "own bits")).Masked()
			both, reason, err := security.Within(group, []model.AddressPair{{Prefix: own}})
			if err != nil {
				t.Fatal(err)
			}
			if slices.ContainsFunc(both.Rules(direction), func(r policy.Rule) bool {
				far := r.Remote(direction)
				return r.Action != policy.Allow || r.Source.Ports != nil || r.Remote(direction.Opposite()).Prefix.IsValid() || far.Set != "" && far.Prefix.IsValid()
			}) {
				t.Fatalf("no security group has rules such as %+v", both)
			}
			allows := func(rules policy.Rules) bool { return rules.Evaluate(packet, sets).Action == policy.Allow }
			want := allows(security.Rules(direction)) && allows(policy.OfFirewall(group, direction)) &&
				(packet.Protocol == model.TCP || packet.Protocol == model.UDP)
			switch got := allows(both.Rules(direction)); {
			case got && !want, want && !got && reason == "":
				t.Fatalf("%s %+v: got %t from %+v", direction, packet, got, both)
			case got:
				allowed++
			case want:
				leftOut++
			}
		}
	})
	if allowed == 0 || leftOut > allowed {
		t.Errorf("%d packets were allowed, and %d left out", allowed, leftOut)
	}
}

func TestWithinIsBounded(t *testing.T) {
	open := policy.Port{Ingress: policy.Rules{{Match: policy.Match{Family: model.IPv4}, Action: policy.Allow}}}
	own := []model.AddressPair{{Prefix: netip.MustParsePrefix("10.0.0.1/32")}}
	// Each rule denies another address, and with ports another of those too.
	within := func(count int, ports bool) error {
		group := &model.FirewallGroup{AdminUp: true}
		for i := range count {
			rule := model.FirewallRule{
				Action: model.FirewallDeny, Family: model.IPv4, Source: netip.PrefixFrom(netip.AddrFrom4([4]byte{byte(i), byte(i >> 8), 2, 1}), 32),
			}
			if ports {
				rule.Protocol, rule.DestinationPorts = model.TCP, &model.PortRange{Min: uint16(i + 1), Max: 60000}
			}
			group.Ingress = append(group.Ingress, rule)
		}
		group.Ingress = append(group.Ingress, model.FirewallRule{Action: model.FirewallAllow, Family: model.IPv4})
		_, _, err := open.Within(group, own)
		return err
	}
	if err := within(100, false); err != nil {
		t.Errorf("a hundred denied addresses: %v", err)
	}
	for _, count := range []int{100, 10000} {
		if err := within(count, true); !errors.Is(err, policy.ErrTooComplex) {
			t.Errorf("%d denied addresses, each with its own ports: got %v", count, err)
		}
	}
}
