package l2

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"

	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/ovs/vswitch"
	"shunt/flows"
)

// qosExtension enforces the ports' QoS: bandwidth by rows in OVSDB, packet rates by meters, and DSCP by flows.
// A limit that cannot be set is reported and tried again, but keeps no port from being wired.
type qosExtension struct {
	agent *Agent
	// ports has the wired ports that have any QoS.
	ports map[*port]*portQoS
	// meters is what the integration bridge should have, and present what it has. That is nil while it is not known.
	meters, present map[flows.MeterID]vswitch.Meter
	// rowsDue and metersDue say that OVSDB and the bridge's meters have to be compared with the plan.
	rowsDue, metersDue bool
	rowsErr, metersErr error
}

// portQoS is a port's QoS as it was last compiled.
type portQoS struct {
	model.QoS
	meters flows.Meters
}

func (q *qosExtension) active() bool { return q.agent.settings.QoS && q.agent.desired.synced }

func (q *qosExtension) err() error { return errors.Join(q.rowsErr, q.metersErr) }

func (q *qosExtension) absorb(changes ovs.Changes) {
	q.rowsDue = q.rowsDue || changes.Config || len(changes.Interfaces) > 0
}

// checkDrift has the meters read again, since they change without an event.
func (q *qosExtension) checkDrift() { q.present = nil }

// plan compiles the QoS of the dirty ports. It runs once they are placed, and before their other flows are compiled.
func (q *qosExtension) plan() {
	a := q.agent
	if !q.active() || len(a.dirty.ports) == 0 {
		return
	}
	if q.ports == nil {
		q.ports, q.meters = map[*port]*portQoS{}, map[flows.MeterID]vswitch.Meter{}
	}
	q.rowsDue = true
	var changed []*port
	for p := range a.dirty.ports {
		old, now := cmp.Or(q.ports[p], &portQoS{}), &portQoS{}
		if p.network != nil {
			now.QoS = p.answer.QoS
		}
		if *old == (portQoS{}) && now.QoS == (model.QoS{}) {
			continue
		}
		if old.QoS != now.QoS {
			if p.compiled {
				a.revoke(p) // Leases that were granted before know nothing of the limit or the mark.
			}
			if now.Shaped() && p.device.Type == "patch" {
				a.log.Warn("bandwidth rules have no effect on a patch port, such as a trunk's", "port", p.id)
			}
		}
		delete(q.meters, old.meters.Egress)
		delete(q.meters, old.meters.Ingress)
		// The numbers stay the same where they can: those of this agent, or else those of the one before.
		now.meters = cmp.Or(old.meters, p.device.RecordedMeters())
		q.ports[p], changed = now, append(changed, p)
	}
	slices.SortFunc(changed, func(p, o *port) int { return cmp.Compare(p.id, o.id) })
	q.numberMeters(changed)
	for _, p := range changed {
		q.compile(p, q.ports[p].meters)
		if q.ports[p].QoS == (model.QoS{}) {
			delete(q.ports, p)
		}
	}
}

// numberMeters gives the ports a meter for each packet rate. All keep their numbers before any gets a new one.
func (q *qosExtension) numberMeters(ports []*port) {
	each := func(visit func(*flows.MeterID, vswitch.Meter)) {
		for _, p := range ports {
			entry := q.ports[p]
			visit(&entry.meters.Egress, meterFor(entry.Egress))
			visit(&entry.meters.Ingress, meterFor(entry.Ingress))
			q.metersDue = true
		}
	}
	each(func(id *flows.MeterID, meter vswitch.Meter) {
		if _, taken := q.meters[*id]; taken || meter.Rate == 0 {
			*id = 0
		} else if *id != 0 {
			q.meters[*id] = meter
		}
	})
	free := flows.MeterID(1)
	each(func(id *flows.MeterID, meter vswitch.Meter) {
		if *id != 0 || meter.Rate == 0 {
			return
		}
		for q.meters[free].Rate != 0 {
			free++
		}
		*id, q.meters[free] = free, meter
	})
}

