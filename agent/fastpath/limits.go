package fastpath

import (
	"cmp"
	"context"
	"math"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/loader"
	"shunt/maps"
)

// limitsOf returns those of OVS's limits on a port that hits bypass. They do pass the qdisc that shapes what it receives.
func limitsOf(p Port, settings model.SwitchSettings) (limits maps.Limits) {
	limits.Policed = policerOf(p.entrance().Interface)
	metered := p.QoS.Metered(settings.MeterBandwidth)
	limits.Metered, limits.Received = metered.Egress, metered.Ingress
	if limits.MetersReceived() {
		limits.MAC = p.MAC
	}
	return limits
}

// policerOf gives a burst that is not set the value that OVS would.
func policerOf(iface vswitch.Interface) model.QoSLimit {
	const defaultBurstKbits = 8000
	if iface.PolicingRate == 0 {
		return model.QoSLimit{}
	}
	burst := cmp.Or(iface.PolicingBurst, defaultBurstKbits)
	return model.QoSLimit{Kbps: uint32(min(iface.PolicingRate, math.MaxUint32)), BurstKbits: uint32(min(burst, math.MaxUint32))}
}

func standInFor(limit model.QoSLimit) model.Policer {
	return model.NewPolicer(limit.Kbps, limit.BurstKbits)
}

// limitReason says which limit on a port's own interface the fast path would skip.
func (n *node) limitReason(p Port, datapath model.Datapath) string {
	iface := p.entrance().Interface
	if datapath != model.KernelDatapath || p.hybridPlugged() || p.BelongsToRouter() {
		return interfaceReason(iface)
	}
	if iface.PolicingRate != 0 && p.Trunk.Name != "" {
		return iface.Name + " has a rate limit that all ports of its trunk share"
	}
	if iface.PolicingRate > model.MaxPolicedKbps && !n.tcx {
		return iface.Name + " has a rate limit above 34 Gbit/s, which is accelerated only from Linux 6.6 on"
	}
	iface.PolicingRate = 0
	if iface.Port.QoSType == vswitch.HTB {
		iface.Port.QoSType = ""
	}
	return interfaceReason(iface)
}

// roleFor returns the hooks that a port with these limits needs.
func roleFor(limits maps.Limits) loader.Role {
	switch {
	case limits.Policed.Kbps != 0:
		return loader.PolicedPortRole
	case limits.Metered != model.QoSLimit{}:
		return loader.MeteredPortRole
	default:
		return loader.PortRole
	}
}

// CountDrops reads what the hooks have dropped for the ports' limits. It may be called from any goroutine.
func (s *Switch) CountDrops(_ context.Context, ports []model.PortID) (counts []model.DropCount, _ error) {
	b := &s.status
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, id := range ports {
		if device := b.ports[id].device; device != nil {
			if dropped, limited := b.programs.OverLimit(device); limited {
				counts = append(counts, model.DropCount{Counter: string(id), Port: id, Reason: model.DropRateLimit, Packets: dropped})
			}
		}
	}
	return counts, nil
}
