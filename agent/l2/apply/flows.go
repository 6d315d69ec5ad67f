package apply

import (
	"context"
	"math/rand/v2"
	"slices"

	"shunt/agent/l2/plan"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/flows"
)

// bridge is a bridge of the plan, and what is known of the flows that it holds.
type bridge struct {
	*plan.Bridge
	// cookie marks the flows of the last replacement and of the changes since. It is zero before the first.
	cookie flows.Cookie
	// written is the number of flows that have the cookie.
	written int
	// stale says that the bridge may hold anything, so that the next write replaces all flows.
	stale bool
	// found is what a stale bridge holds.
	found ovs.FlowSummary
	// inherited says that the bridge still runs on an earlier agent's flows, which nothing may disturb yet.
	inherited bool
	// keptForwarding says that the last replacement has spared an earlier agent's flows to remote ports.
	keptForwarding bool
	// err is why the bridge cannot be written in this pass.
	err error
}

// current reports whether the bridge holds what its table did at the last write.
func (b *bridge) current() bool { return !b.stale && !b.inherited }

// present returns every bridge that is not missing, the integration bridge first.
func (n *Node) present() []*bridge {
	return slices.DeleteFunc(append([]*bridge{n.integration}, n.outer...), func(b *bridge) bool { return n.plan.Missing(b.Bridge) })
}

// invalidate is the one answer to start-up, a restart of either OVS daemon and a rebuilt bridge.
func (n *Node) invalidate() {
	n.integration.stale = true
	for _, b := range n.outer {
		b.stale = true
	}
}

// Stale reports whether the next write replaces all flows of any bridge, and of the integration bridge.
func (n *Node) Stale() (anyBridge, integration bool) {
	return slices.ContainsFunc(n.present(), func(b *bridge) bool { return b.stale }), n.integration.stale
}

// Cookies returns the cookie of the agent's flows on each bridge. It is zero for one that has none yet.
func (n *Node) Cookies() map[string]flows.Cookie {
	cookies := map[string]flows.Cookie{}
	for _, b := range n.present() {
		cookies[b.Name] = b.cookie
	}
	return cookies
}

// dumpBridges reads the stale bridges. A failure on another than the integration bridge is kept in its err.
func (n *Node) dumpBridges(ctx context.Context) error {
	if err := n.dumpBridge(ctx, n.integration); err != nil {
		return err
	}
	for _, b := range n.outer {
		b.err = n.plan.PatchError(b.Bridge)
		missing := n.plan.Missing(b.Bridge)
		b.stale = b.stale || missing || b.err != nil || b.keptForwarding && !n.State.InheritedForwarding
		if !missing && b.err == nil {
			b.err = n.dumpBridge(ctx, b)
		}
	}
	return nil
}

// dumpBridge also decides which flows of an earlier agent have to stay for now.
func (n *Node) dumpBridge(ctx context.Context, b *bridge) (err error) {
	if !b.stale || !n.exists(b) {
		return nil
	}
	if err := n.run(ctx, Diff{Commit: func(ctx context.Context) error { return n.Switchd.Fence(ctx, b.Name) }}); err != nil {
		return err
	}
	if b.found, err = n.Switchd.SummarizeFlows(ctx, b.Name); err != nil {
		return err
	}
	programmed := false
	for group := range b.found.Groups {
		programmed = programmed || group.Cookie != 0 && !group.Cookie.Learned()
	}
	earlier := programmed && b.cookie == 0 && !n.State.Settings.DropFlowsOnStart
	b.inherited = earlier && !n.State.Synced
	if b.inherited {
		b.stale = false
		n.State.SeeVLANs(b.found.VLANs)
	}
	if b.Tunnel && (earlier || !programmed) {
		n.State.InheritedForwarding = earlier && !n.State.TunnelsSynced
	}
	return nil
}

// exists is false for a bridge that a dry run has not made.
func (n *Node) exists(b *bridge) bool {
	_, exists := n.DB.Bridge(b.Name)
	return exists || !n.dry
}

// writeBridge sends a bridge one bundle.
func (n *Node) writeBridge(ctx context.Context, b *bridge, result *Result) error {
	switch {
	case n.plan.Missing(b.Bridge):
		return nil
	case b.err != nil || b.inherited:
		return b.err
	}
	bundle := ovs.Bundle{Purge: b.Purge, Diff: b.Table.TakeDiff(), Cookie: b.cookie}
	if b.stale {
		bundle.Diff, bundle.Cookie = flows.Diff{Add: b.Table.Entries()}, newCookie()
		for group := range b.found.Groups {
			if !n.keeps(b, group) {
				bundle.Purge = append(bundle.Purge, group.Selector())
			}
		}
	}
	err := n.run(ctx, Diff{
		Changes: func(ctx context.Context) ([]model.Change, error) { return n.flowChanges(ctx, b) },
		Commit:  func(ctx context.Context) error { return n.Switchd.WriteFlows(ctx, b.Name, bundle) },
	})
	if err != nil {
		b.stale = true // The bundle may have been committed all the same.
		return err
	}
	result.FlowsChanged = result.FlowsChanged || len(bundle.Purge)+len(bundle.Delete)+len(bundle.Add) > 0
	if b.stale {
		b.keptForwarding = b.Tunnel && n.State.InheritedForwarding
		n.Log.Info("replaced a bridge's flows", "bridge", b.Name, "flows", b.Table.Len())
	}
	b.cookie, b.written = bundle.Cookie, b.Table.Len()
	b.stale, b.Purge, b.found = false, nil, ovs.FlowSummary{}
	return nil
}

// flowChanges leaves out the flows that a bundle would only write again as they are.
func (n *Node) flowChanges(ctx context.Context, b *bridge) (_ []model.Change, err error) {
	var dump string
	if n.exists(b) {
		if dump, err = n.Switchd.DumpFlows(ctx, b.Name); err != nil {
			return nil, err
		}
	}
	return ovs.DiffFlows(ctx, b.Name, dump, func(group ovs.FlowGroup) bool { return n.keeps(b, group) }, b.Table.Entries())
}

// keeps reports whether flows outlive the replacement of a bridge's flows.
func (n *Node) keeps(b *bridge, group ovs.FlowGroup) bool {
	if b.cookie == 0 && n.State.Settings.DropFlowsOnStart {
		return false
	}
	return group.Cookie.Learned() || b.Tunnel && n.State.InheritedForwarding && group.Table.HoldsForwarding()
}

func newCookie() flows.Cookie {
	for {
		// OpenFlow reserves the cookie of all ones, which Int64 never yields.
		if cookie := flows.Cookie(rand.Int64()); cookie != 0 && !cookie.Learned() {
			return cookie
		}
	}
}

// CheckDrift notices flows that were deleted or overwritten, the canary among them, and has the next pass read again
// whatever else changes without an event.
func (n *Node) CheckDrift(ctx context.Context) {
	n.driftDue = true
	n.pruneHolders(ctx)
	for _, b := range n.present() {
		if !b.current() {
			b.stale = true // An inherited bridge is read again, in case it has lost its flows.
			continue
		}
		count, err := n.Switchd.CountFlows(ctx, b.Name, b.cookie)
		if (err != nil || count != b.written) && ctx.Err() == nil {
			n.Log.Warn("a bridge's flows are not as written; replacing them", "bridge", b.Name, "written", b.written, "found", count, "error", err)
			b.stale = true
		}
	}
}
