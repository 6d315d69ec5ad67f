// Package applier writes the meters and the OVSDB rows that package qos has planned. A limit that cannot be set is
// reported and tried again, but keeps no port from being wired.
package applier

import (
	"cmp"
	"context"
	"fmt"

	"shunt/agent/l2/apply"
	"shunt/agent/l2/ext/qos"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/set"
	"shunt/flows"
)

// Extension is the qos extension with its applier.
type Extension struct {
	*qos.Extension
	// meters is what the integration bridge has, or nil with the reason in unread.
	meters map[flows.MeterID]vswitch.Meter
	unread error
}

// New returns the extension.
func New() *Extension { return &Extension{Extension: qos.New()} }

// Observe reads the meters, which change without an event.
func (e *Extension) Observe(ctx context.Context, sw apply.Switch, again bool) error {
	bridge := sw.State.Settings.OVS.IntegrationBridge
	if _, exists := sw.DB.Bridge(bridge); exists && (again || e.meters == nil) {
		e.meters, e.unread = sw.Switchd.Meters(ctx, bridge)
	}
	return nil
}

// Diff sets the limits before the flows are written, so that a new port is never without them. It deletes meters
// afterwards, when no flow uses them.
func (e *Extension) Diff(sw apply.Switch, stage apply.Stage) apply.Diff {
	var diff apply.Diff
	switch stage {
	case apply.Devices:
		diff = e.setMeters(sw)
	case apply.BeforeFlows:
		diff = e.setRows(sw)
	case apply.AfterFlows:
		diff = e.deleteMeters(sw)
	}
	diff.Optional = true
	return diff
}

func (e *Extension) setRows(sw apply.Switch) apply.Diff {
	if !e.RowsDue {
		return apply.Diff{}
	}
	var txn ovs.Txn
	ports, uplinks := e.Bandwidth(sw.State)
	txn.EnsureBandwidth(sw.DB, ports, uplinks)
	diff := sw.Transaction("set the ports' rate limits", &txn)
	e.RowsDue = !txn.Empty() // Its commit leads to another pass, which finds nothing more to do.
	return diff
}

func (e *Extension) setMeters(sw apply.Switch) apply.Diff {
	if e.unread != nil {
		return apply.Diff{Commit: func(context.Context) error { return e.unread }}
	}
	bridge := sw.State.Settings.OVS.IntegrationBridge
	var due []flows.MeterID
	var changes []model.Change
	for _, id := range set.Sorted(e.Meters) {
		have, exists := e.meters[id]
		if want := e.Meters[id].Meter; have != want {
			change := model.Change{Place: bridge, Action: model.Add, Kind: "meter", Text: fmt.Sprintf("meter=%d %s rate=%d burst=%d", id, want.Unit(), want.Rate, want.Burst)}
			if exists {
				change.Action = model.Alter
			}
			due, changes = append(due, id), append(changes, change)
		}
	}
	return apply.Diff{Changes: apply.Known(changes), Commit: func(ctx context.Context) (first error) {
		e.Lacking = nil
		for _, id := range due {
			want := e.Meters[id]
			_, exists := e.meters[id]
			if err := sw.Switchd.SetMeter(ctx, bridge, id, want.Meter, exists); err != nil {
				first = cmp.Or(first, fmt.Errorf("limit the rate of port %s: %w", want.Port, err))
				e.Lacking.Put(id, !exists)
				continue
			}
			e.meters[id] = want.Meter
		}
		return first
	}}
}

func (e *Extension) deleteMeters(sw apply.Switch) apply.Diff {
	bridge := sw.State.Settings.OVS.IntegrationBridge
	var unwanted []flows.MeterID
	var changes []model.Change
	for _, id := range set.Sorted(e.meters) {
		if _, wanted := e.Meters[id]; !wanted {
			unwanted = append(unwanted, id)
			changes = append(changes, model.Change{Place: bridge, Action: model.Remove, Kind: "meter", Text: fmt.Sprint("meter=", id)})
		}
	}
	return apply.Diff{Changes: apply.Known(changes), Commit: func(ctx context.Context) error {
		for _, id := range unwanted {
			if err := sw.Switchd.DeleteMeter(ctx, bridge, id); err != nil {
				return err
			}
			delete(e.meters, id)
		}
		return nil
	}}
}
