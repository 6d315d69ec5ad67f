package l2

import (
	"context"
	"maps"
	"slices"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/ovs"
)

// Preview says what an agent would make of the node. It is the agent's own first pass, run against a rehearsal of
// OVSDB and without its writes of flows, conntrack and maps. read answers for the plugged ports in one update.
func Preview(ctx context.Context, options Options, read func(context.Context, []model.PortID) (model.SwitchUpdate, error)) (admin.SwitchPreview, error) {
	var preview admin.SwitchPreview
	a := New(options, nil)
	a.db = ovs.NewRehearsal(a.settings.OVS)
	a.flusher = nil // No port waits for a flush that is never made.
	a.fast = a.newFastPath()
	defer a.db.Close()
	if err := a.db.Connect(ctx); err != nil {
		return preview, err
	}
	dumps, err := a.dumpFlows(ctx)
	if err != nil {
		return preview, err
	}
	a.absorb(a.db.TakeChanges())
	if err := a.ensureBridges(ctx); err != nil {
		return preview, err
	}
	ids := slices.Sorted(maps.Keys(a.ports))
	update, err := read(ctx, ids)
	if err != nil {
		return preview, err
	}
	a.tunnels.inherited = !update.TunnelsSynced
	a.accept(update)
	for _, step := range []func(context.Context) error{a.trunks.preview, a.plan, a.qos.writeRows, a.tagWiredPorts, a.tagDeadPorts} {
		if err := step(ctx); err != nil {
			return preview, err
		}
	}
	flowChanges, err := a.previewFlows(ctx, dumps)
	if err != nil {
		return preview, err
	}
	if err := a.connectPatches(ctx); err != nil {
		return preview, err
	}
	preview.Changes = slices.Concat(a.db.Rehearsed(), flowChanges, a.previewHybrid())
	preview.ForwardingKnown = a.tunnel == nil || a.desired.tunnelsSynced

	a.describePorts()
	accelerations, limits := a.fast.DryRun()
	preview.Limits = limits
	for _, id := range ids {
		preview.Ports = append(preview.Ports, a.previewPort(a.ports[id], accelerations[id]))
	}
	return preview, nil
}

// dumpFlows returns the flows of the bridges that exist.
func (a *Agent) dumpFlows(ctx context.Context) (_ map[*bridge]string, err error) {
	dumps := map[*bridge]string{}
	for _, b := range a.presentBridges() {
		if _, exists := a.db.Bridge(b.name); exists {
			if dumps[b], err = a.switchd.DumpFlows(ctx, b.name); err != nil {
				return nil, err
			}
		}
	}
	return dumps, nil
}

// previewFlows stands in for writeBridge.
func (a *Agent) previewFlows(ctx context.Context, dumps map[*bridge]string) ([]model.Change, error) {
	var all []model.Change
	for _, b := range a.presentBridges() {
		kept := func(group ovs.FlowGroup) bool { return a.keeps(b, group) }
		changes, err := ovs.DiffFlows(ctx, b.name, dumps[b], kept, b.table.Entries())
		if err != nil {
			return nil, err
		}
		all, b.stale = append(all, changes...), false
	}
	return all, nil
}

func (a *Agent) previewPort(p *port, acceleration admin.Acceleration) admin.PortPreview {
	a.reportPort(p)
	preview := admin.PortPreview{Port: a.board.ports[p.id]}
	if p.network != nil {
		preview.Filtered = p.wired.Filtered()
		preview.Segment, preview.Acceleration = p.network.Segment, acceleration
	}
	return preview
}
