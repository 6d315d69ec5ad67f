package l2

import (
	"context"

	"shunt/agent/admin"
)

// FreshDrops has the counters read now. It may be called from any goroutine.
func (a *Agent) FreshDrops(ctx context.Context) (admin.PortDrops, error) {
	totals, err := a.drops.ReadNow(ctx)
	return totals.Ports, err
}
