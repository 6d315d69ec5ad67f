package l2

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"shunt/agent/admin"
	"shunt/loader"
)

// Metrics returns the agent's metrics, to be registered once.
func (a *Agent) Metrics() *admin.SwitchMetrics { return a.metrics }

var errStarting = errors.New("the bridges have not been written yet")

// Ready returns nil while the agent would wire a new port. One port that fails, or a change that is under way, does
// not count against it. It may be called from any goroutine, and never waits for the loop.
func (a *Agent) Ready() error {
	return cmp.Or(a.Alive(), a.board.obstacle(), a.Health(), a.source.Status().Err())
}

// hasWork reports whether a pass has anything to write. Most are woken by a timer and have not.
func (a *Agent) hasWork() bool {
	d := &a.dirty
	return a.desired.synced && (len(d.ports)+len(d.addressSets)+len(d.networks)+len(d.tunnels) > 0 ||
		slices.ContainsFunc(a.presentBridges(), func(b *bridge) bool { return b.stale }))
}

// recordPass is called after each pass, with what reconcile returned.
func (a *Agent) recordPass(took time.Duration, written bool, err error) {
	if a.working || err != nil {
		a.metrics.Reconciled(took, err != nil || len(a.failed) > 0)
	}
	a.working = false
	a.metrics.SetQueueDepth(a.queueDepth())
	switch {
	case !written:
		a.board.setObstacle(err)
	case !a.desired.synced:
		a.board.setObstacle(errStarting)
	default:
		a.board.setObstacle(nil)
	}
	a.logApplied(err == nil)
}

func (a *Agent) queueDepth() int {
	var behind set[*port]
	for _, ports := range []set[*port]{a.dirty.ports, a.dirty.unreported, a.awaited, a.failed} {
		behind.addAll(ports)
	}
	for id := range a.revocations.all() {
		if p := a.ports[id]; p != nil {
			behind.add(p)
		}
	}
	return len(behind)
}

// recordPort logs the state that a port has come to rest in, if that is new, and times the way from plug to wired.
func (a *Agent) recordPort(p *port, state admin.PortState) {
	if state == admin.PortWaiting || state == admin.PortRevoking {
		return
	}
	if state == admin.PortUp && !p.pluggedAt.IsZero() {
		a.metrics.PortWired(time.Since(p.pluggedAt))
	}
	// A port that is unbound or down waits for someone else, such as a migration, and that time is not the agent's.
	if state != admin.PortFailed {
		p.pluggedAt = time.Time{}
	}
	if state != p.logged {
		p.logged = state
		a.log.Info("a port has changed state", "port", p.id, "device", p.device.Name, "state", state)
	}
}

// mapFill opens the pins anew each time, because the agent replaces them when someone has removed them.
// It runs on a scrape's goroutine. Why there are no maps is in the status, and need not be logged at each scrape.
func (a *Agent) mapFill() (fills []admin.MapFill) {
	inspector, err := loader.Inspect(a.options.FastPath.PinPath)
	if err != nil {
		return nil
	}
	defer inspector.Close()
	read, err := inspector.Fill()
	if err != nil {
		a.log.Debug("cannot count the entries of the maps", "error", err)
	}
	for _, fill := range read {
		fills = append(fills, admin.MapFill(fill))
	}
	return fills
}
