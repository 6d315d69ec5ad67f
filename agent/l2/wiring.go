package l2

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"shunt/agent/admin"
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
		Settings: a.settings, PinPath: a.options.FastPath.PinPath,
		Groups: maps.Clone(a.desired.groups), AddressSets: maps.Clone(a.desired.addressSets),
	}
	for _, p := range a.ports {
		if wired := p.wired; wired.Port != nil {
			wiring.Ports = append(wiring.Ports, admin.WiredPort{Port: wired.Port, Device: p.device.Name, OFPort: wired.OFPort, VLAN: wired.VLAN})
		}
	}
	for _, n := range a.networks {
		network := admin.WiredNetwork{ID: n.id, Segment: n.Segment, VLAN: n.VLAN}
		if n.Segment.Type.Tunnelled() {
			forwarding := a.forwardingOf(n)
			network.Peers, network.Remotes = forwarding.Flood, forwarding.Remotes
		}
		wiring.Networks = append(wiring.Networks, network)
	}
	slices.SortFunc(wiring.Ports, func(p, q admin.WiredPort) int { return cmp.Compare(p.ID, q.ID) })
	slices.SortFunc(wiring.Networks, func(m, n admin.WiredNetwork) int { return cmp.Compare(m.VLAN, n.VLAN) })
	return wiring
}
