package l2

import (
	"context"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// restoreHolders tells the flusher what the last agent left, before any port is wired.
func (a *Agent) restoreHolders() {
	var wired []model.PortID
	for id, p := range a.ports {
		if !p.fresh {
			wired = append(wired, id)
		}
	}
	bridge, _ := a.db.Bridge(a.integration.name)
	a.flusher.Restore(bridge, wired)
}

// pruneHolders holds up nothing if it fails: the records are then only more than they need be.
func (a *Agent) pruneHolders(ctx context.Context) {
	err := a.flusher.Prune(ctx, func(id model.PortID, addr netip.Addr) bool {
		p := a.ports[id]
		return p != nil && p.answer != nil && slices.Contains(p.answer.IPs, addr)
	})
	if err != nil {
		a.log.Warn("cannot tell which addresses still have connections", "error", err)
	}
}
