package l2

import (
	"shunt/agent/admin"
	"shunt/agent/l2/drops"
)

// dropSources returns what drops packets outside Open vSwitch.
func (a *Agent) dropSources() []drops.Source {
	sources := []drops.Source{a.fast}
	for _, extension := range a.options.Extensions {
		if source, ok := extension.(drops.Source); ok {
			sources = append(sources, source)
		}
	}
	return sources
}

// StatusWithDrops is Status for people and for metrics. It has the counters read, and waits for that up to a second.
func (a *Agent) StatusWithDrops() admin.SwitchStatus {
	totals := a.drops.Read()
	status := a.Status()
	status.Drops = totals.Node
	for i := range status.Ports {
		status.Ports[i].Drops = totals.Ports[status.Ports[i].ID]
	}
	return status
}
