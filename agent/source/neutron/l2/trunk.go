package l2

import (
	"context"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
)

// trunkTopic is also the namespace of its methods.
const trunkTopic = "trunk"

// subportsChanged pulls a trunk again. One that is being pulled for the first time may be that trunk.
func (v *view) subportsChanged(id model.TrunkID, request model.RequestID) {
	if t := v.cache.Trunks.Get(string(id)); t != nil {
		v.refetch(cache.TrunkQuery.For(t.Parent), request)
	}
	v.refetchUnanswered(cache.TrunkQuery)
}

func (s *Source) subportEndpoints() []oslo.Endpoint {
	type subportPush struct {
		Subports []rpc.Versioned[cache.Subport] `json:"resource_list"`
	}
	return rpc.PushEndpoints(rpc.Subport, s.node.Host, func(ctx context.Context, p subportPush) error {
		s.post(ctx, func() {
			for _, subport := range p.Subports {
				s.view.subportsChanged(subport.Data.Trunk, rpc.RequestID(ctx))
			}
		})
		return nil
	})
}

// noteTrunk takes the agent's word on a trunk.
func (v *view) noteTrunk(id model.TrunkID, state model.TrunkState) {
	if t := v.cache.Trunks.Get(string(id)); t != nil {
		if p := v.plugged[model.PortID(t.Parent)]; p != nil {
			p.trunkState = state
			v.trunkReports.Add(model.PortID(t.Parent))
		}
	}
}

// startTrunkReport makes one call at a time: binding subports resets the trunk's status, which must then follow.
func (s *Source) startTrunkReport(ctx context.Context) {
	reports := s.view.trunkReports
	for !s.reportingTrunk {
		parents := reports.Take(1)
		if parents == nil {
			return
		}
		parent := parents[0]
		p := s.view.plugged[parent]
		if p == nil || p.sent == nil || p.sent.Trunk == nil {
			reports.Drop(parent)
			continue
		}
		s.reportingTrunk = true
		id, unbound, state := p.sent.Trunk.ID, p.unboundSubports, p.trunkState
		s.inBackground(ctx, func() error { return s.reportTrunk(ctx, id, unbound, state) }, func(err error) {
			s.reportingTrunk = false
			reports.Finish(parent, err)
		})
	}
}

// reportTrunk takes an empty state for a trunk that the agent has not got to yet.
func (s *Source) reportTrunk(ctx context.Context, id model.TrunkID, unbound []cache.Subport, state model.TrunkState) error {
	call := func(method string, args map[string]any, result any) error {
		return s.Call(ctx, oslo.Request{Topic: trunkTopic, Namespace: trunkTopic, Method: method, Version: "1.0", Args: args}, result)
	}
	if len(unbound) > 0 {
		var bound map[model.TrunkID][]struct{}
		if err := call("update_subport_bindings", map[string]any{"subports": unbound}, &bound); err != nil {
			return err
		}
		if len(bound[id]) < len(unbound) {
			s.Log.Warn("neutron-server could not bind all subports of a trunk to this node", "trunk", id)
			state = model.TrunkDegraded
		}
	}
	if state == "" {
		return nil
	}
	return call("update_trunk_status", map[string]any{"trunk_id": id, "status": state}, nil)
}
