package l2

import (
	"context"
	"math/rand/v2"

	"shunt/agent/ovs"
	"shunt/flows"
)

// flowState is what a bridge should hold, and what is known of what it does hold.
type flowState struct {
	table flows.Table
	// purge selects flows that the table does not know of and that must go with the next write.
	purge []flows.Selector
	// cookie marks the flows of the last replacement and of the changes since. It is zero before the first.
	cookie flows.Cookie
	// written is the number of flows that have the cookie.
	written int
	// stale says that the bridge may hold anything, so that the next write replaces all flows.
	stale bool
	// survey is what a stale bridge was found to hold.
	survey ovs.FlowSummary
	// inherited says that the bridge still runs on an earlier agent's flows, which nothing may disturb yet.
	inherited bool
}

// current reports whether the bridge holds what its table did at the last write.
func (s *flowState) current() bool { return !s.stale && !s.inherited }

// invalidateBridges is the one answer to start-up, a restart of either OVS daemon and a rebuilt bridge.
func (a *Agent) invalidateBridges() {
	a.board.markBusy()
	for _, b := range a.presentBridges() {
		b.stale = true
	}
}

// surveyBridges reads the stale bridges. A failure on another than the integration bridge is kept in its err.
func (a *Agent) surveyBridges(ctx context.Context) error {
	for _, b := range a.presentBridges() {
		if !b.stale || b.err != nil {
			continue
		}
		err := a.surveyBridge(ctx, b)
		if err != nil && b == a.integration {
			return err
		}
		b.err = err
	}
	return nil
}

// surveyBridge also decides which flows of an earlier agent have to stay for now.
func (a *Agent) surveyBridge(ctx context.Context, b *bridge) error {
	if err := a.switchd.Fence(ctx, b.name); err != nil {
		return err
	}
	survey, err := a.switchd.SummarizeFlows(ctx, b.name)
	if err != nil {
		return err
	}
	programmed := false
	for group := range survey.Groups {
		programmed = programmed || group.Cookie != 0 && !group.Cookie.Learned()
	}
	earlier := programmed && b.cookie == 0 && !a.settings.DropFlowsOnStart
	b.survey, b.inherited = survey, earlier && !a.desired.synced
	if b.inherited {
		b.stale = false
		for vlan := range survey.VLANs {
			a.vlans.avoid(vlan)
		}
	}
	if b == a.tunnel && (earlier || !programmed) {
		a.tunnels.inherited = earlier && !a.desired.tunnelsSynced
		a.markNetworksOf(b)
	}
	return nil
}

// writeBridge sends a bridge one bundle.
func (a *Agent) writeBridge(ctx context.Context, b *bridge) error {
	switch {
	case b.missing:
		return nil
	case b.err != nil || b.inherited:
		return b.err
	}
	bundle := ovs.Bundle{Purge: b.purge, Diff: b.table.TakeDiff(), Cookie: b.cookie}
	if b.stale {
		bundle.Diff, bundle.Cookie = flows.Diff{Add: b.table.Entries()}, newCookie()
		for group := range b.survey.Groups {
			if !a.keeps(b, group) {
				bundle.Purge = append(bundle.Purge, group.Selector())
			}
		}
	}
	if err := a.switchd.WriteFlows(ctx, b.name, bundle); err != nil {
		b.stale = true // The bundle may have been committed all the same.
		return err
	}
	if len(bundle.Purge)+len(bundle.Delete)+len(bundle.Add) > 0 {
		a.revocations.flowsChanged()
	}
	if b.stale {
		a.log.Info("replaced a bridge's flows", "bridge", b.name, "flows", b.table.Len())
	}
	b.cookie, b.written = bundle.Cookie, b.table.Len()
	b.stale, b.purge, b.survey = false, nil, ovs.FlowSummary{}
	return nil
}

// keeps reports whether flows outlive the replacement of a bridge's flows.
func (a *Agent) keeps(b *bridge, group ovs.FlowGroup) bool {
	if b.cookie == 0 && a.settings.DropFlowsOnStart {
		return false
	}
	return group.Cookie.Learned() || b == a.tunnel && a.tunnels.inherited && group.Table.HoldsForwarding()
}

func newCookie() flows.Cookie {
	for {
		// OpenFlow reserves the cookie of all ones, which Int64 never yields.
		if cookie := flows.Cookie(rand.Int64()); cookie != 0 && !cookie.Learned() {
			return cookie
		}
	}
}

// checkDrift notices flows that were deleted or overwritten, the canary among them.
func (a *Agent) checkDrift(ctx context.Context) {
	for _, b := range a.presentBridges() {
		if !b.current() {
			b.stale = true // An inherited bridge is surveyed again, in case it has lost its flows.
			continue
		}
		count, err := a.switchd.CountFlows(ctx, b.name, b.cookie)
		if (err != nil || count != b.written) && ctx.Err() == nil {
			a.log.Warn("a bridge's flows are not as written; replacing them",
				"bridge", b.name, "written", b.written, "found", count, "error", err)
			a.board.markBusy()
			b.stale = true
		}
	}
}
