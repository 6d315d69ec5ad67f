package policytest

import (
	"fmt"

	"pgregory.net/rapid"

	"shunt/agent/model"
)

var actions = rapid.SampledFrom([]model.FirewallAction{model.FirewallAllow, model.FirewallDeny, model.FirewallReject})

func oneIn(t *rapid.T, n int, label string) bool { return rapid.IntRange(1, n).Draw(t, label) == n }

func firewallRule(t *rapid.T) model.FirewallRule {
	r := model.FirewallRule{Action: actions.Draw(t, "action"), Family: families.Draw(t, "family"), Disabled: oneIn(t, 8, "disabled")}
	if !oneIn(t, 3, "any protocol") {
		r.Protocol = protocol(t, r.Family)
	}
	if oneIn(t, 2, "has a source") {
		r.Source = prefix(t, r.Family)
	}
	if oneIn(t, 2, "has a destination") {
		r.Destination = prefix(t, r.Family)
	}
	for _, end := range []**model.PortRange{&r.SourcePorts, &r.DestinationPorts} {
		if (r.Protocol == model.TCP || r.Protocol == model.UDP) && oneIn(t, 2, "has ports") {
			low, high := ports.Draw(t, "port"), ports.Draw(t, "port")
			*end = &model.PortRange{Min: min(low, high), Max: max(low, high)}
		}
	}
	if oneIn(t, 16, "invalid") {
		r.Invalid = "unknown action"
	}
	return r
}

// FirewallGroup draws a firewall group for the packets of Packets. Each rule has an ID of its own.
func FirewallGroup(t *rapid.T, id model.FirewallGroupID) *model.FirewallGroup {
	draw := func(direction model.Direction) []model.FirewallRule {
		rules := rapid.SliceOfN(rapid.Custom(firewallRule), 0, 10).Draw(t, string(direction))
		for i := range rules {
			rules[i].ID = fmt.Sprint(id, "-", direction, "-", i)
		}
		return rules
	}
	return &model.FirewallGroup{ID: id, AdminUp: !oneIn(t, 10, "down"), Ingress: draw(model.Ingress), Egress: draw(model.Egress)}
}
