package l2

import (
	"context"
	"maps"

	"shunt/agent/admin"
	"shunt/agent/set"
)

// Wiring may be called from any goroutine. It waits for the pass that is under way.
func (a *Agent) Wiring(ctx context.Context) (admin.Wiring, error) {
	answer := make(chan admin.Wiring, 1)
	select {
	case a.inquiries <- answer:
		return <-answer, nil
	case <-ctx.Done():
		return admin.Wiring{}, ctx.Err()
	}
}

func (a *Agent) wiring() admin.Wiring {
	wiring := admin.Wiring{
		Settings: a.options.Switch, PinPath: a.options.FastPath.PinPath, Names: a.state.Names,
		Groups: maps.Clone(a.state.Groups), AddressSets: maps.Clone(a.state.AddressSets),
	}
	for _, id := range set.Sorted(a.state.Ports) {
		if p := a.plan.Port(id); p.IsWired() {
			wiring.Ports = append(wiring.Ports, admin.WiredPort{Port: p.Wired.Port, Device: p.Device.Name, OFPort: p.Wired.OFPort, VLAN: p.Wired.VLAN, Zone: p.Zone})
		}
	}
	for _, id := range a.plan.Networks() {
		for _, s := range a.plan.Segments(id) {
			wiring.Networks = append(wiring.Networks, admin.WiredNetwork{ID: id, Segment: s.Segment, VLAN: s.VLAN, Peers: s.Flood, Remotes: s.Remotes})
		}
	}
	return wiring
}
