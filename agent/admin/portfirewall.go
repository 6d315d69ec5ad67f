package admin

import "shunt/agent/model"

// PortFirewall is the firewall group that filters a VM's port.
type PortFirewall struct {
	Group  model.FirewallGroupID `json:"id"`
	Name   model.Name            `json:"name,omitempty"`
	Status model.FirewallStatus  `json:"status"`
	// NotOpening says why connections that the port allows may have to earn leases, on a node where others open.
	NotOpening string `json:"not_opening,omitempty"`
}
