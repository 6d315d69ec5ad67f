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

// Reading is what the server says about a node's routers.
type Reading struct {
	Routers []*model.Router
	// Delegated has the ids of each router's subnets that use IPv6 prefix delegation, also for one that is left unread.
	Delegated map[model.RouterID][]string
	// Firewalled has the interfaces that are in a firewall group, also those of a router that is left unread.
	Firewalled []FirewalledPort
}

// FirewalledPort is a router's interface with its firewall group.
type FirewalledPort struct {
	ID          model.PortID
	Router      model.RouterID
	Distributed bool
	Group       *model.FirewallGroup
}

// Read returns those of the given routers that are scheduled to the node, and changes nothing on the server. It cannot
// list the node's routers, because the server takes that call for an offer to host more.
func Read(ctx context.Context, server *rpc.Client, node model.RouterSettings, ids []model.RouterID) (Reading, error) {
	source := newSource(node, server.Log)
	source.Client = server
	// No agent takes the notices of related routers.
	source.notices = nil
	close(source.registered)
	reading := Reading{Delegated: map[model.RouterID][]string{}}
	if node.Extensions.Firewall {
		if err := source.listFirewalls(ctx, true); err != nil {
			return Reading{}, err
		}
	}
	const chunkSize = 32
	for chunk := range slices.Chunk(ids, chunkSize) {
		unsettled, err := reading.readPorts(ctx, server, node.Host, chunk, source.firewalls.ports)
		if err != nil {
			return Reading{}, err
		}
		var settled []model.RouterID
		for _, id := range chunk {
			if unsettled[id] {
				reading.Routers = append(reading.Routers, &model.Router{ID: id, Invalid: ErrBoundElsewhere})
			} else {
				settled = append(settled, id)
			}
		}
		fetched, err := source.Routers(ctx, settled)
		if err != nil {
			return Reading{}, err
		}
		reading.Routers = append(reading.Routers, fetched...)
	}
	return reading, nil
}

// readPorts notes the routers' delegated subnets and firewalled ports, and returns the routers with a port that
// sync_routers would bind to host.
func (r *Reading) readPorts(ctx context.Context, server *rpc.Client, host string, ids []model.RouterID,
	groups map[model.PortID]*model.FirewallGroup,
) (map[model.RouterID]bool, error) {
	var devices []string
	for _, id := range ids {
		devices = append(devices, string(id))
	}
	ports, err := server.Pull(ctx, rpc.Port, "device_id", devices)
	if err != nil {
		return nil, err
	}
	delegated, err := server.Pull(ctx, rpc.Subnet, "subnetpool_id", []string{"prefix_delegation"})
	if err != nil {
		return nil, err
	}
	unsettled := map[model.RouterID]bool{}
	for _, o := range ports {
		var port struct {
			Router   model.RouterID `json:"device_id"`
			Owner    string         `json:"device_owner"`
			FixedIPs []rpc.Versioned[struct {
				Subnet string `json:"subnet_id"`
			}] `json:"fixed_ips"`
		}
		if err := json.Unmarshal(o.Fields, &port); err != nil {
			return nil, fmt.Errorf("read port %s: %w", o.ID, err)
		}
		if p, _ := cache.DecodePort(o, host); p == nil || !p.Local || p.Host != host {
			unsettled[port.Router] = true
		}
		if id := model.PortID(o.ID); groups[id] != nil {
			r.Firewalled = append(r.Firewalled, FirewalledPort{id, port.Router, port.Owner == model.OwnerDistributedInterface, groups[id]})
		}
		for _, fixed := range port.FixedIPs {
			id, noted := fixed.Data.Subnet, r.Delegated[port.Router]
			if slices.ContainsFunc(delegated, func(subnet rpc.Object) bool { return subnet.ID == id }) && !slices.Contains(noted, id) {
				r.Delegated[port.Router] = append(noted, id)
			}
		}
	}
	return unsettled, nil
}
