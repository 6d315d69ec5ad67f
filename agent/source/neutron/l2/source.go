// Package l2 is the L2 agent's source of desired state in a Neutron cloud.
package l2

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
)

// Source feeds the L2 agent from a neutron-server.
type Source struct {
	*rpc.Client
	node model.SwitchSettings

	// inbox takes what handlers and finished calls want done in Run's goroutine.
	inbox chan func()
	tasks sync.WaitGroup

	// eventsMu guards what Notify and the heartbeat share with Run.
	eventsMu     sync.Mutex
	events       []model.SwitchEvent
	capabilities model.Capabilities
	devices      int
	notified     chan struct{}

	// The rest belongs to Run's goroutine.
	cache   *cache.Cache
	view    *view
	tunnels *tunnels
	// tunnelRequests has those behind the messages about tunnels since the last update.
	tunnelRequests model.Requests
	// registered says that the server knows this agent, without which it would neither bind ports nor send entries.
	registered bool
	pulling    map[*cache.Kind]int
	reports    portReports
	// tunnelSyncs has the tunnel types that are yet to be announced.
	tunnelSyncs    *rpc.Backlog[model.NetworkType]
	dvr            dvrMACs
	reportingTrunk bool
	release        releaseProbe
	// initial has the ports of the first event that are yet to be answered. It is nil before that event.
	initial map[model.PortID]bool
	// syncedAt is when the last of them was answered.
	syncedAt      time.Time
	tunnelsSynced bool
	revision      uint64
}

// New checks the settings. Nothing is dialled before the agent's first event.
func New(settings rpc.Settings, node model.SwitchSettings, log *slog.Logger) (*Source, error) {
	s := &Source{
		node:        node,
		inbox:       make(chan func(), 256),
		notified:    make(chan struct{}, 1),
		cache:       cache.New(node.Host, node.Firewall, log),
		pulling:     map[*cache.Kind]int{},
		tunnels:     newTunnels(node.Tunnels),
		reports:     portReports{states: map[model.PortID]model.PortState{}, backlog: rpc.NewBacklog[model.PortID]()},
		tunnelSyncs: rpc.NewBacklog[model.NetworkType](),
		dvr:         dvrMACs{fetches: rpc.NewBacklog[string]()},
	}
	s.view = newView(s.cache, node)
	var err error
	s.Client, err = rpc.New("shunt l2-agent on "+node.Host, settings, log, s.endpoints()...)
	return s, err
}

// Notify tells the source what happened on the node. It never blocks.
func (s *Source) Notify(event model.SwitchEvent) {
	s.eventsMu.Lock()
	s.events = append(s.events, event)
	if event.Capabilities != nil {
		s.capabilities = *event.Capabilities
	}
	s.eventsMu.Unlock()
	select {
	case s.notified <- struct{}{}:
	default:
	}
}

// Run sends updates until ctx ends. An outage is never an error: the agent just hears nothing.
// A server that is too old is one.
func (s *Source) Run(ctx context.Context, updates chan<- model.SwitchUpdate) error {
	// The first event shows that the bridges are there. A heartbeat before it would invite ports too early.
	select {
	case <-s.notified:
	case <-ctx.Done():
		return nil
	}
	defer s.tasks.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	ended := make(chan error, 1)
	s.tasks.Go(func() {
		refresh := func(routine bool) { s.post(ctx, func() { s.refresh(ctx, routine) }) }
		ended <- s.Keep(ctx, s.heartbeat, func() { s.post(ctx, s.resync) }, refresh)
	})

	retries, sweeps := time.NewTicker(500*time.Millisecond), time.NewTicker(cache.Retention/10)
	defer retries.Stop()
	defer sweeps.Stop()
	for {
		s.takeEvents()
		if update, ok := s.nextUpdate(); ok {
			select {
			case updates <- update:
			case <-ctx.Done():
				return nil
			}
		}
		if s.registered && s.Online() {
			s.startPulls(ctx)
			s.startTunnelSync(ctx)
			s.startDVRFetch(ctx)
			s.startReport(ctx)
			s.startTrunkReport(ctx)
			s.startReleaseProbe(ctx)
			s.startFirewallFetches(ctx)
			s.startFirewallReport(ctx)
		}
		select {
		case err := <-ended:
			return err
		case do := <-s.inbox:
			do()
			// A burst makes one update.
			for range len(s.inbox) {
				(<-s.inbox)()
			}
		case <-s.notified:
		case <-retries.C:
		case now := <-sweeps.C:
			s.cache.Sweep(now.Add(-cache.Retention), s.view.needs)
		}
	}
}

