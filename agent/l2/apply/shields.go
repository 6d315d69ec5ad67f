package apply

import (
	"context"
	"time"

	"shunt/agent/ovs"
)

// shieldTimeout keeps a hung ovs-vswitchd from holding up the agent's stop.
const shieldTimeout = 5 * time.Second

// LeaveShields writes the flows that protect ports with a firewall group while a stock agent starts. It works although
// ctx has ended, and leaves out the ports whose change that has cut short.
func (n *Node) LeaveShields(ctx context.Context) {
	bundle := ovs.Bundle{Cookie: n.integration.cookie}
	bundle.Add = n.plan.Shields(n.untagged)
	if len(bundle.Add) == 0 || bundle.Cookie == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), shieldTimeout)
	defer cancel()
	if err := n.Switchd.WriteFlows(ctx, n.integration.Name, bundle); err != nil {
		n.Log.Warn("ports with a firewall group would lose traffic while a stock agent starts", "error", err)
	}
}
