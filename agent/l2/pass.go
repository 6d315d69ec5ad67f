package l2

import (
	"context"
	"log/slog"
	"time"

	"shunt/agent/fastpath"
	"shunt/agent/l2/plan"
	"shunt/agent/model"
	"shunt/agent/set"
)

// pass observes, plans, suspends and applies. It is all of a dry run, and all that the loop writes to Open vSwitch.
// written says that the integration bridge is as planned.
func (a *Agent) pass(ctx context.Context) (written bool, err error) {
	err = a.node.Observe(ctx)
	a.takeChanges()
	if err != nil {
		return false, err
	}
	anyStale, integrationStale := a.node.Stale()
	a.working = a.plan.Pending() || a.state.Synced && anyStale
	a.metrics.SetQueueDepth(a.reports.behind(a.barriers.all()))
	if anyStale {
		a.status.markBusy()
	}

	made, err := a.node.WriteDevices(ctx, a.plan.Devices(time.Now()))
	a.reports.noteDevices(made)
	if err != nil {
		return false, err
	}
	update := a.plan.Flows()
	if integrationStale && a.state.Synced {
		// Flows that are not ours may have allowed anything.
		update.Narrowed.Add(set.Sorted(a.state.Ports)...)
		a.fast.BridgesChanged()
	}
	a.takeUpdate(ctx, update)
	a.describePorts()
	a.fast.Suspend(set.Sorted(a.barriers.staged)...)

	result, err := a.node.WriteFlows(ctx, update)
	a.barriers.wrote(result, func(id model.PortID) bool { return a.node.Holds(a.plan.Port(id)) })
	return result.Written, err
}

// takeChanges passes on what has changed in the state.
func (a *Agent) takeChanges() {
	changes := a.state.TakeChanges()
	a.plan.Note(changes)
	a.reports.noteChanges(changes)
	for id := range changes.AddressSets {
		a.fast.SetAddressSet(id, a.plan.OpeningMembers(id))
	}
	for name := range changes.Interfaces {
		if a.state.Interfaces[name].Bridge != a.state.Settings.OVS.IntegrationBridge {
			a.fast.BridgesChanged()
		}
	}
}

// takeUpdate passes on what has changed in the plan.
func (a *Agent) takeUpdate(ctx context.Context, update plan.Update) {
	for _, note := range update.Notes {
		if note.Level >= slog.LevelError {
			note.Attrs = append(note.Attrs, a.requests.unwritten.Attr())
		}
		a.log.LogAttrs(ctx, note.Level, note.Message, note.Attrs...)
	}
	if len(update.Narrowed) > 0 {
		a.status.markBusy()
	}
	a.barriers.staged.AddAll(update.Narrowed)
	a.reports.noteUpdate(update)
	for id := range update.Networks {
		var network fastpath.Network
		for _, segment := range a.plan.Segments(id) {
			network.Segments, network.VLAN, network.Remotes = append(network.Segments, segment.Segment), segment.VLAN, segment.Remotes
		}
		a.fast.SetNetwork(id, network)
	}
	for tunnel, present := range update.Tunnels {
		a.fast.SetTunnel(tunnel, present)
	}
	a.fast.SetDVRMACs(a.state.DVRMACs)
}

// describePorts hands the fast path the ports that may have changed. It comes before they are reported.
func (a *Agent) describePorts() {
	for id := range a.reports.due {
		var described fastpath.Port
		if p := a.plan.Port(id); a.plan.Compiled(id) && p.IsWired() {
			described = fastpath.Port{
				Port: p.Wired.Port, Device: p.Device, Trunk: p.Trunk, Verdict: p.Verdict,
				Zone: p.Zone, HasPaths: p.Uniform, Rules: p.Rules, Revoking: a.barriers.has(id),
			}
		}
		a.fast.SetPort(id, described)
	}
}