// post has Run's goroutine call do, unless ctx ends first.
func (s *Source) post(ctx context.Context, do func()) {
	select {
	case s.inbox <- do:
	case <-ctx.Done():
	}
}

func (s *Source) resync() {
	s.registered = true
	s.view.resync()
	s.reports.backlog.RetryNow()
	s.tunnelSyncs.RetryNow()
	for _, kind := range s.node.Tunnels.Types {
		s.tunnelSyncs.Add(kind)
	}
	for _, f := range s.tunnels.networks {
		f.stale = true
	}
	if s.node.DistributedRouting {
		s.dvr.fetches.RetryNow()
		s.dvr.fetches.Add(s.node.Host)
	}
}

func (s *Source) takeEvents() {
	s.eventsMu.Lock()
	defer s.eventsMu.Unlock()
	for _, event := range s.events {
		if s.initial == nil {
			s.initial = map[model.PortID]bool{}
			for id := range event.Ports {
				s.initial[id] = true
			}
		}
		for _, id := range event.Replugged {
			s.reports.replug(id)
		}
		for id, state := range event.Ports {
			switch state {
			case model.PortPlugged:
				s.view.plug(id)
			case model.PortUnplugged:
				s.view.unplug(id)
			case model.PortUp, model.PortDown:
				if p := s.view.plugged[id]; p != nil {
					p.firewall.applied = event.Revision
				}
			}
			s.reports.note(id, state)
			// The agent may have said so before it heard that the port has left.
			if p := s.view.plugged[id]; p != nil && p.answered && p.sent == nil {
				s.reports.withdraw(id)
			}
		}
		for id, state := range event.Trunks {
			s.view.noteTrunk(id, state)
		}
	}
	s.events, s.devices = nil, len(s.view.plugged)
}

func (s *Source) nextUpdate() (u model.SwitchUpdate, changed bool) {
	if s.view.update(&u) {
		s.tunnels.follow(s.view.plugged, &u)
	}
	for id, p := range u.Ports {
		if p == nil {
			s.reports.withdraw(id)
		}
	}
	s.tunnels.update(&u)
	u.DVRMACs, u.Release = s.dvr.changed(), s.Release()
	if len(u.Forwarding)+len(u.Tunnels) > 0 {
		u.Requests.Add(s.tunnelRequests...)
	}
	s.tunnelRequests = nil
	changed = len(u.Ports)+len(u.Groups)+len(u.AddressSets)+len(u.Forwarding)+len(u.Tunnels)+len(u.Requests) > 0 ||
		u.DVRMACs != nil || u.Names != nil || u.Release != s.release.sent
	s.release.sent = u.Release

	for id := range s.initial {
		if p := s.view.plugged[id]; p == nil || p.answered {
			delete(s.initial, id)
		}
	}
	if s.syncedAt.IsZero() && s.registered && len(s.initial) == 0 && (s.dvr.known != nil || !s.node.DistributedRouting) {
		s.syncedAt, changed = time.Now(), true
	}
	u.Synced = !s.syncedAt.IsZero()
	if u.Synced && !s.tunnelsSynced && s.tunnelsComplete() {
		s.tunnelsSynced, changed = true, true
	}
	u.TunnelsSynced = s.tunnelsSynced
	if changed {
		s.revision++
	}
	u.Revision = s.revision
	for id := range u.Ports {
		s.view.plugged[id].firewall.sent = u.Revision
	}
	return u, changed
}

// wiringPatience is how long TunnelsSynced waits for a port that the agent says nothing about, such as one that has
// no OpenFlow port number.
const wiringPatience = time.Minute

// tunnelsComplete reports whether every entry that the server is going to send for the first ports is in.
func (s *Source) tunnelsComplete() bool {
	if !s.node.Tunnels.L2Population {
		return s.tunnels.allListed()
	}
	patient := time.Since(s.syncedAt) < wiringPatience
	for id, p := range s.view.plugged {
		f, state := s.fdbOf(p), s.reports.states[id]
		if f != nil && !f.asked && (state == model.PortUp || state == model.PortPlugged && patient) {
			return false
		}
	}
	return true
}

// fdbOf returns nil unless p is on a network that l2population serves.
func (s *Source) fdbOf(p *pluggedPort) *fdb {
	if p == nil || p.sent == nil {
		return nil
	}
	return s.tunnels.networks[p.sent.Network]
}
