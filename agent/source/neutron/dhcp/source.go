// Package dhcp is the DHCP agent's source of desired state in a Neutron cloud.
//
// It keeps what the server has said of each network, and lays the server's notices of ports over that. A new port
// therefore costs no call but the one that reports it ready.
package dhcp

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

const agentTopic = "dhcp_agent"

// Source feeds the DHCP agent from a neutron-server.
type Source struct {
	*rpc.Client
	node model.DHCPSettings
	// registered is closed once the server knows this agent. Before that it would deny that it has any network.
	registered chan struct{}
	notices    chan model.DHCPNotice

	mu       sync.Mutex
	clock    moment
	networks map[model.NetworkID]*network
	// announced has the ready ports that a boot may be waiting for, and found the others.
	announced, found *reports
}

// New checks the settings.
func New(settings rpc.Settings, node model.DHCPSettings, log *slog.Logger) (*Source, error) {
	s := newSource(node)
	var err error
	s.Client, err = rpc.New("shunt dhcp-agent on "+node.Host, settings, log, s.endpoint())
	return s, err
}

func newSource(node model.DHCPSettings) *Source {
	return &Source{
		node: node, registered: make(chan struct{}), notices: make(chan model.DHCPNotice), networks: map[model.NetworkID]*network{},
		announced: newReports(), found: newReports(),
	}
}

// Run sends notices until ctx ends. An outage is never an error, but a server that is too old is.
func (s *Source) Run(ctx context.Context, notices chan<- model.DHCPNotice) error {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	ended := make(chan error, 1)
	tasks.Go(func() {
		ended <- s.Keep(ctx, s.heartbeat, func() { s.resync(ctx) }, func(bool) { s.notify(ctx, model.DHCPNotice{FullSync: true}) })
	})
	tasks.Go(func() { s.report(ctx, s.found) })
	for range reportingCalls {
		tasks.Go(func() { s.report(ctx, s.announced) })
	}
	for revision, seconds := uint64(0), time.Tick(time.Second); ; {
		var notice model.DHCPNotice
		select {
		case notice = <-s.notices:
		case now := <-seconds:
			s.announced.wake()
			s.found.wake()
			if notice.Changed = s.dueAgain(now); notice.Changed == nil {
				continue
			}
		case err := <-ended:
			return err
		}
		revision++
		notice.Revision = revision
		select {
		case notices <- notice:
		case <-ctx.Done():
		}
	}
}

func (s *Source) resync(ctx context.Context) {
	select {
	case <-s.registered:
		s.reportAllAgain()
		s.notify(ctx, model.DHCPNotice{FullSync: true})
	default:
		// The agent's first sync has been waiting for this.
		close(s.registered)
	}
}

func (s *Source) notify(ctx context.Context, notice model.DHCPNotice) {
	notice.Request = rpc.RequestID(ctx)
	select {
	case s.notices <- notice:
	case <-ctx.Done():
	}
}

func (s *Source) heartbeat() rpc.AgentState {
	s.mu.Lock()
	defer s.mu.Unlock()
	var networks, subnets, ports int
	for _, n := range s.networks {
		if n.served() {
			networks++
			subnets += len(n.info.local) + len(n.info.remote)
			ports += len(n.livePorts())
		}
	}
	return rpc.AgentState{
		Binary: "neutron-dhcp-agent", Type: "DHCP agent", Host: s.node.Host, Topic: agentTopic,
		AvailabilityZone: s.Settings.AvailabilityZone,
		Configurations: map[string]any{
			"dhcp_driver":          s.node.Driver,
			"dhcp_lease_duration":  s.node.LeaseSeconds,
			"log_agent_heartbeats": s.Settings.LogHeartbeats,
			"networks":             networks,
			"subnets":              subnets,
			"ports":                ports,
		},
	}
}
