package apply

import (
	"cmp"
	"context"
	"fmt"
	"maps"

	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/set"
	"shunt/flows"
)

// Meters keeps one extension's meters on the integration bridge.
type Meters struct {
	// Owns says which numbers are the extension's.
	Owns func(flows.MeterID) bool

	// have is what the bridge has of those, or nil with the reason in unread.
	have   map[flows.MeterID]vswitch.Meter
	unread error
}

// Observe reads the meters, which change without an event.
func (m *Meters) Observe(ctx context.Context, sw Switch, again bool) {
	bridge := sw.State.Settings.OVS.IntegrationBridge
	if _, exists := sw.DB.Bridge(bridge); exists && (again || m.have == nil) {
		m.have, m.unread = sw.Switchd.Meters(ctx, bridge)
		maps.DeleteFunc(m.have, func(id flows.MeterID, _ vswitch.Meter) bool { return !m.Owns(id) })
	}
}

// Diff is Set and DeleteOthers, each at its stage.
func (m *Meters) Diff(sw Switch, stage Stage, wanted map[flows.MeterID]vswitch.PortMeter, lacking *set.Of[flows.MeterID]) Diff {
	switch stage {
	case Devices:
		return m.Set(sw, wanted, lacking)
	case AfterFlows:
		return m.DeleteOthers(sw, wanted)
	default:
		return Diff{}
	}
}

// Set adds and alters meters, before flows name them. Its commit sets lacking to those that it could not add.
func (m *Meters) Set(sw Switch, wanted map[flows.MeterID]vswitch.PortMeter, lacking *set.Of[flows.MeterID]) Diff {
	if m.unread != nil {
		return Diff{Optional: true, Commit: func(context.Context) error { return m.unread }}
	}
	bridge := sw.State.Settings.OVS.IntegrationBridge
	var due []ovs.MeterChange
	var changes []model.Change
	for _, id := range set.Sorted(wanted) {
		have, exists := m.have[id]
		if want := wanted[id].Meter; have != want {
			change := model.Change{Place: bridge, Action: model.Add, Kind: "meter", Text: fmt.Sprintf("meter=%d %s rate=%d burst=%d", id, want.Unit(), want.Rate, want.Burst)}
			command := ovs.AddMeter
			if exists {
				change.Action, command = model.Alter, ovs.AlterMeter
			}
			due, changes = append(due, ovs.MeterChange{Command: command, ID: id, Meter: want}), append(changes, change)
		}
	}
	return Diff{Optional: true, Changes: Known(changes), Commit: func(ctx context.Context) (first error) {
		*lacking = nil
		refused, err := m.change(ctx, sw, due)
		for _, change := range due {
			if err := cmp.Or(err, refused[change.ID]); err != nil {
				first = cmp.Or(first, fmt.Errorf("limit the rate of port %s: %w", wanted[change.ID].Port, err))
				lacking.Put(change.ID, change.Command == ovs.AddMeter)
			}
		}
		return first
	}}
}

// change notes the changes that the bridge has made. If that is not known, the next pass reads the meters again.
func (m *Meters) change(ctx context.Context, sw Switch, changes []ovs.MeterChange) (refused map[flows.MeterID]error, err error) {
	if refused, err = sw.Switchd.ChangeMeters(ctx, sw.State.Settings.OVS.IntegrationBridge, changes); err != nil {
		m.have = nil
		return nil, err
	}
	for _, change := range changes {
		if refused[change.ID] == nil {
			set.Store(m.have, change.ID, change.Meter, change.Command != ovs.DeleteMeter)
		}
	}
	return refused, nil
}

// DeleteOthers deletes the meters that are not wanted, once no flow uses them.
func (m *Meters) DeleteOthers(sw Switch, wanted map[flows.MeterID]vswitch.PortMeter) Diff {
	bridge := sw.State.Settings.OVS.IntegrationBridge
	var unwanted []ovs.MeterChange
	var changes []model.Change
	for _, id := range set.Sorted(m.have) {
		if _, kept := wanted[id]; !kept {
			unwanted = append(unwanted, ovs.MeterChange{Command: ovs.DeleteMeter, ID: id})
			changes = append(changes, model.Change{Place: bridge, Action: model.Remove, Kind: "meter", Text: fmt.Sprint("meter=", id)})
		}
	}
	return Diff{Optional: true, Changes: Known(changes), Commit: func(ctx context.Context) error {
		refused, err := m.change(ctx, sw, unwanted)
		for _, refusal := range refused {
			err = cmp.Or(err, refusal)
		}
		return err
	}}
}
