package l3

import (
	"context"
	"encoding/json"
	"slices"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/rpc"
)

func (s *Source) endpoints() []oslo.Endpoint {
	host := s.node.Host
	endpoints := []oslo.Endpoint{
		{Topic: agentTopic, Server: host, Version: "1.4", Methods: s.methods()},
		{Topic: "q-agent-notifier-network-update", Server: host, Version: "1.4", Methods: map[string]oslo.Method{
			"network_update": oslo.Handle(func(ctx context.Context, a struct{ Network struct{ ID model.NetworkID } }) error {
				return s.networkChanged(ctx, a.Network.ID)
			}),
		}},
	}
	if s.mode() != model.ModeLegacy {
		endpoints = append(endpoints, rpc.PushEndpoints(rpc.Port, "", s.portsPushed)...)
	}
	if s.node.Extensions.PortForwarding {
		endpoints = append(endpoints, rpc.PushEndpoints(rpc.PortForwarding, host, s.routerPartsPushed)...)
	}
	if s.node.Extensions.FloatingIPQoS || s.node.Extensions.GatewayQoS {
		endpoints = append(endpoints, rpc.PushEndpoints(rpc.QoSPolicy, host, s.policiesPushed)...)
	}
	if s.node.Extensions.Firewall {
		endpoints = append(endpoints, s.firewallEndpoint())
	}
	if s.node.Extensions.VPN {
		endpoints = append(endpoints, s.vpnEndpoint())
	}
	return append(endpoints, s.serviceEndpoints()...)
}

func (s *Source) methods() map[string]oslo.Method {
	type oneRouter struct {
		ID model.RouterID `json:"router_id"`
	}
	return map[string]oslo.Method{
		"routers_updated": oslo.Handle(func(ctx context.Context, a struct{ Routers []model.RouterID }) error {
			return s.changed(ctx, a.Routers...)
		}),
		"router_added_to_agent": oslo.Handle(func(ctx context.Context, a struct{ Payload []model.RouterID }) error {
			return s.changed(ctx, a.Payload...)
		}),
		// This may have waited in the queue while the agent was away, and the router come back since. So the server
		// is asked, instead of the router being torn down on its word.
		"router_removed_from_agent": oslo.Handle(func(ctx context.Context, a struct{ Payload oneRouter }) error {
			return s.changed(ctx, a.Payload.ID)
		}),
		"router_deleted": oslo.Handle(func(ctx context.Context, a oneRouter) error {
			if err := rpc.CheckIDs(a.ID); err != nil {
				return err
			}
			s.forget(a.ID)
			s.vpnRecords.fetched(a.ID, nil)
			s.firewalls.forget(a.ID)
			s.notify(ctx, model.RouterNotice{Removed: []model.RouterID{a.ID}})
			return nil
		}),
		"agent_updated": oslo.Handle(func(ctx context.Context, _ struct{}) error {
			s.notify(ctx, model.RouterNotice{FullSync: true})
			return nil
		}),
		"add_arp_entry": rpc.Ignore,
		"del_arp_entry": rpc.Ignore,
		// The network's agent gateways are deleted. Its namespace goes with the last router that uses it.
		"fipnamespace_delete_on_ext_net": oslo.Handle(func(ctx context.Context, a struct {
			Network model.NetworkID `json:"ext_net_id"`
		}) error {
			return s.networkChanged(ctx, a.Network)
		}),
	}
}

func (s *Source) networkChanged(ctx context.Context, id model.NetworkID) error {
	err := rpc.CheckIDs(id)
	if err == nil {
		s.notify(ctx, model.RouterNotice{Networks: []model.NetworkID{id}})
	}
	return err
}

func (s *Source) changed(ctx context.Context, ids ...model.RouterID) error {
	if err := rpc.CheckIDs(ids...); err != nil {
		return err
	}
	if len(ids) > 0 {
		s.notify(ctx, model.RouterNotice{Changed: ids})
	}
	return nil
}

// routerPartsPushed takes objects that name their router.
func (s *Source) routerPartsPushed(ctx context.Context, p rpc.Push) error {
	var ids []string
	for _, o := range p.Objects {
		var w struct {
			Router string `json:"router_id"`
		}
		if err := json.Unmarshal(o.Fields, &w); err != nil {
			return err
		}
		ids = append(ids, w.Router)
	}
	return s.changed(ctx, s.matching(func(id model.RouterID, _ []string) bool { return slices.Contains(ids, string(id)) })...)
}

func (s *Source) policiesPushed(ctx context.Context, p rpc.Push) error {
	return s.changed(ctx, s.matching(func(_ model.RouterID, policies []string) bool {
		return slices.ContainsFunc(p.Objects, func(o rpc.Object) bool { return slices.Contains(policies, o.ID) })
	})...)
}

func (s *Source) matching(match func(id model.RouterID, policies []string) bool) (ids []model.RouterID) {
	s.routersMu.Lock()
	defer s.routersMu.Unlock()
	for id, policies := range s.routers {
		if match(id, policies) {
			ids = append(ids, id)
		}
	}
	return ids
}

// watch must come before the fetch that it is for, or a push between the two would be missed. It only ever adds
// policies, because fetches of one router may overlap; one too many costs no more than a needless fetch.
func (s *Source) watch(id model.RouterID, policies []string) {
	s.routersMu.Lock()
	defer s.routersMu.Unlock()
	s.routers[id] = slices.Compact(slices.Sorted(slices.Values(slices.Concat(s.routers[id], policies))))
}

func (s *Source) forget(id model.RouterID) {
	s.routersMu.Lock()
	defer s.routersMu.Unlock()
	delete(s.routers, id)
}
