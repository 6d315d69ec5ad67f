package l2

import (
	"context"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/set"
)

// DryRun says what an agent would make of the node. It is the agent's own first pass, with nothing committed. read
// answers for the plugged ports in one update.
func DryRun(ctx context.Context, options Options, read func(context.Context, []model.PortID) (model.SwitchUpdate, error)) (result admin.SwitchDryRun, _ error) {
	a := newAgent(options, nil, true)
	defer a.node.DB.Close()
	if err := a.node.ReadDB(ctx); err != nil {
		return result, err
	}
	ids := set.Sorted(a.state.Ports)
	update, err := read(ctx, ids)
	if err != nil {
		return result, err
	}
	a.state.Accept(update)
	if _, err := a.pass(ctx); err != nil {
		return result, err
	}
	a.describePorts()
	accelerations, limits := a.fast.DryRun(ctx)
	result.Changes, result.Limits = a.node.Changes(), limits
	result.ForwardingKnown = len(options.Switch.Tunnels.Types) == 0 || update.TunnelsSynced
	for _, id := range ids {
		p := a.plan.Port(id)
		var port admin.PortDryRun
		port.Port, _ = portStatus(p)
		port.TakeNames(a.state.Names)
		if p.IsWired() {
			port.Filtered, port.Segment, port.Acceleration = p.Wired.Filtered(), p.Wired.Segment, accelerations[id]
		}
		result.Ports = append(result.Ports, port)
	}
	return result, nil
}
