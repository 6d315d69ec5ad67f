// Package l3 is the L3 agent's source of desired state in a Neutron cloud.
package l3

import (
	"cmp"
	"context"
	"log/slog"
	"sync"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
)

const (
	agentTopic  = "l3_agent"
	pluginTopic = "q-l3-plugin"
)

// Source feeds the L3 agent from a neutron-server. model.RouterNotice describes its methods.
type Source struct {
	*rpc.Client
	node model.RouterSettings
	// registered is closed once the server knows this agent. Before that it would deny that it has any router.
	registered chan struct{}
	notices    chan model.RouterNotice

	routersMu sync.Mutex
	counts    model.RouterCounts
	// routers has those that the agent has asked for, each with the ids of its QoS policies and of what else it depends
	// on. Pushes go to every agent, and this picks out the ones that matter here.
	routers map[model.RouterID][]string

	distributed distributedRouters
	// creatingGateway is held while the server is asked for an agent gateway. Two calls at once could make two.
	creatingGateway sync.Mutex
	firewallLogs    firewallLogs
	haStates        *haStates
	vpnRecords      *vpnRecords
	firewalls       *firewalls
}

// New checks the settings.
func New(settings rpc.Settings, node model.RouterSettings, log *slog.Logger) (*Source, error) {
	s := newSource(node, log)
	var err error
	s.Client, err = rpc.New("shunt l3-agent on "+node.Host, settings, log, s.endpoints()...)
	return s, err
}

func newSource(node model.RouterSettings, log *slog.Logger) *Source {
	return &Source{
		node: node, registered: make(chan struct{}), notices: make(chan model.RouterNotice), routers: map[model.RouterID][]string{},
		distributed: distributedRouters{
			routers: map[model.RouterID]*distributedRouter{}, ports: cache.NewNeighbours(log), listed: map[string]bool{},
		},
		haStates: newHAStates(), vpnRecords: newVPNRecords(), firewalls: newFirewalls(),
	}
}

// Run sends notices until ctx ends. An outage is never an error, but a server that is too old is.
func (s *Source) Run(ctx context.Context, notices chan<- model.RouterNotice) error {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	ended := make(chan error, 1)
	tasks.Go(func() {
		ended <- s.Keep(ctx, s.heartbeat, func() { s.resync(ctx) }, func(bool) { s.notify(ctx, model.RouterNotice{FullSync: true}) })
	})
	tasks.Go(func() { s.reportHAStates(ctx) })
	if s.node.Extensions.Firewall {
		tasks.Go(func() { s.pollFirewalls(ctx) })
		tasks.Go(func() { s.reportFirewalls(ctx) })
	}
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

func (s *Source) resync(ctx context.Context) {
	select {
	case <-s.registered:
		s.haStates.repeat()
		s.firewalls.losses.Add(1)
		s.notify(ctx, model.RouterNotice{FullSync: true})
	default:
		// The agent's first sync has been waiting for this.
		close(s.registered)
	}
}

func (s *Source) notify(ctx context.Context, notice model.RouterNotice) {
	if notice.FullSync {
		signal(s.firewalls.relist)
		s.firewallLogs.fresh.Store(false)
	}
	s.distributed.outdate(notice)
	s.send(ctx, notice)
}

func (s *Source) send(ctx context.Context, notice model.RouterNotice) {
	if s.notices == nil {
		return
	}
	notice.Request = rpc.RequestID(ctx)
	select {
	case s.notices <- notice:
	case <-ctx.Done():
	}
}

// SetCounts gives the figures for the next heartbeat.
func (s *Source) SetCounts(counts model.RouterCounts) {
	s.routersMu.Lock()
	defer s.routersMu.Unlock()
	s.counts = counts
}

func (s *Source) mode() model.AgentMode { return cmp.Or(s.node.Mode, model.ModeLegacy) }

func (s *Source) heartbeat() rpc.AgentState {
	s.routersMu.Lock()
	defer s.routersMu.Unlock()
	return rpc.AgentState{
		Binary: "neutron-l3-agent", Type: "L3 agent", Host: s.node.Host, Topic: agentTopic,
		AvailabilityZone: s.Settings.AvailabilityZone,
		Configurations: map[string]any{
			"agent_mode":                   s.mode(),
			"handle_internal_only_routers": s.node.InternalOnlyRouters,
			"interface_driver":             s.node.InterfaceDriver,
			"log_agent_heartbeats":         s.Settings.LogHeartbeats,
			"extensions":                   s.node.Extensions.Names(),
			"routers":                      s.counts.Routers,
			"ex_gw_ports":                  s.counts.Gateways,
			"interfaces":                   s.counts.Interfaces,
			"floating_ips":                 s.counts.FloatingIPs,
		},
	}
}
