package fwaas

import (
	"context"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/rpc"
)

// The plugin listens on PluginTopic, and casts to every agent on AgentTopic.
const (
	PluginTopic = "q-firewall-plugin"
	AgentTopic  = "firewall_agent"
)

// The methods that the plugin casts. The arguments of each are a Cast.
const (
	CreateMethod = "create_firewall_group"
	UpdateMethod = "update_firewall_group"
	DeleteMethod = "delete_firewall_group"
)

// Cast is the arguments of a cast.
type Cast struct {
	Group Group `json:"firewall_group"`
}

// Plugin makes the calls of the agent on Host.
type Plugin struct {
	Client *rpc.Client
	Host   string
}

func (p Plugin) request(method string, args map[string]any) oslo.Request {
	args["host"] = p.Host
	return oslo.Request{Topic: PluginTopic, Method: method, Version: "1.0", Args: args}
}

// Groups fetches the groups of every project, since the agents call as an administrator.
func (p Plugin) Groups(ctx context.Context) ([]Group, error) {
	return rpc.CallForList[Group](ctx, p.Client, p.request("get_firewall_groups_for_project", map[string]any{}))
}

// GroupOf fetches a port's group, which is nil if it has none.
func (p Plugin) GroupOf(ctx context.Context, port model.PortID) (group *Group, err error) {
	err = p.Client.Call(ctx, p.request("get_firewall_group_for_port", map[string]any{"port_id": port}), &group)
	return group, err
}

// SetStatus reports a group's status.
func (p Plugin) SetStatus(ctx context.Context, id model.FirewallGroupID, status model.FirewallStatus) error {
	return p.Client.Call(ctx, p.request("set_firewall_group_status", map[string]any{"fwg_id": id, "status": status}), nil)
}

// Deleted reports that a group whose deletion is pending is gone from the node.
func (p Plugin) Deleted(ctx context.Context, id model.FirewallGroupID) error {
	return p.Client.Call(ctx, p.request("firewall_group_deleted", map[string]any{"fwg_id": id}), nil)
}
