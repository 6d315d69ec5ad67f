package admin

import "shunt/agent/model"

// RouterFirewall is a firewall group on a router.
type RouterFirewall struct {
	ID   model.FirewallGroupID `json:"id"`
	Name model.Name            `json:"name,omitempty"`
	// Status is what the group amounts to on this router and node.
	Status     model.FirewallStatus `json:"status"`
	Interfaces []model.PortID       `json:"interfaces"`
	// IngressRules and EgressRules count those that are enabled.
	IngressRules int `json:"ingress_rules"`
	EgressRules  int `json:"egress_rules"`
}
