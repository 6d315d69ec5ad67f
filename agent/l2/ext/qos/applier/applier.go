// Package applier writes the meters and the OVSDB rows that package qos has planned. A limit that cannot be set is
// reported and tried again, but keeps no port from being wired.
package applier

import (
	"context"

	"shunt/agent/l2/apply"
	"shunt/agent/l2/ext/qos"
	"shunt/agent/ovs"
	"shunt/flows"
)

// Extension is the qos extension with its applier.
type Extension struct {
	*qos.Extension
	meters apply.Meters
}

// New returns the extension.
func New() *Extension {
	return &Extension{qos.New(), apply.Meters{Owns: func(id flows.MeterID) bool { return !id.LimitsPunt() }}}
}

// Observe reads the meters.
func (e *Extension) Observe(ctx context.Context, sw apply.Switch, again bool) error {
	e.meters.Observe(ctx, sw, again)
	return nil
}

// Diff sets the limits before the flows are written, so that a new port is never without them. It deletes meters
// afterwards, when no flow uses them.
func (e *Extension) Diff(sw apply.Switch, stage apply.Stage) apply.Diff {
	var diff apply.Diff
	switch stage {
	case apply.Devices:
		diff = e.meters.Set(sw, e.Meters, &e.Lacking)
	case apply.BeforeFlows:
		diff = e.setRows(sw)
	case apply.AfterFlows:
		diff = e.meters.DeleteOthers(sw, e.Meters)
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
