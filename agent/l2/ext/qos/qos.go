// Package qos plans the ports' QoS: bandwidth as rows in OVSDB, packet rates as meters, and DSCP as flows. With
// qos_meter_bandwidth, bandwidth limits are meters too. Package applier writes the rows and meters.
package qos

import (
	"cmp"
	"log/slog"
	"maps"
	"math"
	"slices"

	"shunt/agent/l2/plan"
	"shunt/agent/l2/state"
	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/set"
	"shunt/flows"
)

// Extension is the qos extension.
type Extension struct {
	// Meters is what the integration bridge should have.
	Meters map[flows.MeterID]vswitch.PortMeter
	// Lacking is set by the applier to the meters that it could not make. Flows leave them out, because one that names
	// a missing meter would fail the whole bundle.
	Lacking set.Of[flows.MeterID]
	// RowsDue says that OVSDB has to be compared with Bandwidth. The applier clears it.
	RowsDue bool

	// ports has the wired ports that have any QoS.
	ports map[model.PortID]portQoS
	// leftOut is Lacking as the flows were compiled with it.
	leftOut set.Of[flows.MeterID]
}

type portQoS struct {
	model.QoS
	meters flows.Meters
}

// New returns an extension that knows of no port.
func New() *Extension {
	return &Extension{Meters: map[flows.MeterID]vswitch.PortMeter{}, ports: map[model.PortID]portQoS{}}
}

// Devices numbers the meters, which have to exist before flows can name them. It needs no rows for that.
func (e *Extension) Devices(pass *plan.Pass) *plan.Devices {
	e.RowsDue = e.RowsDue || len(pass.Ports)+len(pass.Changed.Interfaces) > 0 || pass.Changed.Config || pass.Changed.Release
	var changed []model.PortID
	for _, p := range pass.Ports {
		old := e.ports[p.ID]
		for _, id := range old.meters.All() {
			delete(e.Meters, *id)
		}
		delete(e.ports, p.ID)
		if !p.IsWired() || p.Wired.QoS == (model.QoS{}) {
			continue
		}
		if old.QoS != p.Wired.QoS && inRows(pass.State, p.Wired.QoS).Shaped() && p.Device.Type == "patch" {
			pass.Log(slog.LevelWarn, "bandwidth rules have no effect on a patch port, such as a trunk's", slog.Any("port", p.ID))
		}
		// The numbers stay the same where they can: those of this agent, or else those of the one before.
		e.ports[p.ID] = portQoS{p.Wired.QoS, cmp.Or(old.meters, p.Device.RecordedMeters())}
		changed = append(changed, p.ID)
	}
	e.numberMeters(changed, pass.State.Settings.MeterBandwidth)
	return nil
}

// inRows leaves out the bandwidth limits if meters enforce them.
func inRows(s *state.State, qos model.QoS) model.QoS {
	if s.Settings.MeterBandwidth {
		return qos.WithoutBandwidthLimits()
	}
	return qos
}

// numberMeters gives the ports a meter for each rate. All keep their numbers before any gets a new one.
func (e *Extension) numberMeters(ports []model.PortID, bandwidth bool) {
	each := func(number func(flows.MeterID, vswitch.PortMeter) flows.MeterID) {
		for _, id := range ports {
			p := e.ports[id]
			p.meters.Egress = number(p.meters.Egress, packetMeter(id, p.Egress))
			p.meters.Ingress = number(p.meters.Ingress, packetMeter(id, p.Ingress))
			var egress, ingress vswitch.PortMeter
			if bandwidth {
				egress, ingress = bandwidthMeter(id, p.Egress), bandwidthMeter(id, p.Ingress)
			}
			p.meters.EgressBandwidth = number(p.meters.EgressBandwidth, egress)
			p.meters.IngressBandwidth = number(p.meters.IngressBandwidth, ingress)
			e.ports[id] = p
		}
	}
	each(func(id flows.MeterID, meter vswitch.PortMeter) flows.MeterID {
		if _, taken := e.Meters[id]; taken || id == 0 || meter.Rate == 0 {
			return 0
		}
		e.Meters[id] = meter
		return id
	})
	free := flows.MeterID(1)
	each(func(id flows.MeterID, meter vswitch.PortMeter) flows.MeterID {
		if id != 0 || meter.Rate == 0 {
			return id
		}
		for e.Meters[free].Rate != 0 {
			free++
		}
		e.Meters[free] = meter
		return free
	})
}

