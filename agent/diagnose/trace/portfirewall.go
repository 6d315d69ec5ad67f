package trace

import (
	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/flows"
)

// explainPortFirewall is explainRule for the port's firewall group.
func (t *tracer) explainPortFirewall(hit flows.Hit, p admin.WiredPort, first policy.Packet) {
	step, port := Step{Stage: Stage(hit.GroupDirection()), Port: p.ID}, t.names.Port(p.ID)
	if p.Firewall == nil {
		t.end(Unknown, step, "port %s has no firewall group, but the packet meets the flow %s", port, hit)
		return
	}
	rule := policy.OfFirewall(p.Firewall, hit.GroupDirection()).Evaluate(first, nil)
	step.FirewallGroup, step.FirewallRule = p.Firewall.ID, rule.ID
	group := model.Label(p.Firewall.ID, p.Firewall.Name)
	switch allowed := rule.Action == policy.Allow; {
	case allowed && !hit.Refuses():
		t.step(step, "port %s: allowed by rule %s of firewall group %s", port, rule.ID, group)
	case !hit.Refuses():
		t.step(step, "port %s: firewall group %s denies it, but the flow %s lets it pass", port, group, hit)
	case allowed:
		t.end(Dropped, step, "port %s: rule %s of firewall group %s allows it, but the flow %s does not", port, rule.ID, group, hit)
	case !p.Firewall.AdminUp:
		t.end(Dropped, step, "port %s: firewall group %s is down, and lets nothing through", port, group)
	case rule.Firewall == "":
		t.end(Dropped, step, "port %s: no %s rule of firewall group %s matches %s", port, step.Stage, group, t.packet)
	default:
		t.end(Dropped, step, "port %s: denied by rule %s of firewall group %s", port, rule.ID, group)
	}
}
