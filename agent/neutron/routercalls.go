package neutron

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"shunt/agent/model"
	"shunt/agent/oslo"
)

func (s *RouterSource) awaitRegistration(ctx context.Context) error {
	select {
	case <-s.registered:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// RouterIDs lists every router that is scheduled to this node.
func (s *RouterSource) RouterIDs(ctx context.Context) ([]model.RouterID, error) {
	if err := s.awaitRegistration(ctx); err != nil {
		return nil, err
	}
	ids, err := callForList[model.RouterID](ctx, s.link, oslo.Request{
		Topic: l3PluginTopic, Method: "get_router_ids", Version: "1.9", Args: map[string]string{"host": s.node.Host},
	})
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(ids, func(id model.RouterID) bool {
		err := checkIDs(string(id))
		if err != nil {
			s.log.Warn("ignoring a router", "error", err)
		}
		return err != nil
	}), nil
}

// Routers returns those of the given routers that are scheduled to this node.
func (s *RouterSource) Routers(ctx context.Context, ids []model.RouterID) ([]*model.Router, error) {
	if len(ids) == 0 {
		// To the server, no ids mean every router.
		return nil, nil
	}
	if err := s.awaitRegistration(ctx); err != nil {
		return nil, err
	}
	for _, id := range ids {
		s.watch(id, nil)
	}
	raw, err := callForList[json.RawMessage](ctx, s.link, oslo.Request{
		Topic: l3PluginTopic, Method: "sync_routers", Version: "1.0",
		Args: map[string]any{"host": s.node.Host, "router_ids": ids},
	})
	if err != nil {
		return nil, err
	}

	var routers []*model.Router
	var wires []*wireRouter
	for _, text := range raw {
		// A field of the wrong type does not keep the id from being decoded.
		w := new(wireRouter)
		err := json.Unmarshal(text, w)
		if !slices.Contains(ids, model.RouterID(w.ID)) {
			return nil, fmt.Errorf("sync_routers returned router %.64q, which was not asked for", w.ID)
		}
		if err != nil {
			routers = append(routers, &model.Router{ID: model.RouterID(w.ID), Invalid: err})
			continue
		}
		w.keepOnly(s.node.Extensions)
		wires = append(wires, w)
	}
	decoder, err := s.pullExtras(ctx, wires)
	if err != nil {
		return nil, err
	}
	for _, w := range wires {
		decoder.skip = func(err error) { s.log.Warn("ignoring a part of a router", "router", w.ID, "part", err) }
		router, err := decoder.router(w)
		if err != nil {
			router = &model.Router{ID: model.RouterID(w.ID), Invalid: err}
		}
		routers = append(routers, router)
	}
	return routers, nil
}

// keepOnly clears what belongs to the extensions that are off.
func (w *wireRouter) keepOnly(extensions model.RouterExtensions) {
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
func (s *RouterSource) pullExtras(ctx context.Context, routers []*wireRouter) (routerDecoder, error) {
	d := routerDecoder{forwardings: map[string][]model.PortForwarding{}, limits: map[string]model.RateLimits{}}
	var forwarders, policies []string
	for _, w := range routers {
		for _, f := range w.Forwarders {
			forwarders = append(forwarders, f.ID)
		}
		s.watch(model.RouterID(w.ID), w.policies())
		policies = append(policies, w.policies()...)
	}

	objects, err := s.pull(ctx, portForwardingResource, "floatingip_id", forwarders)
	if err != nil {
		return d, err
	}
	slices.SortFunc(objects, func(a, b object) int { return strings.Compare(a.id, b.id) })
	for _, o := range objects {
		if floatingIP, forwarding, err := decodePortForwarding(o); err != nil {
			s.log.Warn("ignoring a port forwarding", "id", o.id, "error", err)
		} else {
			d.forwardings[floatingIP] = append(d.forwardings[floatingIP], forwarding)
		}
	}

	slices.Sort(policies)
	if objects, err = s.pull(ctx, qosPolicyResource, "id", slices.Compact(policies)); err != nil {
		return d, err
	}
	for _, o := range objects {
		if d.limits[o.id], err = decodeRateLimits(o); err != nil {
			return d, fmt.Errorf("read QoS policy %s: %w", o.id, err)
		}
	}
	return d, nil
}

// ReportFloatingIPs records statuses. The server also marks DOWN every floating IP that has left the router.
func (s *RouterSource) ReportFloatingIPs(ctx context.Context, router model.RouterID, statuses map[model.FloatingIPID]model.FloatingIPStatus) error {
	if statuses == nil {
		statuses = map[model.FloatingIPID]model.FloatingIPStatus{}
	}
	return s.call(ctx, oslo.Request{
		Topic: l3PluginTopic, Method: "update_floatingip_statuses", Version: "1.1",
		Args: map[string]any{"router_id": router, "fip_statuses": statuses},
	}, nil)
}