func meterFor(limit model.QoSLimit) vswitch.Meter {
	packets := func(thousands uint32) uint32 { return uint32(min(uint64(thousands)*1000, math.MaxUint32)) }
	return vswitch.Meter{Rate: packets(limit.Kpps), Burst: packets(limit.BurstKpackets)}
}

func (q *qosExtension) compile(p *port, meters flows.Meters) {
	var compiled []flows.Flow
	if p.network != nil {
		compiled = q.agent.compiler.QoS(p.wired, meters)
	}
	q.agent.integration.table.Set(flows.Unit("qos "+p.id), compiled)
}

// write sets rows and meters. It runs before the flows are written, so that a new port is never without its limits.
func (q *qosExtension) write(ctx context.Context) {
	if !q.active() {
		return
	}
	if q.rowsDue {
		q.rowsErr = q.writeRows(ctx)
		q.rowsDue = q.rowsErr != nil
	}
	if q.metersDue = q.metersDue || q.present == nil || q.agent.integration.stale; q.metersDue {
		q.metersErr = q.writeMeters(ctx)
	}
}

func (q *qosExtension) writeRows(ctx context.Context) error {
	a := q.agent
	if !q.active() {
		return nil
	}
	var txn ovs.Txn
	var shaped []vswitch.ShapedPort
	for _, p := range a.ports {
		if !p.answered || len(p.devices) == 0 {
			continue
		}
		want := vswitch.ShapedPort{Interface: p.device}
		if p.answer != nil {
			want.QoS = p.answer.QoS
		}
		shaped = append(shaped, want)
		txn.RecordMeters(p.device, cmp.Or(q.ports[p], &portQoS{}).meters)
	}
	var uplinks []vswitch.Interface
	if slices.ContainsFunc(shaped, func(p vswitch.ShapedPort) bool { return p.QoS.MinKbps != 0 }) {
		uplinks = q.uplinks()
	}
	txn.EnsureBandwidth(a.db, shaped, uplinks)
	return a.apply(ctx, "set the ports' rate limits", &txn)
}

// uplinks returns the network devices of the physical bridges.
func (q *qosExtension) uplinks() []vswitch.Interface {
	bridges := slices.Collect(maps.Values(q.agent.settings.BridgeMappings))
	return slices.DeleteFunc(q.agent.db.Interfaces(), func(iface vswitch.Interface) bool {
		return !iface.IsKernelDevice() || !slices.Contains(bridges, iface.Bridge)
	})
}

// writeMeters leaves a meter that the bridge lacks out of the flows, because it would fail the whole bundle.
func (q *qosExtension) writeMeters(ctx context.Context) (err error) {
	a := q.agent
	if q.present == nil || a.integration.stale {
		if q.present, err = a.switchd.Meters(ctx, a.integration.name); err != nil {
			return err
		}
	}
	var failed *port
	for p, entry := range q.ports {
		usable := entry.meters
		if usable == (flows.Meters{}) {
			continue
		}
		for _, id := range []*flows.MeterID{&usable.Egress, &usable.Ingress} {
			have, exists := q.present[*id]
			if *id == 0 || have == q.meters[*id] {
				continue
			}
			cause := a.switchd.SetMeter(ctx, a.integration.name, *id, q.meters[*id], exists)
			if cause == nil {
				q.present[*id] = q.meters[*id]
				continue
			}
			if failed == nil || p.id < failed.id {
				failed, err = p, fmt.Errorf("limit the packet rate of port %s: %w", p.id, cause)
			}
			if !exists {
				*id = 0
			}
		}
		q.compile(p, usable)
	}
	return err
}

// sweep deletes the meters that are not wanted. It runs after the flows are written, when none uses them.
func (q *qosExtension) sweep(ctx context.Context) {
	a := q.agent
	if !q.metersDue || !a.integration.current() {
		return
	}
	for id := range q.present {
		if _, wanted := q.meters[id]; wanted {
			continue
		}
		if err := a.switchd.DeleteMeter(ctx, a.integration.name, id); err != nil {
			q.metersErr = errors.Join(q.metersErr, err)
			break
		}
		delete(q.present, id)
	}
	q.metersDue = q.metersErr != nil
}
