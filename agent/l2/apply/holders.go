package apply

import (
	"context"
	"net/netip"
	"slices"

	"shunt/agent/l2/plan"
	"shunt/agent/model"
	"shunt/agent/set"
)

// restoreHolders tells the flusher what the last agent left, before any port is wired.
func (n *Node) restoreHolders() {
	var wired []model.PortID
	for id, p := range n.State.Ports {
		if plan.WasWired(p.Device) {
			wired = append(wired, id)
		}
	}
	n.flusher.Restore(n.State.Bridges[n.integration.Name], wired)
}

// noteHolders tells the flusher which zones and addresses change hands.
func (n *Node) noteHolders(update plan.Update) {
	for _, vlan := range update.Opened {
		n.flusher.Open(vlan)
	}
	for _, vlan := range update.Closed {
		n.flusher.Close(vlan)
	}
	for _, id := range set.Sorted(update.Ports) {
		if p := n.plan.Port(id); p.IsWired() {
			n.flusher.Take(p.Wired.VLAN, id, p.Wired.IPs)
		}
	}
}

// pruneHolders holds up nothing if it fails: the records are then only more than they need be.
func (n *Node) pruneHolders(ctx context.Context) {
	err := n.flusher.Prune(ctx, func(id model.PortID, addr netip.Addr) bool {
		p := n.State.Ports[id]
		return p != nil && p.Answer != nil && slices.Contains(p.Answer.IPs, addr)
	})
	if err != nil {
		n.Log.Warn("cannot tell which addresses still have connections", "error", err)
	}
}
