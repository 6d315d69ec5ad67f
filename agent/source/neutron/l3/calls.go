package l3

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
)

func (s *Source) awaitRegistration(ctx context.Context) error {
	select {
	case <-s.registered:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// RouterIDs lists every router that is scheduled to this node.
func (s *Source) RouterIDs(ctx context.Context) ([]model.RouterID, error) {
	if err := s.awaitRegistration(ctx); err != nil {
		return nil, err
	}
	ids, err := rpc.CallForList[model.RouterID](ctx, s.Client, oslo.Request{
		Topic: pluginTopic, Method: "get_router_ids", Version: "1.9", Args: map[string]string{"host": s.node.Host},
	})
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(ids, func(id model.RouterID) bool {
		err := rpc.CheckIDs(id)
		if err != nil {
			s.Log.Warn("ignoring a router", "error", err)
		}
		return err != nil
	}), nil
}

// Routers returns those of the given routers that are scheduled to this node.
func (s *Source) Routers(ctx context.Context, ids []model.RouterID) ([]*model.Router, error) {
	routers, err := s.fetchRouters(ctx, ids)
	if err != nil {
		return nil, err
	}
	if routers, err = s.addFirewalls(ctx, routers); err != nil {
		return nil, err
	}
	return routers, s.addFirewallLogs(ctx, routers)
}

func (s *Source) fetchRouters(ctx context.Context, ids []model.RouterID) ([]*model.Router, error) {
	routers, fetch := s.distributed.begin(ids)
	if len(fetch.ids) == 0 {
		// To the server, no ids mean every router.
		return routers, nil
	}
	wires, unreadable, related, err := s.syncRouters(ctx, fetch.ids)
	if err != nil {
		return nil, err
	}
	decoder, err := s.pullExtras(ctx, wires)
	if err != nil {
		return nil, err
	}
	fetched := unreadable
	for _, w := range wires {
		if err := s.addAgentGateway(ctx, w); err != nil {
			return nil, err
		}
		decoder.skip = func(err error) { s.Log.Warn("ignoring a part of a router", "router", w.ID, "part", err) }
		router, err := decoder.router(w)
		if err != nil {
			router = s.unreadable(w, err)
		} else {
			fetch.attachments[router.ID] = w.attachments()
		}
		if err := s.listNeighbours(ctx, fetch.attachments[router.ID]); err != nil {
			return nil, err
		}
		s.haStates.compare(router.ID, w.HAState)
		fetched = append(fetched, router)
	}
	if err := s.addVPNs(ctx, fetched); err != nil {
		return nil, err
	}
	if err := s.addServices(ctx, fetched); err != nil {
		return nil, err
	}
	routers = append(routers, s.distributed.finish(fetch, fetched)...)
	return routers, s.changed(ctx, s.distributed.absent(related)...)
}

// syncRouters asks for routers. The server adds the related ones: distributed routers that share a network with one of
// them. Those belong on this node too, and no notice says so.
func (s *Source) syncRouters(ctx context.Context, ids []model.RouterID) (
	wires []*wireRouter, unreadable []*model.Router, related []model.RouterID, err error,
) {
	if err := s.awaitRegistration(ctx); err != nil {
		return nil, nil, nil, err
	}
	for _, id := range ids {
		s.watch(id, nil)
	}
	raw, err := rpc.CallForList[json.RawMessage](ctx, s.Client, oslo.Request{
		Topic: pluginTopic, Method: "sync_routers", Version: "1.0",
		Args: map[string]any{"host": s.node.Host, "router_ids": ids},
	})
	if err != nil {
		return nil, nil, nil, err
	}
	for _, text := range raw {
		// A field of the wrong type does not keep the id from being decoded.
		w := new(wireRouter)
		err := json.Unmarshal(text, w)
		switch id := model.RouterID(w.ID); {
		case !slices.Contains(ids, id) && w.Distributed && rpc.CheckIDs(w.ID) == nil:
			related = append(related, id)
		case !slices.Contains(ids, id):
			return nil, nil, nil, fmt.Errorf("sync_routers returned router %.64q, which was not asked for", w.ID)
		case err != nil:
			unreadable = append(unreadable, s.unreadable(w, err))
		default:
			w.keepOnly(s.node.Extensions)
			wires = append(wires, w)
		}
	}
	return wires, unreadable, related, nil
}

// keepOnly clears what belongs to the extensions that are off.
func (w *wireRouter) keepOnly(extensions model.RouterExtensions) {
	w.NDPProxy = w.NDPProxy && extensions.NDPProxy
	if !extensions.PortForwarding {
		w.Forwarders = nil
	}
	if !extensions.GatewayQoS {
		w.GatewayInfo.Policy = ""
	}
	if !extensions.FloatingIPQoS {
		for _, list := range [][]wireFloatingIP{w.FloatingIPs, w.Forwarders} {
			for i := range list {
				list[i].Policy = ""
			}
		}
	}
}

func (w *wireRouter) policies() []string {
	policies := []string{w.GatewayInfo.Policy}
	for _, f := range slices.Concat(w.FloatingIPs, w.Forwarders) {
		policies = append(policies, f.Policy)
	}
	return slices.DeleteFunc(policies, func(id string) bool { return id == "" })
}

// pullExtras fetches the port forwardings and rate limits of the routers, in one call each.
func (s *Source) pullExtras(ctx context.Context, routers []*wireRouter) (routerDecoder, error) {
	d := routerDecoder{
		host: s.node.Host, mode: s.mode(),
		forwardings: map[string][]model.PortForwarding{}, limits: map[string]model.RateLimits{},
	}
	var forwarders, policies []string
	for _, w := range routers {
		for _, f := range w.Forwarders {
			forwarders = append(forwarders, f.ID)
		}
		s.watch(model.RouterID(w.ID), w.policies())
		policies = append(policies, w.policies()...)
	}

	objects, err := s.Pull(ctx, rpc.PortForwarding, "floatingip_id", forwarders)
	if err != nil {
		return d, err
	}
	slices.SortFunc(objects, func(a, b rpc.Object) int { return strings.Compare(a.ID, b.ID) })
	for _, o := range objects {
		if floatingIP, forwarding, err := decodePortForwarding(o); err != nil {
			s.Log.Warn("ignoring a port forwarding", "id", o.ID, "error", err)
		} else {
			d.forwardings[floatingIP] = append(d.forwardings[floatingIP], forwarding)
		}
	}

	slices.Sort(policies)
	if objects, err = s.Pull(ctx, rpc.QoSPolicy, "id", slices.Compact(policies)); err != nil {
		return d, err
	}
	for _, o := range objects {
		qos, err := cache.DecodePolicy(o)
		if qos == nil {
			return d, fmt.Errorf("read QoS policy %s: %w", o.ID, err)
		}
		d.limits[o.ID] = model.RateLimits{Ingress: rateLimit(qos.Ingress), Egress: rateLimit(qos.Egress)}
	}
	return d, nil
}

// rateLimit keeps the only kind of QoS rule that applies to routers.
func rateLimit(l model.QoSLimit) model.RateLimit {
	return model.RateLimit{Kbps: l.Kbps, BurstKbits: l.BurstKbits}
}

// ReportFloatingIPs records statuses. The server also marks DOWN every floating IP that has left the router.
func (s *Source) ReportFloatingIPs(ctx context.Context, router model.RouterID, statuses map[model.FloatingIPID]model.FloatingIPStatus) error {
	// The statuses on record are part of the router.
	defer s.distributed.outdate(model.RouterNotice{Changed: []model.RouterID{router}})
	if statuses == nil {
		statuses = map[model.FloatingIPID]model.FloatingIPStatus{}
	}
	return s.Call(ctx, oslo.Request{
		Topic: pluginTopic, Method: "update_floatingip_statuses", Version: "1.1",
		Args: map[string]any{"router_id": router, "fip_statuses": statuses},
	}, nil)
}
