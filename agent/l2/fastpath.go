package l2

import (
	"context"
	"time"

	"shunt/agent/fastpath"
	"shunt/agent/model"
)

func (a *Agent) newFastPath() *fastpath.Switch {
	return fastpath.NewSwitch(fastpath.SwitchConfig{Settings: a.settings, FastPath: a.options.FastPath, DB: a.db, Switchd: a.switchd, Log: a.log})
}

// describePorts hands the fast path the ports that may have changed. It comes before they are reported.
func (a *Agent) describePorts() {
	for p := range a.dirty.unreported {
		var described fastpath.Port
		if p.network != nil {
			described = fastpath.Port{
				Port: p.wired.Port, Device: p.device, Verdict: a.verdictOn(p), Zone: a.conntrackZone(p), Revoking: a.revocations.has(p.id),
			}
		}
		a.fast.SetPort(p.id, described)
	}
}

// verdictOn says whether the features of a wired port let it be accelerated.
func (a *Agent) verdictOn(p *port) model.Verdict {
	switch {
	case p.wired.QoS.Limited():
		return model.StaySlow("its QoS policy has a rate limit or a minimum bandwidth")
	case p.wired.QoS.MarkDSCP && p.wired.BelongsToRouter():
		return model.StaySlow("its QoS policy marks what the router sends")
	case p.wired.Incoming:
		return model.StaySlow("its VM is migrating to this node")
	case isTrunkPatch(p.device):
		return model.StaySlow("it is part of a trunk")
	case a.settings.Firewall == model.HybridFirewall && a.compiler.Filters(p.wired):
		return model.StaySlow("it is not plugged through a Linux bridge, as iptables_hybrid expects")
	default:
		return model.Accelerate()
	}
}

// describeNetwork hands the fast path a network that has changed or gone.
func (a *Agent) describeNetwork(id model.NetworkID) {
	var described fastpath.Network
	for n := range a.networksByID[id] {
		described.Segments = append(described.Segments, n.Segment)
		if n.Segment.Type.Tunnelled() {
			described.Remotes = a.forwardingOf(n).Remotes
		}
	}
	a.fast.SetNetwork(id, described)
}

// commitFastPath follows a pass that has written the integration bridge.
func (a *Agent) commitFastPath(ctx context.Context) {
	a.fast.SetDVRMACs(a.desired.dvrMACs)
	a.fast.Commit(ctx, a.desired.synced, fastpath.Barriers{Finished: a.revocations.finished, Horizon: a.revocations.horizon()})
}

// fastPathUnfinished returns a channel that is ready if the last pass has left the fast path work for another.
func (a *Agent) fastPathUnfinished(written bool) <-chan time.Time {
	if written && a.fast.Unfinished() {
		return time.After(0)
	}
	return nil
}
