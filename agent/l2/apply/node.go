// Package apply observes the L2 agent's node, and writes the difference between it and the plan. Every write is a
// Diff. A dry run makes the same pass, and lists each Diff instead of committing it.
package apply

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"shunt/agent/l2/plan"
	"shunt/agent/l2/state"
	"shunt/agent/l2/zones"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/set"
)

// ErrNoBridge matches the error for a physical bridge that the operator has not created.
var ErrNoBridge = errors.New("does not exist")

// Node applies one plan. It belongs to one goroutine.
type Node struct {
	Switch
	plan     *plan.Plan
	appliers []Applier

	integration *bridge
	outer       []*bridge
	// gone is closed when ovs-vswitchd exits, and nil while there is none to watch.
	gone <-chan struct{}
	// flusher is nil without a firewall.
	flusher *zones.Flusher
	// untagged has the ports whose tags may be wrong.
	untagged set.Of[model.PortID]
	// started says that a pass has been written, and synced that one has begun with every port known.
	started, synced bool
	driftDue        bool
	// failures has the pass's errors that have not ended it.
	failures error

	dry     bool
	changes []model.Change
}

// New returns an applier that has not touched the node yet. If dry is set, it never does.
func New(s *state.State, p *plan.Plan, extensions []plan.Extension, dry bool, log *slog.Logger) *Node {
	settings := s.Settings.OVS
	n := &Node{Switch: Switch{State: s, DB: ovs.NewDB(settings), Switchd: ovs.NewSwitchd(settings), Log: log}, plan: p, dry: dry}
	if dry {
		n.DB = ovs.NewReader(settings)
	}
	for _, extension := range extensions {
		if applier, ok := extension.(Applier); ok {
			n.appliers = append(n.appliers, applier)
		}
	}
	integration, outer := p.Bridges()
	n.integration = &bridge{Bridge: integration, stale: true}
	for _, b := range outer {
		n.outer = append(n.outer, &bridge{Bridge: b, stale: true})
	}
	if s.Settings.HasFirewall() {
		n.flusher = zones.NewFlusher(n.Switchd.Conntrack(integration.Name, settings.Datapath))
	}
	return n
}

// Changes returns what a dry run would have written.
func (n *Node) Changes() []model.Change { return n.changes }

// run commits a Diff, or in a dry run lists it.
func (n *Node) run(ctx context.Context, diff Diff) (err error) {
	switch {
	case n.dry && diff.Changes != nil:
		var changes []model.Change
		changes, err = diff.Changes(ctx)
		n.changes = append(n.changes, changes...)
	case !n.dry && diff.Commit != nil:
		err = diff.Commit(ctx)
	}
	if diff.Optional {
		n.failures, err = errors.Join(n.failures, err), nil
	}
	return err
}

func (n *Node) runStage(ctx context.Context, stage Stage) error {
	for _, applier := range n.appliers {
		if n.State.Synced {
			if err := n.run(ctx, applier.Diff(n.Switch, stage)); err != nil {
				return err
			}
		}
	}
	return nil
}

// ReadDB connects to OVSDB, and takes what has changed there into the state.
func (n *Node) ReadDB(ctx context.Context) error {
	if err := n.DB.Connect(ctx); err != nil {
		return err
	}
	n.readChanges()
	return nil
}

func (n *Node) readChanges() {
	changes := n.DB.TakeChanges()
	if changes.Reconnected {
		n.invalidate()
	}
	if changes.Config {
		n.State.SeeConfig(n.DB.System(), n.DB.Bridges())
	}
	for name := range changes.Interfaces {
		iface, _ := n.DB.Interface(name)
		n.untagged.Add(n.State.Interfaces[name].PortID(), iface.PortID())
		n.State.SeeInterface(name, iface)
	}
	n.State.SeeAttached(changes.Attached...)
}

// Observe begins a pass. It makes the bridges exist, and reads whatever is not known.
func (n *Node) Observe(ctx context.Context) (err error) {
	n.failures = nil
	if err := n.ReadDB(ctx); err != nil {
		return err
	}
	if n.gone == nil && !n.dry {
		if n.gone, err = n.Switchd.Watch(ctx); err != nil {
			return err
		}
	}
	if err := n.missingBridges(); err != nil && !n.started {
		return err
	}
	if n.State.Synced && !n.synced {
		n.synced = true
		n.restoreHolders()
		n.invalidate()
	}
	rows := n.plan.BridgeRows()
	txn := n.DB.Diff(n.State.Interfaces, rows)
	if !txn.Empty() {
		n.invalidate()
	}
	if err := n.makeDevices(ctx, "set up the bridges", rows, txn); err != nil {
		return err
	}
	if err := n.dumpBridges(ctx); err != nil || !n.synced {
		return err
	}
	for _, applier := range n.appliers {
		if err := applier.Observe(ctx, n.Switch, n.driftDue || n.integration.stale); err != nil {
			return err
		}
	}
	n.driftDue = false
	return nil
}

