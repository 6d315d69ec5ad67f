package l3

import (
	"context"
	"errors"
	"sync"
	"time"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/rpc"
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
	for retries := time.Tick(time.Second); ctx.Err() == nil; {
		batch := s.haStates.take()
		if len(batch) == 0 {
			select {
			case <-ctx.Done():
			case <-s.haStates.wake:
			case <-retries:
			}
			continue
		}
		err := s.Call(ctx, oslo.Request{
			Topic: pluginTopic, Method: "update_ha_routers_states", Version: "1.5",
			Args: map[string]any{"host": s.node.Host, "states": batch},
		}, nil)
		if err != nil && ctx.Err() == nil {
			s.Log.Warn("cannot report the states of HA routers; retrying", "error", err)
		}
		s.haStates.finish(batch, err)
	}
}

// maxHAStates keeps a call short: the server binds every port of each router that has become active.
const maxHAStates = 16

var wireHAStates = map[model.HAState]string{model.HAPrimary: "active", model.HABackup: "standby"}

// haStates holds this node's state in each of its HA routers, and knows which the server is yet to be told.
type haStates struct {
	// wake says that a state has changed.
	wake chan struct{}

	mu     sync.Mutex
	states map[model.RouterID]string
	untold *rpc.Backlog[model.RouterID]
}

func newHAStates() *haStates {
	return &haStates{wake: make(chan struct{}, 1), states: map[model.RouterID]string{}, untold: rpc.NewBacklog[model.RouterID]()}
}

func (h *haStates) set(id model.RouterID, state model.HAState) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.untold.Drop(id)
	if state == model.HANone {
		delete(h.states, id)
		return
	}
	h.states[id] = wireHAStates[state]
	h.untold.Add(id)
	select {
	case h.wake <- struct{}{}:
	default:
	}
}

// compare has a state sent again if the server has another on record.
func (h *haStates) compare(id model.RouterID, recorded string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if state, ok := h.states[id]; ok && state != recorded {
		h.untold.Add(id)
	}
}

// repeat has every state sent again. The server marks the routers of an agent that it takes for dead as standby.
func (h *haStates) repeat() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.untold.RetryNow()
	for id := range h.states {
		h.untold.Add(id)
	}
}

func (h *haStates) take() map[model.RouterID]string {
	h.mu.Lock()
	defer h.mu.Unlock()
	batch := map[model.RouterID]string{}
	for _, id := range h.untold.Take(maxHAStates) {
		batch[id] = h.states[id]
	}
	return batch
}

// finish puts a batch that has failed back, but for the routers whose state has changed since.
func (h *haStates) finish(batch map[model.RouterID]string, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for id, state := range batch {
		if h.states[id] == state {
			h.untold.Finish(id, err)
		}
	}
}
