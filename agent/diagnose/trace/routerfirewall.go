package trace

import (
	"cmp"
	"fmt"

	"shunt/agent/admin"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
	"shunt/agent/policy"
)

// groupOn returns the firewall group for what crosses between a device and another, or nil.
func (p *passage) groupOn(device, other string) *model.FirewallGroup {
	filtered, _ := find(p.routing.Firewalls[p.router.Namespace], func(d admin.FilteredDevice) bool {
		return d.Name == device && (d.Across == "" || d.Across == other)
	})
	return filtered.Group
}

// explainRouterFirewall names the rule behind a decision of the FORWARD chain, and reports whether there is one. If the
// groups would decide otherwise, iptables has the last word.
func (p *passage) explainRouterFirewall(decision ruleset.Decision) bool {
	from, to := p.groupOn(p.state.In, p.state.Out), p.groupOn(p.state.Out, p.state.In)
	if from == nil && to == nil {
		return false
	}
	first := policy.Packet{Protocol: p.state.Protocol, Source: p.state.Source, Destination: p.state.Destination}
	rule := policy.OfCrossing(from, to).Evaluate(first, nil)
	step, router := Step{Stage: StageFirewall, Router: p.router.ID, FirewallRule: rule.ID}, p.describeRouter(p.router)
	if decision.Drops() == (rule.Action == policy.Allow) {
		if !decision.Drops() {
			p.Warnings = append(p.Warnings, fmt.Sprintf("the firewall groups of %s deny it, but its iptables rules let it pass", router))
		}
		return false
	}
	group := cmp.Or(to, from)
	if from != nil && from.ID == rule.Firewall {
		group = from
	}
	step.FirewallGroup = group.ID
	label := model.Label(group.ID, group.Name)
	switch {
	case rule.Action == policy.Allow:
		p.step(step, "%s: allowed by rule %s of firewall group %s", router, rule.ID, label)
	case rule.Action == policy.Reject:
		p.end(Dropped, step, "%s: rejected by rule %s of firewall group %s", router, rule.ID, label)
	case rule.Firewall != "":
		p.end(Dropped, step, "%s: denied by rule %s of firewall group %s", router, rule.ID, label)
	case from != nil && to != nil:
		p.end(Dropped, step, "%s: no egress rule of firewall group %s and no ingress rule of %s matches %s",
			router, model.Label(from.ID, from.Name), label, p.packet)
	case !group.AdminUp:
		p.end(Dropped, step, "%s: firewall group %s is down, and lets nothing through", router, label)
	case to != nil:
		p.end(Dropped, step, "%s: no ingress rule of firewall group %s matches %s", router, label, p.packet)
	default:
		p.end(Dropped, step, "%s: no egress rule of firewall group %s matches %s", router, label, p.packet)
	}
	return true
}
