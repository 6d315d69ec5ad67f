package l2

import (
	"context"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
)

// Read answers for plugged ports beside a running agent, and changes nothing on the server. The update lacks tunnel
// peers and forwarding entries: the server gives those only to an agent that registers its tunnel address and reports
// its ports up.
func Read(ctx context.Context, server *rpc.Client, node model.SwitchSettings, ids []model.PortID) (model.SwitchUpdate, error) {
	view := newView(cache.New(node.Host, node.Firewall, server.Log), node)
	for _, id := range ids {
		view.plug(id)
	}
	update := model.SwitchUpdate{Synced: true}
	if node.DistributedRouting {
		macs, err := listDVRMACs(ctx, server, node.Host)
		if err != nil {
			return update, err
		}
		if macs.Local != (model.MAC{}) {
			update.DVRMACs = macs
		}
	}
	for view.update(&update) {
		for kind, pulls := range view.pulls {
			for batch := pulls.Take(kind.Batch); batch != nil; batch = pulls.Take(kind.Batch) {
				asOf := view.cache.Tick()
				objects, err := server.Pull(ctx, kind.Resource, kind.Field, batch)
				if err != nil {
					return update, err
				}
				view.pulled(kind, batch, objects, asOf)
			}
		}
	}
	return update, nil
}
