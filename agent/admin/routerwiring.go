package admin

import "shunt/agent/model"

// TopicRouterWiring is offered by the L3 agent.
const TopicRouterWiring Topic = "router-wiring"

// RouterWiring is what the L3 agent has compiled its rules from. Like Wiring, it is no public interface.
type RouterWiring struct {
	// Firewalls has the filtered devices of each namespace, by its name.
	Firewalls map[string][]FilteredDevice
}

// FilteredDevice is a router's device that has a firewall group.
type FilteredDevice struct {
	Name  string
	Group *model.FirewallGroup
	// Across, if set, is the only device whose traffic with this one is filtered.
	Across string
}
