package l2

import (
	"shunt/agent/admin"
	"shunt/loader"
)

// Metrics returns the agent's metrics, to be registered once.
func (a *Agent) Metrics() *admin.SwitchMetrics { return a.metrics }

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
