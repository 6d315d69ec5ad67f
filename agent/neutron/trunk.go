package neutron

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"shunt/agent/model"
	"shunt/agent/oslo"
)

// trunkTopic is also the namespace of its methods.
const trunkTopic = "trunk"

type wireSubport struct {
	Port  model.PortID      `json:"port_id"`
	Trunk model.TrunkID     `json:"trunk_id"`
	Type  model.NetworkType `json:"segmentation_type"`
	VLAN  model.SegmentID   `json:"segmentation_id"`
}

type trunk struct {
	parent string
	// subports is sorted by VLAN.
	subports []wireSubport
}

// decodeTrunk returns the subports that it could read, even with an error.
func decodeTrunk(o object) (*trunk, error) {
	var w struct {
		Parent   string                   `json:"port_id"`
		Subports []versioned[wireSubport] `json:"sub_ports"`
	}
	if err := json.Unmarshal(o.fields, &w); err != nil {
		return nil, err
	}
	t := &trunk{parent: w.Parent}
	var skipped error
	first, last := model.NetworkVLAN.IDRange()
	for _, subport := range w.Subports {
		s := subport.Data
		if err := checkIDs(string(s.Port)); err != nil {
			skipped = err
		} else if s.Type != model.NetworkVLAN || s.VLAN < first || s.VLAN > last {
			skipped = fmt.Errorf("subport %s: %.16q %d is not a VLAN", s.Port, s.Type, s.VLAN)
		} else {
			t.subports = append(t.subports, s)
		}
	}
	slices.SortFunc(t.subports, func(a, b wireSubport) int { return cmp.Compare(a.VLAN, b.VLAN) })
	return t, skipped
}

// addTrunk needs the subports' own ports too, for their MACs and their bindings.
func (c *composition) addTrunk() {
	// While the server binds a port anew, nothing says that it is a parent.
	if !c.source.parent && (!c.source.rebinding || c.former.Trunk == nil) {
		return
	}
	parent := string(c.port.ID)
	complete := c.has(query{trunkQuery, parent})
	for id, t := range c.cache.trunks.byGroup[parent] {
		c.port.Trunk = &model.Trunk{ID: model.TrunkID(id)}
		for _, s := range t.subports {
			complete = c.has(query{portQuery, string(s.Port)}) && complete
			p := c.cache.ports.get(string(s.Port))
			if p == nil {
				continue
			}
			c.port.Trunk.Subports = append(c.port.Trunk.Subports, model.Subport{Port: s.Port, MAC: p.MAC, VLAN: s.VLAN})
			if c.source.bindsSubports && (p.host != c.cache.host || !p.local) {
				c.unbound = append(c.unbound, s)
			}
		}
	}
	if !complete {
		c.port.Trunk, c.unbound = c.former.Trunk, nil
	}
}

// subportsChanged pulls a trunk again. One that is being pulled for the first time may be that trunk.
func (v *view) subportsChanged(id model.TrunkID, request model.RequestID) {
	if t := v.cache.trunks.get(string(id)); t != nil {
		v.refetch(query{trunkQuery, t.parent}, request)
	}
	v.refetchUnanswered(trunkQuery)
}

func (s *SwitchSource) subportEndpoints() []oslo.Endpoint {
	type subportPush struct {
		Subports []versioned[wireSubport] `json:"resource_list"`
	}
	return pushEndpoints(subportResource, s.node.Host, func(ctx context.Context, p subportPush) error {
		s.post(ctx, func() {
			for _, subport := range p.Subports {
				s.view.subportsChanged(subport.Data.Trunk, requestID(ctx))
			}
		})
		return nil
	})
}

// noteTrunk takes the agent's word on a trunk.
func (v *view) noteTrunk(id model.TrunkID, state model.TrunkState) {
	if t := v.cache.trunks.get(string(id)); t != nil {
		if p := v.plugged[model.PortID(t.parent)]; p != nil {
			p.trunkState = state
			v.trunkReports.add(model.PortID(t.parent))
		}
	}
}

// startTrunkReport makes one call at a time: binding subports resets the trunk's status, which must then follow.
func (s *SwitchSource) startTrunkReport(ctx context.Context) {
	reports := s.view.trunkReports
	for !s.reportingTrunk {
		parents := reports.take(1)
		if parents == nil {
			return
		}
		parent := parents[0]
		p := s.view.plugged[parent]
		if p == nil || p.sent == nil || p.sent.Trunk == nil {
			reports.drop(parent)
			continue
		}
		s.reportingTrunk = true
		id, unbound, state := p.sent.Trunk.ID, p.unboundSubports, p.trunkState
		s.inBackground(ctx, func() error { return s.reportTrunk(ctx, id, unbound, state) }, func(err error) {
			s.reportingTrunk = false
			if err != nil {
				reports.retry(parent, !unreachable(err))
			} else {
				reports.succeeded(parent)
			}
		})
	}
}

// reportTrunk takes an empty state for a trunk that the agent has not got to yet.
func (s *SwitchSource) reportTrunk(ctx context.Context, id model.TrunkID, unbound []wireSubport, state model.TrunkState) error {
	call := func(method string, args map[string]any, result any) error {
		return s.call(ctx, oslo.Request{Topic: trunkTopic, Namespace: trunkTopic, Method: method, Version: "1.0", Args: args}, result)
	}
	if len(unbound) > 0 {
		var bound map[model.TrunkID][]struct{}
		if err := call("update_subport_bindings", map[string]any{"subports": unbound}, &bound); err != nil {
			return err
		}
		if len(bound[id]) < len(unbound) {
			s.log.Warn("neutron-server could not bind all subports of a trunk to this node", "trunk", id)
			state = model.TrunkDegraded
		}
	}
	if state == "" {
		return nil
	}
	return call("update_trunk_status", map[string]any{"trunk_id": id, "status": state}, nil)
}
