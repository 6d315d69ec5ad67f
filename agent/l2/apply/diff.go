package apply

import (
	"context"
	"fmt"
	"log/slog"

	"shunt/agent/l2/state"
	"shunt/agent/model"
	"shunt/agent/ovs"
)

// Diff is the difference between one part of the plan and the node. The zero Diff is none.
type Diff struct {
	// Changes says in words what Commit would do. Only a dry run asks, and it never commits.
	Changes func(context.Context) ([]model.Change, error)
	Commit  func(context.Context) error
	// Optional says that the pass goes on if Commit fails. The failure is reported, and leads to another pass.
	Optional bool
}

// Known returns the Changes of a Diff that knows them already.
func Known(changes []model.Change) func(context.Context) ([]model.Change, error) {
	return func(context.Context) ([]model.Change, error) { return changes, nil }
}

// Applier is an extension that keeps something on the node besides flows and ports. It is called only once the source
// has answered for every port.
type Applier interface {
	// Observe reads that part of the node before a pass, unless it knows it. again says that it may have drifted.
	Observe(ctx context.Context, sw Switch, again bool) error
	// Diff returns what is to be written at one stage of each pass.
	Diff(Switch, Stage) Diff
}

// Stage is a point in a pass.
type Stage uint8

// The stages, in their order.
const (
	// Devices lies between the plan's two phases, and is for what flows have to name.
	Devices Stage = iota
	// BeforeFlows and AfterFlows lie around the write of the integration bridge. The ports that change are suspended.
	BeforeFlows
	AfterFlows
)

// Switch is an applier's access to Open vSwitch.
type Switch struct {
	State   *state.State
	DB      *ovs.DB
	Switchd *ovs.Switchd
	Log     *slog.Logger
}

// Transaction returns the Diff that txn makes up for. purpose begins its error.
func (sw Switch) Transaction(purpose string, txn *ovs.Txn) Diff {
	if txn.Empty() {
		return Diff{}
	}
	return Diff{Changes: Known(txn.Changes()), Commit: func(ctx context.Context) error {
		if err := sw.DB.Apply(ctx, txn); err != nil {
			return fmt.Errorf("%s: %w", purpose, err)
		}
		return nil
	}}
}
