package neutron

import (
	"cmp"
	"context"
	"encoding/json"
	"log/slog"
	"slices"
	"sync"

	"shunt/agent/model"
	"shunt/agent/oslo"
)

const l3AgentTopic = "l3_agent"

// RouterSource feeds the L3 agent from a neutron-server. model.RouterNotice describes its methods.
type RouterSource struct {
	*link
	node model.RouterSettings
	// registered is closed once the server knows this agent. Before that it would deny that it has any router.
	registered chan struct{}
	notices    chan model.RouterNotice

	routersMu sync.Mutex
	counts    model.RouterCounts
	// routers has those that the agent has asked for, each with its QoS policies. Pushes go to every agent, and
	// this picks out the ones that matter here.
	routers map[model.RouterID][]string

	distributed distributedRouters
	// creatingGateway is held while the server is asked for an agent gateway. Two calls at once could make two.
	creatingGateway sync.Mutex
	haStates        haStates
}

// NewRouterSource checks the settings.
func NewRouterSource(settings Settings, node model.RouterSettings, log *slog.Logger) (*RouterSource, error) {
	s := &RouterSource{
		node:       node,
		registered: make(chan struct{}),
		notices:    make(chan model.RouterNotice),
		routers:    map[model.RouterID][]string{},
	}
	s.haStates.wake = make(chan struct{}, 1)
	settings.Broker.Name = "shunt l3-agent on " + node.Host
	var err error
	if s.link, err = newLink(settings, log, s.endpoints()); err != nil {
		return nil, err
	}
	return s, nil
}

// Run sends notices until ctx ends. An outage is never an error, but a server that is too old is.
func (s *RouterSource) Run(ctx context.Context, notices chan<- model.RouterNotice) error {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	ended := make(chan error, 1)
	tasks.Go(func() {
		ended <- s.keep(ctx, s.heartbeat, func() { s.resync(ctx) }, func() { s.notify(ctx, model.RouterNotice{FullSync: true}) })
	})
	tasks.Go(func() { s.reportHAStates(ctx) })
	for revision := uint64(1); ; revision++ {
		select {
		case notice := <-s.notices:
			notice.Revision = revision
			select {
			case notices <- notice:
			case <-ctx.Done():
			}
		case err := <-ended:
			return err
		}
	}
}

func (s *RouterSource) resync(ctx context.Context) {
	select {
	case <-s.registered:
		s.haStates.repeat()
		s.notify(ctx, model.RouterNotice{FullSync: true})
	default:
		// The agent's first sync has been waiting for this.
		close(s.registered)
	}
}

func (s *RouterSource) notify(ctx context.Context, notice model.RouterNotice) {
	s.distributed.outdate(notice)
	s.send(ctx, notice)
}

func (s *RouterSource) send(ctx context.Context, notice model.RouterNotice) {
	notice.Request = requestID(ctx)
	select {
	case s.notices <- notice:
	case <-ctx.Done():
	}
}

// SetCounts gives the figures for the next heartbeat.
func (s *RouterSource) SetCounts(counts model.RouterCounts) {
	s.routersMu.Lock()
	defer s.routersMu.Unlock()
	s.counts = counts
}

func (s *RouterSource) mode() model.AgentMode { return cmp.Or(s.node.Mode, model.ModeLegacy) }

func (s *RouterSource) heartbeat() agentState {
	s.routersMu.Lock()
	defer s.routersMu.Unlock()
	return agentState{
		Binary: "neutron-l3-agent", Type: "L3 agent", Host: s.node.Host, Topic: l3AgentTopic,
		AvailabilityZone: s.settings.AvailabilityZone,
		Configurations: map[string]any{
			"agent_mode":                   s.mode(),
			"handle_internal_only_routers": s.node.InternalOnlyRouters,
			"interface_driver":             s.node.InterfaceDriver,
			"log_agent_heartbeats":         s.settings.LogHeartbeats,
			"extensions":                   s.node.Extensions.Names(),
			"routers":                      s.counts.Routers,
			"ex_gw_ports":                  s.counts.Gateways,
			"interfaces":                   s.counts.Interfaces,
			"floating_ips":                 s.counts.FloatingIPs,
		},
	}
}

func (s *RouterSource) endpoints() []oslo.Endpoint {
	host := s.node.Host
	endpoints := []oslo.Endpoint{
		{Topic: l3AgentTopic, Server: host, Version: "1.4", Methods: s.methods()},
		networkEndpoint(host, func(ctx context.Context, id string) error {
			s.notify(ctx, model.RouterNotice{Networks: []model.NetworkID{model.NetworkID(id)}})
			return nil
		}),
	}
	if s.node.Extensions.PortForwarding {
		endpoints = append(endpoints, pushEndpoints(portForwardingResource, host, s.portForwardingsPushed)...)
	}
	if s.node.Extensions.FloatingIPQoS || s.node.Extensions.GatewayQoS {
		endpoints = append(endpoints, pushEndpoints(qosPolicyResource, host, s.policiesPushed)...)
	}
	return endpoints
}

func (s *RouterSource) methods() map[string]oslo.Method {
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
			if err := checkIDs(string(a.ID)); err != nil {
				return err
			}
			s.forget(a.ID)
			s.notify(ctx, model.RouterNotice{Removed: []model.RouterID{a.ID}})
			return nil
		}),
		"agent_updated": oslo.Handle(func(ctx context.Context, _ struct{}) error {
			s.notify(ctx, model.RouterNotice{FullSync: true})
			return nil
		}),
		"add_arp_entry": s.arpMethod(false),
		"del_arp_entry": s.arpMethod(true),
		// The network's agent gateways are deleted. Its namespace goes with the last router that uses it.
		"fipnamespace_delete_on_ext_net": oslo.Handle(func(ctx context.Context, a struct {
			Network model.NetworkID `json:"ext_net_id"`
		}) error {
			if err := checkIDs(string(a.Network)); err != nil {
				return err
			}
			s.notify(ctx, model.RouterNotice{Networks: []model.NetworkID{a.Network}})
			return nil
		}),
	}
}

func (s *RouterSource) changed(ctx context.Context, ids ...model.RouterID) error {
	if err := checkIDs(asStrings(ids)...); err != nil {
		return err
	}
	if len(ids) > 0 {
		s.notify(ctx, model.RouterNotice{Changed: ids})
	}
	return nil
}

func (s *RouterSource) portForwardingsPushed(ctx context.Context, p push) error {
	var ids []string
	for _, o := range p.Objects {
		var w wirePortForwarding
		if err := json.Unmarshal(o.fields, &w); err != nil {
			return err
		}
		ids = append(ids, w.Router)
	}
	return s.changed(ctx, s.matching(func(id model.RouterID, _ []string) bool { return slices.Contains(ids, string(id)) })...)
}

func (s *RouterSource) policiesPushed(ctx context.Context, p push) error {
	return s.changed(ctx, s.matching(func(_ model.RouterID, policies []string) bool {
		return slices.ContainsFunc(p.Objects, func(o object) bool { return slices.Contains(policies, o.id) })
	})...)
}

func (s *RouterSource) matching(match func(id model.RouterID, policies []string) bool) (ids []model.RouterID) {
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
func (s *RouterSource) watch(id model.RouterID, policies []string) {
	s.routersMu.Lock()
	defer s.routersMu.Unlock()
	s.routers[id] = slices.Compact(slices.Sorted(slices.Values(slices.Concat(s.routers[id], policies))))
}

func (s *RouterSource) forget(id model.RouterID) {
	s.routersMu.Lock()
	defer s.routersMu.Unlock()
	delete(s.routers, id)
}
