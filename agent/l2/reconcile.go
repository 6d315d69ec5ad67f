package l2

import (
	"context"
	"errors"
	"maps"
	"slices"
)

// reconcile makes one pass over what is dirty. What it cannot write stays dirty. written says that the integration
// bridge is as planned, which a failure on another bridge does not prevent.
func (a *Agent) reconcile(ctx context.Context) (written bool, err error) {
	if err := a.observe(ctx); err != nil {
		return false, err
	}
	a.working = a.hasWork()
	a.metrics.SetQueueDepth(a.queueDepth())
	// Before the source has answered for every port, what is missing from the desired state means nothing.
	if a.desired.synced {
		a.trunks.reconcile(ctx)
		if err := a.plan(ctx); err != nil {
			return false, err
		}
	}
	if a.integration.stale && a.desired.synced {
		// Flows that are not ours may have allowed anything.
		for _, p := range a.ports {
			a.revoke(p)
		}
		a.fast.BridgesChanged()
	}
	a.fast.Suspend(slices.Collect(maps.Keys(a.revocations.staged))...)
	return a.write(ctx)
}

// observe connects to OVS, makes the bridges exist, and takes in what has changed there.
func (a *Agent) observe(ctx context.Context) error {
	if err := a.db.Connect(ctx); err != nil {
		return err
	}
	a.absorb(a.db.TakeChanges())
	if a.switchdGone == nil {
		gone, err := a.switchd.Watch(ctx)
		if err != nil {
			return err
		}
		a.switchdGone = gone
	}
	if err := a.ensureBridges(ctx); err != nil {
		return err
	}
	a.absorb(a.db.TakeChanges())
	return a.surveyBridges(ctx)
}

// plan compiles what is dirty into the bridges' tables. All it changes in OVS is tunnel ports, whose numbers the
// flows need.
func (a *Agent) plan(ctx context.Context) error {
	if err := a.surveyHybrid(ctx); err != nil {
		return err
	}
	a.placePorts()
	a.compileHybrid()
	a.qos.plan()
	a.compilePorts()
	if err := a.syncTunnels(ctx); err != nil {
		return err
	}
	for n := range a.dirty.networks {
		a.compileNetwork(n)
	}
	a.dirty.networks = nil
	return nil
}

// write brings OVS into line with the plan, in an order in which no step lets a packet into the wrong network: a port
// gets its rules and its tag before the flows that admit it, and loses those flows before its tag.
func (a *Agent) write(ctx context.Context) (written bool, err error) {
	takenErr := a.flusher.FlushTaken(ctx) // A failure holds up only the reports of the ports concerned.
	var outerErr error
	for _, b := range a.outer {
		outerErr = errors.Join(outerErr, a.writeBridge(ctx, b))
	}
	if err := a.writeHybrid(ctx); err != nil {
		return false, err
	}
	a.qos.write(ctx)
	if err := a.tagWiredPorts(ctx); err != nil {
		return false, err
	}
	if err := a.writeBridge(ctx, a.integration); err != nil {
		return false, err
	}
	a.qos.sweep(ctx)
	if err := a.tagDeadPorts(ctx); err != nil {
		return false, err
	}
	if err := a.connectPatches(ctx); err != nil {
		return false, err
	}
	releasedErr := a.flusher.FlushReleased(ctx)
	if err := a.reviewHybrid(); err != nil {
		return false, err
	}
	a.revocations.written()
	if outerErr == nil && releasedErr == nil {
		a.vlans.recycle()
	}
	return true, errors.Join(outerErr, takenErr, releasedErr, a.missingBridges(), a.qos.err(), a.trunks.err)
}
