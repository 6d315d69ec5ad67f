package l3

import (
	"context"
	"encoding/json"
	"maps"
	"sync"
	"sync/atomic"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/set"
)

// vpnStatuses has those of a router's services and connections, by their ids.
type vpnStatuses map[string]model.VPNStatus

func (w *wireVPNService) addStatuses(to vpnStatuses) vpnStatuses {
	statuses := vpnStatuses{string(w.ID): w.Status}
	for _, c := range w.Connections {
		statuses[string(c.ID)] = c.Status
	}
	maps.Copy(statuses, to)
	return statuses
}

// vpnRecords knows which statuses the server has, so that only news is reported.
type vpnRecords struct {
	// services is the last answer for the node, and outdated says that a later call has failed.
	services atomic.Pointer[[]json.RawMessage]
	outdated atomic.Bool

	mu sync.Mutex
	// told is what this agent has last reported. heard is what a fetch has found since, which may be older or newer.
	told, heard map[model.RouterID]vpnStatuses
}

func newVPNRecords() *vpnRecords {
	return &vpnRecords{told: map[model.RouterID]vpnStatuses{}, heard: map[model.RouterID]vpnStatuses{}}
}

func (r *vpnRecords) fetched(id model.RouterID, statuses vpnStatuses) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.heard, id)
	if statuses != nil {
		r.heard[id] = statuses
	}
}

// takeNews reports whether the server may have other statuses than these. If so, they count as unknown until told.
func (r *vpnRecords) takeNews(id model.RouterID, statuses vpnStatuses) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if maps.Equal(r.told[id], statuses) && (r.heard[id] == nil || maps.Equal(r.heard[id], statuses)) {
		return false
	}
	delete(r.told, id)
	delete(r.heard, id)
	return true
}

func (r *vpnRecords) setTold(id model.RouterID, statuses vpnStatuses) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.told[id] = statuses
}

type wireVPNStatus struct {
	Status model.VPNStatus `json:"status"`
	// LeavePending lets the status replace PENDING_CREATE.
	LeavePending bool `json:"updated_pending_status"`
}

type wireVPNServiceStatus struct {
	wireVPNStatus
	ID          model.VPNServiceID                      `json:"id"`
	Connections map[model.VPNConnectionID]wireVPNStatus `json:"ipsec_site_connections"`
}

// ReportVPN records the states of a router's connections, and of their services, if they are news.
func (s *Source) ReportVPN(ctx context.Context, router model.RouterID, states []model.VPNState) error {
	services, statuses := map[model.VPNServiceID]*wireVPNServiceStatus{}, vpnStatuses{}
	for _, state := range states {
		service := services[state.Service]
		if service == nil {
			service = &wireVPNServiceStatus{wireVPNStatus{model.VPNDown, true}, state.Service, map[model.VPNConnectionID]wireVPNStatus{}}
			services[state.Service] = service
		}
		if state.Loaded {
			service.Status = model.VPNActive
		}
		service.Connections[state.ID] = wireVPNStatus{state.Status, true}
		statuses[string(state.ID)], statuses[string(service.ID)] = state.Status, service.Status
	}
	if !s.vpnRecords.takeNews(router, statuses) || len(states) == 0 {
		return nil
	}
	var list []*wireVPNServiceStatus
	for _, id := range set.Sorted(services) {
		list = append(list, services[id])
	}
	err := s.Call(ctx, oslo.Request{Topic: vpnPluginTopic, Method: "update_status", Version: "1.0", Args: map[string]any{"status": list}}, nil)
	if err == nil {
		s.vpnRecords.setTold(router, statuses)
	}
	return err
}
