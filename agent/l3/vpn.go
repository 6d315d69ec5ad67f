package l3

import (
	"cmp"
	"context"
	"slices"
	"time"

	"shunt/agent/admin"
	"shunt/agent/l3/plan"
	"shunt/agent/model"
	"shunt/agent/reconcile"
)

const (
	// firstVPNCheck is the pause after the first look at a router that has changed. Each later one is twice as long, up to
	// the interval in the settings.
	firstVPNCheck = time.Second
	// maxVPNChecks bounds the processes that run at once to ask strongSwan.
	maxVPNChecks = 4
)

// vpnWatch follows the tunnels of one router. It holds up no worker.
type vpnWatch struct {
	// states are empty on an HA backup.
	states   []model.VPNState
	checking bool
	at       time.Time
	pause    time.Duration
	report   reconcile.Task
	// built and want are what the router was when the watch last saw it.
	built *plan.Plan
	want  *model.Router
}

// watchesVPN reports whether this node is the one to say how a router's connections are.
func watchesVPN(built *plan.Plan) bool {
	return built != nil && len(built.Router.VPNConnections) > 0 && (built.HA() == nil || built.HA().State == model.HAPrimary)
}

func (a *Agent) watchVPNs(ctx context.Context, now time.Time) {
	for _, e := range a.queue.Entries {
		w := &e.vpn
		// A repair makes a new plan too, but is no reason to look sooner.
		if w.built != e.built.plan && (e.built.Changed || w.want != e.Want) {
			w.at, w.pause, w.want = time.Time{}, 0, e.Want
		}
		w.built = e.built.plan
		switch {
		case !watchesVPN(w.built):
			w.report.Due = w.report.Due || w.states != nil
			w.states, w.at = nil, time.Time{}
		case !w.checking && !e.Working && !w.at.After(now) && a.vpnChecks < maxVPNChecks:
			a.checkVPN(ctx, e, now)
		}
		if w.report.Start(now) {
			a.reportVPN(ctx, e)
		}
	}
}

func (a *Agent) checkVPN(ctx context.Context, e *entry, now time.Time) {
	w, built := &e.vpn, e.built.plan
	w.pause = min(max(2*w.pause, firstVPNCheck), a.config.Settings.VPN.StatusInterval)
	w.checking, w.at = true, now.Add(w.pause)
	a.vpnChecks++
	a.tasks.Spawn(ctx, func() func() {
		states, err := a.node.VPNStates(ctx, built)
		return func() {
			a.vpnChecks--
			w.checking = false
			if err != nil {
				a.log.Warn("cannot ask strongSwan; its connections count as down", "router", e.ID, "error", err)
			}
			for _, state := range states {
				if w.status(state.ID) != state.Status {
					a.log.Info("the VPN connection is "+string(state.Status), "router", e.ID, "connection", state.ID)
				}
			}
			// The source knows what is on record, and so what is news.
			w.states, w.report.Due = states, true
		}
	})
}

func (a *Agent) reportVPN(ctx context.Context, e *entry) {
	states := e.vpn.states
	a.tasks.Spawn(ctx, func() func() {
		err := a.source.ReportVPN(ctx, e.ID, states)
		return func() {
			if err != nil {
				a.log.Warn("cannot report the status of VPN connections; trying again", "router", e.ID, "error", err)
			}
			e.vpn.report.Finish(err)
		}
	})
}

// status is empty for a connection that has not been looked at.
func (w *vpnWatch) status(id model.VPNConnectionID) model.VPNStatus {
	if i := slices.IndexFunc(w.states, func(s model.VPNState) bool { return s.ID == id }); i >= 0 {
		return w.states[i].Status
	}
	return ""
}

func (e *entry) vpnConnections() (list []admin.VPNConnection) {
	if e.built.plan == nil {
		return nil
	}
	names := map[model.VPNConnectionID]model.Name{}
	if e.Want != nil {
		for _, c := range e.Want.VPNConnections {
			names[c.ID] = c.Name
		}
	}
	for _, c := range e.built.plan.Router.VPNConnections {
		shown := admin.VPNConnection{
			ID: c.ID, Name: names[c.ID], Peer: c.Peer.Address, PeerSubnets: c.Peer.Subnets, Status: cmp.Or(e.vpn.status(c.ID), model.VPNDown),
		}
		switch {
		case !c.AdminUp:
			shown.Reason = "it is administratively down"
		case c.Fault != "":
			shown.Status, shown.Reason = model.VPNError, c.Fault
		case !watchesVPN(e.built.plan):
			shown.Reason = "this node is not the router's primary"
		}
		list = append(list, shown)
	}
	return list
}
