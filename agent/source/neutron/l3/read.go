package l3

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
)

// ErrBoundElsewhere is why Read leaves a router unread. It says nothing against the router.
var ErrBoundElsewhere = errors.New("not all of its ports are bound to this node, as with an HA, distributed or moved router, " +
	"and asking the server for it would bind them")

// Read returns those of the given routers that are scheduled to the node, and changes nothing on the server. It cannot
// list the node's routers, because the server takes that call for an offer to host more.
func Read(ctx context.Context, server *rpc.Client, node model.RouterSettings, ids []model.RouterID) ([]*model.Router, error) {
	source := &Source{Client: server, node: node, registered: make(chan struct{}), routers: map[model.RouterID][]string{}}
	close(source.registered)
	const chunkSize = 32
	var routers []*model.Router
	for chunk := range slices.Chunk(ids, chunkSize) {
		unsettled, err := unsettledRouters(ctx, server, node.Host, chunk)
		if err != nil {
			return nil, err
		}
		var settled []model.RouterID
		for _, id := range chunk {
			if unsettled[id] {
				routers = append(routers, &model.Router{ID: id, Invalid: ErrBoundElsewhere})
			} else {
				settled = append(settled, id)
			}
		}
		fetched, err := source.Routers(ctx, settled)
		if err != nil {
			return nil, err
		}
		routers = append(routers, fetched...)
	}
	return routers, nil
}

// unsettledRouters finds the routers with a port that sync_routers would bind to host.
func unsettledRouters(ctx context.Context, server *rpc.Client, host string, ids []model.RouterID) (map[model.RouterID]bool, error) {
	var devices []string
	for _, id := range ids {
		devices = append(devices, string(id))
	}
	objects, err := server.Pull(ctx, rpc.Port, "device_id", devices)
	if err != nil {
		return nil, err
	}
	unsettled := map[model.RouterID]bool{}
	for _, o := range objects {
		var owner struct {
			Router model.RouterID `json:"device_id"`
		}
		if err := json.Unmarshal(o.Fields, &owner); err != nil {
			return nil, fmt.Errorf("read port %s: %w", o.ID, err)
		}
		if p, _ := cache.DecodePort(o, host); p == nil || !p.Local || p.Host != host {
			unsettled[owner.Router] = true
		}
	}
	return unsettled, nil
}
