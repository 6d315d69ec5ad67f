package l3

import (
	"context"
	"errors"

	"shunt/agent/admin"
	"shunt/agent/l3/plan"
)

// Wiring may be called from any goroutine.
func (a *Agent) Wiring(context.Context) (admin.RouterWiring, error) {
	answer := make(chan admin.RouterWiring, 1)
	if !a.tasks.Do(func() { answer <- a.wiring() }) {
		return admin.RouterWiring{}, errors.New("the agent is stopping")
	}
	return <-answer, nil
}

func (a *Agent) wiring() admin.RouterWiring {
	wiring := admin.RouterWiring{Firewalls: map[string][]admin.FilteredDevice{}}
	for _, e := range a.queue.Entries {
		if e.built.plan == nil {
			continue
		}
		for _, ns := range e.built.plan.Namespaces() {
			for _, port := range plan.FirewallPorts(ns.View, ns.Role) {
				wiring.Firewalls[ns.Name] = append(wiring.Firewalls[ns.Name], admin.FilteredDevice{Name: port.Device, Group: port.Group, Across: port.Across})
			}
		}
	}
	return wiring
}
