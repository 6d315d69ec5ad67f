package applier

import (
	"context"
	"fmt"

	"shunt/agent/l2/apply"
	"shunt/agent/l2/ext/hybridfw"
	"shunt/agent/model"
)

// Extension is the hybrid firewall with its applier.
type Extension struct {
	*hybridfw.Extension
	dumper Dumper
	// have is what the node holds. It is nil before the first dump and after a failed write.
	have *hybridfw.Firewall
	// committed is the Want that have stands for, if it has come from a write.
	committed *hybridfw.Firewall
}

// New returns the extension.
func New() *Extension { return &Extension{Extension: hybridfw.New(Families())} }

// Observe reads the firewall, and notices what has been done to it.
func (e *Extension) Observe(ctx context.Context, sw apply.Switch, again bool) error {
	if e.have != nil && !again {
		return nil
	}
	found, err := e.dumper.Dump(ctx, !sw.State.Settings.NoIPSets)
	switch {
	case err != nil && e.have != nil:
		// What was written is still the best guess, and OVS must not wait.
		sw.Log.Warn("cannot check the firewall for drift", "error", err)
		return nil
	case err != nil:
		return fmt.Errorf("read the firewall: %w", err)
	case e.Want == nil && e.have == nil:
		e.Inherit(found)
	case e.Want != nil && !found.Holds(e.Want):
		if e.committed == e.Want {
			sw.Log.Warn("the firewall's rules or ipsets are not as written; writing them again")
		}
		e.Drifted()
	}
	e.have, e.committed = found, nil
	return nil
}

// Diff writes rules and ipsets before the flows that admit a port, and afterwards brings connections into line.
func (e *Extension) Diff(_ apply.Switch, stage apply.Stage) apply.Diff {
	switch {
	case stage == apply.BeforeFlows && e.committed != e.Want:
		return apply.Diff{
			Changes: func(context.Context) ([]model.Change, error) { return changes(e.have, e.Want), nil },
			Commit:  e.commit,
		}
	case stage == apply.AfterFlows:
		return apply.Diff{Commit: e.review}
	default:
		return apply.Diff{}
	}
}

func (e *Extension) commit(ctx context.Context) error {
	if err := write(ctx, e.have, e.Want); err != nil {
		e.have, e.committed = nil, nil
		return fmt.Errorf("write the firewall: %w", err)
	}
	e.have, e.committed = e.Want.Written(), e.Want
	return nil
}

func (e *Extension) review(context.Context) error {
	if err := reviewConnections(e.Reviews()); err != nil {
		return err
	}
	e.Reviewed()
	return nil
}
