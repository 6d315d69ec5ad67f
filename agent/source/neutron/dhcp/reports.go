package dhcp

import (
	"context"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/rpc"
)

const (
	// maxReport is how many ports one call names, as in the stock agent.
	maxReport = 64
	// reportingCalls is how many calls for announced ports may be under way. The server takes a second over one that is
	// not bound yet.
	reportingCalls = 4
)

// reports has the ports that the server is yet to be told are ready. It does not make a port ACTIVE before that.
type reports struct {
	// backlog needs the source's lock.
	backlog *rpc.Backlog[*port]
	woken   chan struct{}
}

func newReports() *reports { return &reports{rpc.NewBacklog[*port](), make(chan struct{}, 1)} }

func (r *reports) wake() {
	select {
	case r.woken <- struct{}{}:
	default:
	}
}

// SetReady has those of the ports reported that have not been, unless they have changed since the agent was given them.
func (s *Source) SetReady(id model.NetworkID, ports []model.DHCPPort) {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.networks[id]
	if n == nil || n.outdated() {
		return // The agent has been told, and will be back.
	}
	for _, served := range ports {
		p := n.ports[served.ID]
		if p == nil || p.ready || p.value == nil || p.value.Version != served.Version {
			continue
		}
		r := s.found
		if p.announced {
			r = s.announced
		}
		p.ready, p.announced = true, false
		r.backlog.Add(p)
		r.wake()
	}
}

// reportAllAgain is for when notices may have been lost: a port may have changed and changed back.
func (s *Source) reportAllAgain() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, n := range s.networks {
		for _, p := range n.livePorts() {
			s.renew(p, *p.value)
		}
		// What is known may be out of date, so nothing is reported before the network has been fetched.
		n.doubted = s.now()
	}
	s.announced.backlog.RetryNow()
	s.found.backlog.RetryNow()
}

// report makes one call at a time, until ctx ends.
func (s *Source) report(ctx context.Context, r *reports) {
	for ctx.Err() == nil {
		batch, ids := s.take(r)
		if len(batch) == 0 {
			select {
			case <-ctx.Done():
			case <-r.woken:
			}
			continue
		}
		err := s.Call(ctx, oslo.Request{
			Topic: rpc.PluginTopic, Method: "dhcp_ready_on_ports", Version: "1.5", Args: map[string]any{"port_ids": ids},
		}, nil)
		if err != nil && ctx.Err() == nil {
			s.Log.Warn("cannot report ports as ready; trying again", "ports", len(ids), "error", err)
		}
		s.locked(func() {
			for _, p := range batch {
				r.backlog.Finish(p, err)
			}
		})
	}
}

// take leaves out the ports that have changed or gone while they waited.
func (s *Source) take(r *reports) (batch []*port, ids []model.PortID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(batch) == 0 {
		due := r.backlog.Take(maxReport)
		if len(due) == 0 {
			break
		}
		for _, p := range due {
			if p.ready && p.value != nil {
				batch, ids = append(batch, p), append(ids, p.value.ID)
			} else {
				r.backlog.Drop(p)
			}
		}
	}
	return batch, ids
}
