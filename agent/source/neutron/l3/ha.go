package l3

import (
	"context"
	"errors"
	"sync"
	"time"

	"shunt/agent/backoff"
	"shunt/agent/model"
	"shunt/agent/oslo"
)

// vrrp returns nil if the node runs no VRRP for the router.
func (d routerDecoder) vrrp(w *wireRouter) (*model.VRRP, error) {
	if !w.HA || w.HAPort == nil || w.Distributed && d.mode != model.ModeDVRSNAT {
		return nil, nil
	}
	if w.VRID == 0 {
		return nil, errors.New("ha_vr_id is missing")
	}
	port, err := d.port(w.HAPort)
	return &model.VRRP{Port: port, Wired: w.HAPort.Status == "ACTIVE", ID: w.VRID, Priority: w.Priority}, err
}

// ResetHAPorts has the server mark this node's HA ports DOWN. The L2 agent reports each up once it is wired again.
func (s *Source) ResetHAPorts(ctx context.Context) error {
	if mode := s.mode(); mode != model.ModeLegacy && mode != model.ModeDVRSNAT {
		return nil
	}
	if err := s.awaitRegistration(ctx); err != nil {
		return err
	}
	// The count is cheap, while the reset reads every HA port of the cloud.
	var count int
	args := map[string]string{"host": s.node.Host}
	err := s.Call(ctx, oslo.Request{Topic: pluginTopic, Method: "get_host_ha_router_count", Version: "1.11", Args: args}, &count)
	if err != nil || count == 0 {
		return err
	}
	return s.Call(ctx, oslo.Request{Topic: pluginTopic, Method: "update_all_ha_network_port_statuses", Version: "1.10", Args: args}, nil)
}

// SetHAState has the state reported. It does not block.
func (s *Source) SetHAState(id model.RouterID, state model.HAState) { s.haStates.set(id, state) }

// reportHAStates runs until ctx ends. One call at a time keeps the states in order, and unlike a cast it shows a loss.
func (s *Source) reportHAStates(ctx context.Context) {
	retries := backoff.Backoff{Min: time.Second, Max: 30 * time.Second}
	for ctx.Err() == nil {
		batch, next := s.haStates.take(time.Now())
		if len(batch) == 0 {
			var due <-chan time.Time
			if !next.IsZero() {
				due = time.After(time.Until(next))
			}
			select {
			case <-ctx.Done():
			case <-s.haStates.wake:
			case <-due:
			}
			continue
		}
		err := s.Call(ctx, oslo.Request{
			Topic: pluginTopic, Method: "update_ha_routers_states", Version: "1.5",
			Args: map[string]any{"host": s.node.Host, "states": batch},
		}, nil)
		if err == nil {
			retries.Reset()
		} else if ctx.Err() == nil {
			s.Log.Warn("cannot report the states of HA routers; retrying", "error", err)
			s.haStates.failed(batch, time.Now().Add(retries.Next()))
		}
	}
}

// maxHAStates keeps a call short: the server binds every port of each router that has become active.
const maxHAStates = 16

var wireHAStates = map[model.HAState]string{model.HAPrimary: "active", model.HABackup: "standby"}

// haStates holds this node's state in each of its HA routers, and knows which the server is yet to be told.
type haStates struct {
	// wake says that a report may have become due.
	wake chan struct{}

	mu      sync.Mutex
	reports map[model.RouterID]haReport
}

type haReport struct {
	state model.HAState
	// due is zero once the state has been sent.
	due time.Time
}

func (h *haStates) set(id model.RouterID, state model.HAState) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.reports == nil {
		h.reports = map[model.RouterID]haReport{}
	}
	if state == model.HANone {
		delete(h.reports, id)
	} else {
		h.schedule(id, state, time.Now())
	}
}

func (h *haStates) schedule(id model.RouterID, state model.HAState, due time.Time) {
	h.reports[id] = haReport{state, due}
	select {
	case h.wake <- struct{}{}:
	default:
	}
}

// compare has a state sent again if the server has another on record.
func (h *haStates) compare(id model.RouterID, recorded string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if report, ok := h.reports[id]; ok && report.due.IsZero() && wireHAStates[report.state] != recorded {
		h.schedule(id, report.state, time.Now())
	}
}

// repeat has every state sent again. The server marks the routers of an agent that it takes for dead as standby.
func (h *haStates) repeat() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for id, report := range h.reports {
		h.schedule(id, report.state, time.Now())
	}
}

// take returns states that are due. If there are none, next is when one will be, or zero.
func (h *haStates) take(now time.Time) (batch map[model.RouterID]string, next time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	batch = map[model.RouterID]string{}
	for id, report := range h.reports {
		switch {
		case report.due.IsZero():
		case !report.due.After(now) && len(batch) < maxHAStates:
			batch[id], h.reports[id] = wireHAStates[report.state], haReport{state: report.state}
		case next.IsZero() || report.due.Before(next):
			next = report.due
		}
	}
	return batch, next
}

// failed puts a batch back, but for the routers whose state has changed since.
func (h *haStates) failed(batch map[model.RouterID]string, retry time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for id := range batch {
		if report, ok := h.reports[id]; ok && report.due.IsZero() {
			h.schedule(id, report.state, retry)
		}
	}
}
