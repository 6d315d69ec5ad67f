package l2

import (
	"context"
	"fmt"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/fwaas"
	"shunt/agent/source/neutron/rpc"
)

// Reading is an update, with what only a comparison with the stock agent needs.
type Reading struct {
	model.SwitchUpdate
	// AddressGroups has those of the address sets that are not a security group's members.
	AddressGroups map[model.AddressSetID]bool
	// SkippedRules says why a group's first unusable rule has been left out.
	SkippedRules map[model.GroupID]error
}

// Read answers for plugged ports beside a running agent, and changes nothing on the server. The update lacks tunnel
// peers and forwarding entries: the server gives those only to an agent that registers its tunnel address and reports
// its ports up.
func Read(ctx context.Context, server *rpc.Client, node model.SwitchSettings, ids []model.PortID) (Reading, error) {
	view := newView(cache.New(node.Host, node.Firewall, server.Log), node)
	for _, id := range ids {
		view.plug(id)
	}
	update := model.SwitchUpdate{Synced: true}
	if node.DistributedRouting {
		macs, err := listDVRMACs(ctx, server, node.Host)
		if err != nil {
			return Reading{}, err
		}
		if macs.Local != (model.MAC{}) {
			update.DVRMACs = macs
		}
	}
	for view.update(&update) {
		for kind, pulls := range view.pulls {
			for batch := pulls.Take(kind.Batch); batch != nil; batch = pulls.Take(kind.Batch) {
				asOf := view.cache.Tick()
				objects, err := server.PullWhere(ctx, kind.Resource, kind.Field, batch, kind.Also)
				if err != nil {
					return Reading{}, err
				}
				view.pulled(kind, batch, objects, asOf)
			}
		}
		for _, id := range view.firewalls.fetches.Take(len(ids)) {
			group, err := fetchFirewall(ctx, fwaas.Plugin{Client: server, Host: node.Host}, id)
			if err == nil {
				err = view.groupFetched(id, group, view.firewalls.casts)
			}
			if err != nil {
				return Reading{}, fmt.Errorf("fetch the firewall group of port %s: %w", id, err)
			}
		}
	}
	update.Release = server.Release()
	reading := Reading{update, map[model.AddressSetID]bool{}, map[model.GroupID]error{}}
	for id := range update.AddressSets {
		reading.AddressGroups[id] = view.cache.AddressGroups.Get(string(id)) != nil
	}
	for id := range update.Groups {
		if group := view.cache.Groups.Get(string(id)); group != nil {
			reading.SkippedRules[id] = group.Skipped()
		}
	}
	return reading, nil
}
