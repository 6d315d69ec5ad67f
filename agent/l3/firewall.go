package l3

import (
	"shunt/agent/admin"
	"shunt/agent/model"
)

// forSource says what has become of a job.
func (done outcome) forSource(job job) model.RouterOutcome {
	return model.RouterOutcome{
		ID: job.id, Router: job.want, Failed: done.refusal != nil || done.err != nil, Backup: done.plan != nil && done.plan.Bystander(),
	}
}

func describeFirewalls(r *model.Router, state admin.RouterState) (described []admin.RouterFirewall) {
	enabled := func(rules []model.FirewallRule) (count int) {
		for _, rule := range rules {
			if !rule.Disabled {
				count++
			}
		}
		return count
	}
	for _, group := range r.FirewallGroups() {
		d := admin.RouterFirewall{
			ID: group.ID, Name: group.Name, Status: group.Status(), IngressRules: enabled(group.Ingress), EgressRules: enabled(group.Egress),
		}
		if state == admin.RouterFailed || state == admin.RouterRefused {
			d.Status = model.FirewallError
		}
		for _, port := range r.Interfaces {
			if port.Firewall != nil && port.Firewall.ID == group.ID {
				d.Interfaces = append(d.Interfaces, port.ID)
			}
		}
		described = append(described, d)
	}
	return described
}
