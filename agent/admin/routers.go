package admin

import "shunt/agent/model"

// RoutingStatus is the status of the L3 agent.
type RoutingStatus struct {
	Status
	Routers []Router `json:"routers"`
	// NetworkLog is nil without an extension that logs. It counts a gateway whose SNAT is logged among its ports.
	NetworkLog *NetworkLog `json:"network_log,omitempty"`
}

// RouterState says how far the agent has got with a router.
type RouterState string

// The states of a router.
const (
	// RouterWaiting has not been built yet.
	RouterWaiting RouterState = "waiting"
	// RouterRefused is invalid. Whatever the node had of it is untouched, and Router.Error says why.
	RouterRefused RouterState = "refused"
	// RouterFailed is being retried; Router.Error says why.
	RouterFailed RouterState = "failed"
	// RouterUp is built.
	RouterUp RouterState = "up"
)

// Router is one router that is scheduled to the node.
type Router struct {
	ID          model.RouterID `json:"id"`
	Name        model.Name     `json:"name,omitempty"`
	State       RouterState    `json:"state"`
	Error       string         `json:"error,omitempty"`
	Interfaces  int            `json:"interfaces"`
	Gateway     bool           `json:"gateway"`
	FloatingIPs int            `json:"floating_ips"`
	Distributed bool           `json:"distributed,omitempty"`
	// Central says that a distributed router has its SNAT namespace on this node.
	Central bool `json:"central,omitempty"`
	// HAState is empty unless the node has a part in the router's election.
	HAState        model.HAState    `json:"ha_state,omitempty"`
	FirewallGroups []RouterFirewall `json:"firewall_groups,omitempty"`
	VPNConnections []VPNConnection  `json:"vpn_connections,omitempty"`
	// Warnings name the parts of the router that were left out, each with its reason.
	Warnings []string `json:"warnings,omitempty"`
	RouterServices
	Acceleration
}

// Label returns the router's id and name.
func (r Router) Label() string { return model.Label(r.ID, r.Name) }
