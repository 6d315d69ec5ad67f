package fastpath

import (
	"math"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/loader"
	"shunt/maps"
)

// limitsOf returns what OVS lets a port send. What it receives is shaped by its device's qdisc, which hits pass too.
func limitsOf(p Port, settings model.SwitchSettings) (limits maps.Limits) {
	entrance := p.entrance()
	if entrance.PolicingRate != 0 {
		limits.Policed.Kbps = uint32(min(entrance.PolicingRate, math.MaxUint32))
		limits.Policed.BurstKbits = uint32(min(entrance.PolicingBurst, math.MaxUint32))
	}
	limits.Metered = p.QoS.Metered(settings.MeterBandwidth).Egress
	return limits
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
	if iface.PolicingRate != 0 && !n.tcx {
		return iface.Name + " has a rate limit, whose qdisc leaves no room for hooks before Linux 6.6"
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
	case limits != maps.Limits{}:
		return loader.MeteredPortRole
	default:
		return loader.PortRole
	}
}
