package l2

import (
	"shunt/agent/model"
)

// desiredState is what the source has said, apart from its answers for ports, which each port keeps.
type desiredState struct {
	groups      map[model.GroupID]*model.SecurityGroup
	addressSets map[model.AddressSetID][]model.Member
	forwarding  map[model.NetworkID]*model.Forwarding
	tunnels     set[model.Tunnel]
	dvrMACs     *model.DVRMACs

	synced, tunnelsSynced bool
	revision              uint64
}

func newDesiredState() desiredState {
	return desiredState{
		groups:      map[model.GroupID]*model.SecurityGroup{},
		addressSets: map[model.AddressSetID][]model.Member{},
		forwarding:  map[model.NetworkID]*model.Forwarding{},
	}
}

// dirtyState is what the next pass has to look at.
type dirtyState struct {
	ports       set[*port]
	addressSets set[model.AddressSetID]
	networks    set[*network]
	tunnels     set[model.Tunnel]
	// unreported has the ports whose tags, status and events may be behind.
	unreported set[*port]
}

// accept takes in an update from the source.
func (a *Agent) accept(update model.SwitchUpdate) {
	for id, members := range update.AddressSets {
		put(a.desired.addressSets, id, members, members != nil)
		a.dirty.addressSets.add(id)
	}
	for id, group := range update.Groups {
		put(a.desired.groups, id, group, group != nil)
		a.dirty.ports.addAll(a.groupUsers[id])
	}
	for id, answer := range update.Ports {
		if p := a.ports[id]; p != nil {
			p.answered, p.answer, p.reported = true, answer, 0
			a.dirty.ports.add(p)
		}
	}
	for id, forwarding := range update.Forwarding {
		put(a.desired.forwarding, id, forwarding, forwarding != nil)
		a.dirty.networks.addAll(a.networksByID[id])
	}
	a.acceptTunnels(update.Tunnels)
	a.acceptDVRMACs(update.DVRMACs)
	a.requests.unwritten.Add(update.Requests...)
	a.desired.revision = max(a.desired.revision, update.Revision)

	if update.Synced && !a.desired.synced {
		a.log.Info("the source has answered for every port", "ports", len(a.ports))
		a.desired.synced = true
		a.vlans.recover(a.devices)
		a.restoreHolders()
		a.invalidateBridges()
	}
	if update.TunnelsSynced && !a.desired.tunnelsSynced {
		a.desired.tunnelsSynced = true
		a.sweepTunnels()
	}
}
