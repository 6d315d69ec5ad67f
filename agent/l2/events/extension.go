package events

import (
	"context"
	"log/slog"
	"maps"
	"sync"

	"shunt/agent/l2/apply"
	"shunt/agent/l2/plan"
	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/policy"
	"shunt/agent/set"
	"shunt/flows"
)

// Extension plans and keeps the flows and meters by which a Hub gets its packets. It belongs to the agent's loop.
type Extension struct {
	hub      *Hub
	subjects map[model.PortID]*subject
	// interests has those of the ports that are logged or watched.
	interests map[model.PortID]flows.Interest
	// uncompiled has the ports whose flows are behind their interests, and untold those that the fast path is behind with.
	uncompiled, untold set.Of[model.PortID]
	// planned counts the changes to the watchers that the plan has followed. written has those that are in OVS, by the count
	// of finished barriers at which they are in force.
	planned, lastWritten uint64
	written              map[uint64]uint64

	meters apply.Meters
	wanted map[flows.MeterID]vswitch.PortMeter
	// lacking has the meters that could not be made, and leftOut those that the flows were compiled without.
	lacking, leftOut set.Of[flows.MeterID]
}

// NewExtension returns an extension that knows no port.
func NewExtension(hub *Hub) *Extension {
	return &Extension{
		hub: hub, subjects: map[model.PortID]*subject{}, interests: map[model.PortID]flows.Interest{}, written: map[uint64]uint64{},
		meters: apply.Meters{Owns: flows.MeterID.LimitsReports}, wanted: map[flows.MeterID]vswitch.PortMeter{},
	}
}

// Devices follows the ports and the watchers, and numbers the meters. All ports give their numbers up before any takes
// one, since a number may pass between them.
func (e *Extension) Devices(pass *plan.Pass) *plan.Devices {
	var changed set.Of[model.PortID]
	filters, version := e.hub.filters()
	if version != e.planned {
		e.planned = version
		changed.Add(set.Sorted(e.subjects)...)
	}
	for _, p := range pass.Ports {
		changed.Add(p.ID)
	}
	for id := range changed {
		if _, had := e.interests[id]; had {
			for _, punt := range flows.ReportPunts {
				delete(e.wanted, punt.Meter(e.subjects[id].number))
			}
			delete(e.interests, id)
			e.touch(id)
		}
	}
	for _, p := range pass.Ports {
		set.Store(e.subjects, p.ID, subjectOf(pass, p), p.Device.OFPort != 0)
	}
	for id := range changed {
		if s := e.subjects[id]; s != nil {
			e.want(s, s.interest(filters))
		}
	}
	if len(e.uncompiled) > 0 || len(e.interests) > 0 && len(pass.Changed.AddressSets) > 0 {
		e.hub.observe(e.observed(pass.State.AddressSets))
	}
	return nil
}

func subjectOf(pass *plan.Pass, p plan.Port) *subject {
	s := &subject{id: p.ID, number: p.Device.OFPort, port: p.Wired.Port, filtered: p.IsWired() && pass.Compiler.Filters(p.Wired)}
	groups := p.Wired.SecurityGroups
	s.rules = sync.OnceValue(func() policy.Port { return policy.OfGroups(groups) })
	if !s.filtered && p.IsWired() && p.Wired.Filtered() && len(p.Wired.Logs) > 0 {
		pass.Log(slog.LevelWarn, "a port is not logged, because that takes the firewall driver openvswitch", slog.Any("port", p.ID))
	}
	return s
}

func (e *Extension) touch(id model.PortID) {
	e.uncompiled.Add(id)
	e.untold.Add(id)
}

func (e *Extension) want(s *subject, interest flows.Interest) {
	for _, punt := range flows.ReportPunts {
		if interest.Wants(punt) {
			e.interests[s.id], e.wanted[punt.Meter(s.number)] = interest, vswitch.PortMeter{Meter: e.hub.limit, Port: s.id}
			e.touch(s.id)
		}
	}
}

func (e *Extension) observed(sets policy.Sets) observed {
	o := observed{ports: make(map[model.OFPort]*subject, len(e.interests)), sets: maps.Clone(sets)}
	for id := range e.interests {
		o.ports[e.subjects[id].number] = e.subjects[id]
	}
	return o
}

// Shared returns the flows that have changed. They decide nothing, so they suspend no port. A port whose meter is missing
// goes without them, and the pass fails.
func (e *Extension) Shared(pass *plan.Pass) (shared plan.Shared) {
	for id, meter := range e.wanted {
		if e.lacking.Has(id) != e.leftOut.Has(id) {
			e.uncompiled.Add(meter.Port)
		}
	}
	e.leftOut = maps.Clone(e.lacking)
	for id := range e.uncompiled {
		grant := plan.Grant{Bridge: pass.Integration, Unit: flows.Unit("reports of port " + id)}
		for _, punt := range flows.ReportPunts {
			if s := e.subjects[id]; s != nil && !e.lacking.Has(punt.Meter(s.number)) {
				grant.Flows = append(grant.Flows, e.interests[id].Flows(punt, s.number)...)
			}
		}
		shared.Grants = append(shared.Grants, grant)
	}
	e.uncompiled = nil
	return shared
}

// Port keeps the port fast: the programs report the connections that open there, and all others begin in OVS.
func (*Extension) Port(*plan.Pass, plan.Port) plan.Share {
	return plan.Share{Verdict: model.Accelerate()}
}

// TakeInterests calls tell for each port whose interest may have changed since the last call.
func (e *Extension) TakeInterests(tell func(model.PortID, flows.Interest, vswitch.Meter)) {
	for id := range e.untold {
		tell(id, e.interests[id], e.hub.limit)
	}
	e.untold = nil
}

// Written follows a pass that has left the flows and the fast path as planned. Those flows are in force when finished, the
// count of barriers, has reached horizon.
func (e *Extension) Written(finished, horizon uint64) {
	if e.planned != e.lastWritten {
		e.lastWritten, e.written[horizon] = e.planned, e.planned
	}
	for due, version := range e.written {
		// A barrier that fails is merged with the next, so the count may never be reached.
		if finished >= min(due, horizon) {
			e.hub.inForce(version)
			delete(e.written, due)
		}
	}
}

// Observe reads the meters, but looks for drift only while it wants any.
func (e *Extension) Observe(ctx context.Context, sw apply.Switch, again bool) error {
	e.meters.Observe(ctx, sw, again && len(e.wanted) > 0)
	return nil
}

// Diff makes meters before flows name them, and deletes them once none does.
func (e *Extension) Diff(sw apply.Switch, stage apply.Stage) apply.Diff {
	return e.meters.Diff(sw, stage, e.wanted, &e.lacking)
}
