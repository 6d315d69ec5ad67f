package neutron

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"shunt/agent/model"
)

// SwitchSource feeds the L2 agent from a neutron-server.
type SwitchSource struct {
	*link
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
	cache   *cache
	view    *view
	tunnels *tunnels
	// tunnelRequests has those behind the messages about tunnels since the last update.
	tunnelRequests model.Requests
	// registered says that the server knows this agent, without which it would neither bind ports nor send entries.
	registered bool
	pulling    [queryKinds]int
	reports    portReports
	// tunnelSyncs has the tunnel types that are yet to be announced.
	tunnelSyncs    *backlog[model.NetworkType]
	dvr            dvrMACs
	reportingTrunk bool
	// initial has the ports of the first event that are yet to be answered. It is nil before that event.
	initial map[model.PortID]bool
	// syncedAt is when the last of them was answered.
	syncedAt      time.Time
	tunnelsSynced bool
	revision      uint64
}

// NewSwitchSource checks the settings. Nothing is dialled before the agent's first event.
func NewSwitchSource(settings Settings, node model.SwitchSettings, log *slog.Logger) (*SwitchSource, error) {
	s := &SwitchSource{
		node:        node,
		inbox:       make(chan func(), 256),
		notified:    make(chan struct{}, 1),
		cache:       newCache(node, log),
		tunnels:     newTunnels(node.Tunnels),
		reports:     portReports{states: map[model.PortID]model.PortState{}, backlog: newBacklog[model.PortID]()},
		tunnelSyncs: newBacklog[model.NetworkType](),
		dvr:         dvrMACs{fetches: newBacklog[string]()},
	}
	s.view = newView(s.cache, node)
	settings.Broker.Name = "shunt l2-agent on " + node.Host
	var err error
	if s.link, err = newLink(settings, log, s.endpoints()); err != nil {
		return nil, err
	}
	return s, nil
}

// Notify tells the source what happened on the node. It never blocks.
func (s *SwitchSource) Notify(event model.SwitchEvent) {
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
func (s *SwitchSource) Run(ctx context.Context, updates chan<- model.SwitchUpdate) error {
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
		ended <- s.keep(ctx, s.heartbeat, func() { s.post(ctx, s.resync) }, func() { s.post(ctx, s.view.refresh) })
	})

	retries, sweeps := time.NewTicker(500*time.Millisecond), time.NewTicker(retention/10)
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
		if s.registered && s.conn.Err() == nil {
			s.startPulls(ctx)
			s.startTunnelSync(ctx)
			s.startDVRFetch(ctx)
			s.startReport(ctx)
			s.startTrunkReport(ctx)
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
			s.cache.sweep(now.Add(-retention), s.view.needs)
		}
	}
}

// post has Run's goroutine call do, unless ctx ends first.
func (s *SwitchSource) post(ctx context.Context, do func()) {
	select {
	case s.inbox <- do:
	case <-ctx.Done():
	}
}

func (s *SwitchSource) resync() {
	s.registered = true
	s.view.resync()
	s.reports.backlog.forgive()
	s.tunnelSyncs.forgive()
	for _, kind := range s.node.Tunnels.Types {
		s.tunnelSyncs.add(kind)
	}
	for _, f := range s.tunnels.networks {
		f.stale = true
	}
	if s.node.DistributedRouting {
		s.dvr.fetches.forgive()
		s.dvr.fetches.add(s.node.Host)
	}
}

func (s *SwitchSource) takeEvents() {
	s.eventsMu.Lock()
	defer s.eventsMu.Unlock()
	for _, event := range s.events {
		if s.initial == nil {
			s.initial = map[model.PortID]bool{}
			for id := range event.Ports {
				s.initial[id] = true
			}
		}
		for id, state := range event.Ports {
			switch state {
			case model.PortPlugged:
				s.view.plug(id)
			case model.PortUnplugged:
				s.view.unplug(id)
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

func (s *SwitchSource) nextUpdate() (u model.SwitchUpdate, changed bool) {
	if s.view.update(&u) {
		s.tunnels.follow(s.view.plugged, &u)
	}
	for id, p := range u.Ports {
		if p == nil {
			s.reports.withdraw(id)
		}
	}
	s.tunnels.update(&u)
	u.DVRMACs = s.dvr.changed()
	if len(u.Forwarding)+len(u.Tunnels) > 0 {
		u.Requests.Add(s.tunnelRequests...)
	}
	s.tunnelRequests = nil
	changed = len(u.Ports)+len(u.Groups)+len(u.AddressSets)+len(u.Forwarding)+len(u.Tunnels)+len(u.Requests) > 0 ||
		u.DVRMACs != nil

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
	return u, changed
}

// wiringPatience is how long TunnelsSynced waits for a port that the agent says nothing about, such as one that has
// no OpenFlow port number.
const wiringPatience = time.Minute

// tunnelsComplete reports whether every entry that the server is going to send for the first ports is in.
func (s *SwitchSource) tunnelsComplete() bool {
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
func (s *SwitchSource) fdbOf(p *pluggedPort) *fdb {
	if p == nil || p.sent == nil {
		return nil
	}
	return s.tunnels.networks[p.sent.Network]
}