func (n *Node) missingBridges() (err error) {
	for _, b := range n.outer {
		if n.plan.Missing(b.Bridge) {
			err = errors.Join(err, fmt.Errorf("bridge %s of physical network %s %w; create it or correct bridge_mappings",
				b.Name, b.PhysicalNetwork, ErrNoBridge))
		}
	}
	return err
}

// makeDevices runs the transaction for rows, and has the state show the numbers that their ports have got.
func (n *Node) makeDevices(ctx context.Context, purpose string, rows vswitch.Rows, txn *ovs.Txn) error {
	if txn.Empty() {
		return nil
	}
	if err := n.run(ctx, n.Transaction(purpose, txn)); err != nil {
		return err
	}
	if n.dry {
		n.State.Assume(rows)
	} else {
		n.readChanges()
	}
	return nil
}

// WriteDevices writes the plan's first phase, and returns the devices that now exist. The pass goes on without the
// others, so that no revocation waits for them.
func (n *Node) WriteDevices(ctx context.Context, planned []*plan.Devices) (written []*plan.Devices, err error) {
	for _, devices := range planned {
		if err := n.makeDevices(ctx, devices.Purpose, devices.Rows, n.DB.Diff(n.State.Interfaces, devices.Rows)); err != nil {
			n.failures = errors.Join(n.failures, err)
			continue
		}
		n.plan.Written(devices)
		written = append(written, devices)
	}
	return written, n.runStage(ctx, Devices)
}

// Result says how far the write of the second phase has got.
type Result struct {
	// Written says that the integration bridge is as planned, which a failure on another bridge does not prevent.
	Written bool
	// FlowsChanged says that some bridge has other flows than before.
	FlowsChanged bool
}

// WriteFlows writes the plan's second phase, in an order in which no step lets a packet into the wrong network: a port
// gets its rules and its tag before the flows that admit it, and loses those flows before its tag. What it cannot
// write is left for the next pass. It returns the failures of the whole pass.
func (n *Node) WriteFlows(ctx context.Context, update plan.Update) (result Result, _ error) {
	n.untagged.AddAll(update.Ports)
	n.noteHolders(update)
	wired, dead := n.plan.Tags(n.untagged)
	// A local VLAN is given out again only when neither flows nor connections are left in it.
	var leftovers error
	for _, step := range []func() error{
		func() error { return n.run(ctx, Diff{Commit: n.flusher.FlushTaken, Optional: true}) },
		func() error {
			for _, b := range n.outer {
				leftovers = errors.Join(leftovers, n.writeBridge(ctx, b, &result))
			}
			return nil
		},
		func() error { return n.runStage(ctx, BeforeFlows) },
		func() error {
			txn := n.DB.Diff(n.State.Interfaces, wired)
			n.flusher.Record(txn, n.State.Bridges[n.integration.Name])
			return n.run(ctx, n.Transaction("put ports in their local VLANs", txn))
		},
		func() error { return n.writeBridge(ctx, n.integration, &result) },
		func() error { return n.writeRows(ctx, "put ports in the dead VLAN", dead) },
		func() error { return n.writeRows(ctx, "connect the patch ports", n.connectedPatches()) },
		func() error {
			leftovers = errors.Join(leftovers, n.run(ctx, Diff{Commit: n.flusher.FlushReleased}))
			return n.runStage(ctx, AfterFlows)
		},
	} {
		if err := step(); err != nil {
			return result, err
		}
	}
	if leftovers == nil {
		n.plan.RecycleVLANs()
	}
	n.untagged, n.started, result.Written = nil, true, true
	return result, errors.Join(leftovers, n.missingBridges(), n.failures)
}

func (n *Node) writeRows(ctx context.Context, purpose string, rows vswitch.Rows) error {
	return n.run(ctx, n.Transaction(purpose, n.DB.Diff(n.State.Interfaces, rows)))
}

func (n *Node) connectedPatches() (rows vswitch.Rows) {
	for _, b := range n.outer {
		if b.current() && n.integration.current() {
			rows.Ports = append(rows.Ports, n.plan.ConnectedPatches(b.Bridge)...)
		}
	}
	return rows
}

// Holds reports whether a wired port waits for a bridge or a flush that has failed.
func (n *Node) Holds(p plan.Outcome) bool {
	behind := func(b *bridge) bool { return b.Bridge == p.Bridge && !b.current() }
	return p.IsWired() && (slices.ContainsFunc(n.outer, behind) || n.flusher.Owes(p.Wired.VLAN, p.Wired.IPs))
}

// Gone is closed when ovs-vswitchd exits. The caller then calls LostSwitchd.
func (n *Node) Gone() <-chan struct{} { return n.gone }

// LostSwitchd has the flows written again when ovs-vswitchd is back.
func (n *Node) LostSwitchd() {
	n.gone = nil
	n.invalidate()
}
