package dhcp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/rpc"
)

func (s *Source) request(method, version string, args map[string]any) oslo.Request {
	args["host"] = s.node.Host
	return oslo.Request{Topic: rpc.PluginTopic, Method: method, Version: version, Args: args}
}

// locked runs f under the lock.
func (s *Source) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func (s *Source) tick() (asOf moment) {
	s.locked(func() { asOf = s.now() })
	return asOf
}

// NetworkIDs lists the networks that are scheduled to this node. The server sends them whole, so Network needs no call.
func (s *Source) NetworkIDs(ctx context.Context) (ids []model.NetworkID, err error) {
	select {
	case <-s.registered:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	asOf := s.tick()
	texts, err := rpc.CallForList[json.RawMessage](ctx, s.Client, s.request("get_active_networks_info", "1.1", map[string]any{"enable_dhcp_filter": false}))
	if err != nil {
		return nil, err
	}
	for _, text := range texts {
		// A network that cannot be told from the others must not be taken for one that has left.
		w, fresh, err := decodeNetwork(text)
		if err != nil {
			return nil, err
		}
		ids = append(ids, w.ID)
		s.locked(func() {
			n := s.network(w.ID)
			n.schedule(true, asOf)
			s.fetched(n, w, fresh, asOf)
		})
	}
	s.locked(func() {
		maps.DeleteFunc(s.networks, func(_ model.NetworkID, n *network) bool { return n.scheduledAt < asOf })
	})
	return ids, nil
}

// Network returns nil for one that is not to be served here. It gives the servers of any other their ports, and gives
// back those that the agent no longer needs.
func (s *Source) Network(ctx context.Context, id model.NetworkID) (want *model.DHCPNetwork, err error) {
	if rpc.CheckIDs(id) != nil {
		return foreign(id), nil
	}
	var n *network
	var outdated bool
	s.locked(func() {
		n = s.network(id)
		outdated = n.outdated()
	})
	if outdated {
		if err := s.fetch(ctx, id, n); err != nil {
			return nil, err
		}
	}
	if err := s.settlePorts(ctx, id, n); err != nil {
		return nil, err
	}
	s.locked(func() { want = s.desired(id, n) })
	return want, nil
}

func (s *Source) fetch(ctx context.Context, id model.NetworkID, n *network) error {
	asOf := s.tick()
	var text json.RawMessage
	if err := s.Call(ctx, s.request("get_network_info", "1.0", map[string]any{"network_id": id, "enable_dhcp": nil}), &text); err != nil {
		return err
	}
	if isNull(text) {
		s.locked(func() { s.fetched(n, nil, nil, asOf) })
		return nil
	}
	w, fresh, err := decodeNetwork(text)
	if err != nil {
		return err
	}
	if w.ID != id {
		return fmt.Errorf("get_network_info returned network %s, which was not asked for", w.ID)
	}
	s.locked(func() { s.fetched(n, w, fresh, asOf) })
	return nil
}

func isNull(text json.RawMessage) bool { return string(text) == "null" }

// ErrNoPort is why Read leaves a network unread. It says nothing against the network.
var ErrNoPort = errors.New("this node has no DHCP port on it, and only the agent can find out whether it is to get one")

// Read returns those of the given networks that the node is to serve, and changes nothing on the server. It cannot list
// the node's networks, because the server takes that call for an offer to host more.
func Read(ctx context.Context, server *rpc.Client, node model.DHCPSettings, ids []model.NetworkID) (networks []*model.DHCPNetwork, err error) {
	s := newSource(node)
	s.Client = server
	for _, id := range ids {
		if rpc.CheckIDs(id) != nil {
			networks = append(networks, foreign(id))
			continue
		}
		n := s.network(id)
		n.scheduled = true
		if err := s.fetch(ctx, id, n); err != nil {
			return nil, err
		}
		switch want := s.desired(id, n); {
		case want == nil:
		case slices.ContainsFunc(want.Servers, func(s model.DHCPServer) bool { return s.Port == "" }):
			networks = append(networks, &model.DHCPNetwork{ID: id, Invalid: ErrNoPort})
		default:
			networks = append(networks, want)
		}
	}
	return networks, nil
}

// foreign is a network that the node has, and that the server cannot have.
func foreign(id model.NetworkID) *model.DHCPNetwork {
	return &model.DHCPNetwork{ID: id, Invalid: errors.New("it is not one of Neutron's, whose IDs are UUIDs")}
}
