package punt

import (
	"context"
	"maps"

	"shunt/agent/admin"
	"shunt/agent/l2/apply"
	"shunt/agent/l2/plan"
	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/set"
	"shunt/flows"
)

// extension plans and keeps the flows and meters of a Channel. It belongs to the agent's loop.
type extension struct {
	channel *Channel
	// numbers has that of each wired port, as the channel knows it.
	numbers map[model.PortID]model.OFPort

	meters apply.Meters
	wanted map[flows.MeterID]vswitch.PortMeter
	// lacking has the meters that could not be made, and leftOut those that the flows were compiled without.
	lacking, leftOut set.Of[flows.MeterID]
}

// Extension returns what the channel needs in the plan. It also has the services' status.
func (c *Channel) Extension() plan.Extension {
	return &extension{
		channel: c, numbers: map[model.PortID]model.OFPort{},
		meters: apply.Meters{Owns: func(id flows.MeterID) bool { return id.LimitsPunt() && !id.LimitsReports() }},
		wanted: map[flows.MeterID]vswitch.PortMeter{},
	}
}

// Devices follows the ports. All give their numbers up before any takes one, since a number may pass between them.
func (e *extension) Devices(pass *plan.Pass) *plan.Devices {
	e.channel.mu.Lock()
	defer e.channel.mu.Unlock()
	for _, s := range e.channel.services {
		for _, p := range pass.Ports {
			delete(s.ports, e.numbers[p.ID])
			delete(e.wanted, s.spec.Punt.Meter(e.numbers[p.ID]))
		}
		for _, p := range pass.Ports {
			if p.IsWired() && s.Serves(p.Wired.Port) {
				s.ports[p.Wired.OFPort] = p.Wired.Port
				e.wanted[s.spec.Punt.Meter(p.Wired.OFPort)] = vswitch.PortMeter{Meter: s.spec.Limit, Port: p.ID}
			}
		}
	}
	for _, p := range pass.Ports {
		set.Store(e.numbers, p.ID, p.Wired.OFPort, p.IsWired())
	}
	return nil
}

// Shared has the ports compiled again whose meters have gone missing or come back.
func (e *extension) Shared(*plan.Pass) (shared plan.Shared) {
	for id, meter := range e.wanted {
		if e.lacking.Has(id) != e.leftOut.Has(id) {
			shared.Recompile = append(shared.Recompile, meter.Port)
		}
	}
	e.leftOut = maps.Clone(e.lacking)
	return shared
}

// Port leaves it to the services to say which packets the fast path must not take.
func (e *extension) Port(_ *plan.Pass, p plan.Port) plan.Share {
	share := plan.Share{Uniform: true, Verdict: model.Accelerate()}
	for punt, s := range e.channel.services {
		if s.Serves(p.Wired.Port) {
			share.Flows = append(share.Flows, punt.Flows(p.Wired.OFPort, !e.lacking.Has(punt.Meter(p.Wired.OFPort)))...)
		}
	}
	return share
}

func (e *extension) Services() []admin.Service { return e.channel.status() }

func (e *extension) Observe(ctx context.Context, sw apply.Switch, again bool) error {
	e.meters.Observe(ctx, sw, again)
	return nil
}

func (e *extension) Diff(sw apply.Switch, stage apply.Stage) apply.Diff {
	return e.meters.Diff(sw, stage, e.wanted, &e.lacking)
}
