package admin

import "shunt/agent/model"

// SwitchDryRun is what the L2 agent would make of the node if it started now.
type SwitchDryRun struct {
	Ports []PortDryRun
	// Limits are as in FastPath.
	Limits  []string
	Changes []model.Change
	// ForwardingKnown says that the source has named the tunnel peers and remote ports. If it has not, Changes
	// leaves out what depends on them.
	ForwardingKnown bool
}

// PortDryRun is a plugged port as status would show it, with acceleration on.
type PortDryRun struct {
	Port
	// Segment is zero unless the port would be wired.
	Segment model.Segment
	// Filtered says that security groups apply to the port.
	Filtered bool
}

// RoutingDryRun is what the L3 agent would make of the node if it started now.
type RoutingDryRun struct {
	// Routers are as status would show them, with acceleration on.
	Routers []Router
	Changes []model.Change
}