func bandwidthMeter(port model.PortID, limit model.QoSLimit) vswitch.PortMeter {
	return vswitch.PortMeter{Meter: vswitch.Meter{Rate: limit.Kbps, Burst: limit.BurstKbits, Kilobits: true}, Port: port}
}

func packetMeter(port model.PortID, limit model.QoSLimit) vswitch.PortMeter {
	packets := func(thousands uint32) uint32 { return uint32(min(uint64(thousands)*1000, math.MaxUint32)) }
	return vswitch.PortMeter{Meter: vswitch.Meter{Rate: packets(limit.Kpps), Burst: packets(limit.BurstKpackets)}, Port: port}
}

// Shared has the ports compiled again whose meters have gone missing or come back.
func (e *Extension) Shared(*plan.Pass) (shared plan.Shared) {
	for id, meter := range e.Meters {
		if e.Lacking.Has(id) != e.leftOut.Has(id) {
			shared.Recompile = append(shared.Recompile, meter.Port)
		}
	}
	e.leftOut = maps.Clone(e.Lacking)
	return shared
}

// Port returns the flows that mark, queue and meter a port's packets.
func (e *Extension) Port(pass *plan.Pass, p plan.Port) plan.Share {
	meters := e.ports[p.ID].meters
	for _, id := range meters.All() {
		if e.Lacking.Has(*id) {
			*id = 0
		}
	}
	return plan.Share{Flows: pass.Compiler.QoS(p.Wired, meters), Uniform: true, Verdict: verdict(p.Wired, pass.State.Settings)}
}

// verdict leaves it to the fast path to look at the policer and the qdisc of the port's device.
func verdict(p flows.Port, settings model.SwitchSettings) model.Verdict {
	switch {
	case p.QoS.Limited() && (settings.OVS.Datapath != model.KernelDatapath || p.Bridged || p.BelongsToRouter()):
		return model.StaySlow("its QoS policy has a rate limit or a minimum bandwidth")
	case p.QoS.MinKbps != 0:
		return model.StaySlow("its QoS policy has a minimum bandwidth")
	case p.QoS.MarkDSCP && p.BelongsToRouter():
		return model.StaySlow("its QoS policy marks what the router sends")
	default:
		return model.Accelerate()
	}
}

// Bandwidth returns the limits of every port that the source has answered for, and the physical bridges' NICs if any
// port has a minimum bandwidth.
func (e *Extension) Bandwidth(s *state.State) (ports []vswitch.ShapedPort, uplinks []vswitch.Interface) {
	for id, p := range s.Ports {
		if p.Answered && p.Plugged() {
			ports = append(ports, vswitch.ShapedPort{
				Interface: p.Device, QoS: inRows(s, cmp.Or(p.Answer, &model.Port{}).QoS), Meters: e.ports[id].meters, Release: s.Release,
			})
		}
	}
	if !slices.ContainsFunc(ports, func(p vswitch.ShapedPort) bool { return p.QoS.MinKbps != 0 }) {
		return ports, nil
	}
	bridges := slices.Collect(maps.Values(s.Settings.BridgeMappings))
	for _, name := range set.Sorted(s.Interfaces) {
		if iface := s.Interfaces[name]; iface.IsKernelDevice() && slices.Contains(bridges, iface.Bridge) {
			uplinks = append(uplinks, iface)
		}
	}
	return ports, uplinks
}
