package l2

import (
	"log/slog"
	"maps"
	"time"

	"shunt/agent/admin"
	"shunt/agent/l2/plan"
	"shunt/agent/l2/state"
	"shunt/agent/model"
	"shunt/agent/set"
)

// reports says what has become of each port: to the source, in the status, in the log and in the metrics.
type reports struct {
	state   *state.State
	plan    *plan.Plan
	status  *sharedStatus
	metrics *admin.SwitchMetrics
	log     *slog.Logger

	ports map[model.PortID]*portReport
	// due has the ports whose reports may be behind, and awaited those that lack an answer or a port number.
	due, awaited set.Of[model.PortID]
	// trunks has the trunks' states, and told is what the source has heard since it last answered for each parent.
	trunks, told map[model.TrunkID]model.TrunkState
	// started says that the source has had its first event.
	started bool
}

type portReport struct {
	asked bool
	// reported is the state that the source was last told of, or zero if it has to hear it again.
	reported model.PortState
	// fresh says that no agent has wired the port or reported on it yet.
	fresh bool
	// replugged says that the port has got a new device, which the source is yet to hear.
	replugged bool
	// ofport is the number under which the port was last wired, or zero.
	ofport model.OFPort
	// logged is the state that the log last gave.
	logged admin.PortState
	// pluggedAt is zero unless the port was plugged while the agent ran, and is on its way to being wired.
	pluggedAt time.Time
}

// repeat has the source hear of a port, and of the trunk that it is the parent of, even if nothing has changed.
func (r *reports) repeat(id model.PortID) {
	if p := r.ports[id]; p != nil {
		p.reported = 0
		if answer := r.state.Ports[id].Answer; answer != nil && answer.Trunk != nil {
			delete(r.trunks, answer.Trunk.ID) // The pass that plugs its subports says it again.
			delete(r.told, answer.Trunk.ID)
		}
	}
}

func (r *reports) noteChanges(changes state.Changes) {
	for id := range changes.Attached {
		if p := r.ports[id]; p != nil && p.asked && p.reported != model.PortDown {
			p.replugged = true
			r.repeat(id)
			r.due.Add(id)
		}
	}
	for id := range changes.Ports {
		r.due.Add(id)
		if r.ports[id] != nil {
			continue
		}
		// One that was plugged while no agent ran may have replaced one that the source takes for up.
		fresh := !plan.WasWired(r.state.Ports[id].Device)
		r.ports[id] = &portReport{fresh: fresh, replugged: fresh && !r.started}
		if r.started {
			r.ports[id].pluggedAt = time.Now()
		}
	}
}

func (r *reports) noteDevices(made []*plan.Devices) {
	for _, devices := range made {
		if devices.Trunks != nil {
			r.trunks = devices.Trunks
		}
	}
}

func (r *reports) noteUpdate(update plan.Update) {
	for _, ids := range []set.Of[model.PortID]{update.Ports, update.Narrowed} {
		for id := range ids {
			p, now := r.ports[id], r.plan.Port(id).Wired.OFPort
			if p == nil {
				continue
			}
			if p.ofport != 0 && p.ofport != now {
				p.reported = 0 // Nova waits to hear of a port that it has plugged again.
			}
			p.ofport = now
			r.due.Add(id)
		}
	}
}

// progress says of a port whether it waits for its revocation, and for a bridge or a flush that has failed.
type progress func(plan.Outcome) (revoking, held bool)

// event returns what the source has to hear. Unless the pass was written, it only says which ports have come and gone.
func (r *reports) event(written bool, progressOf progress) model.SwitchEvent {
	r.started = true
	event := model.SwitchEvent{Ports: map[model.PortID]model.PortState{}, Trunks: maps.Clone(r.trunks), Revision: r.state.Revision}
	maps.DeleteFunc(event.Trunks, func(id model.TrunkID, state model.TrunkState) bool { return r.told[id] == state })
	r.told = maps.Clone(r.trunks)
	for id := range r.due {
		p, seen := r.ports[id], r.state.Ports[id]
		if r.state.Untaken().Has(id) {
			continue // It has changed again since it was planned.
		}
		if p.replugged && seen.Plugged() {
			event.Replugged = append(event.Replugged, id)
		}
		p.replugged = false
		switch {
		case !seen.Plugged() && !r.plan.Compiled(id):
			if p.asked {
				event.Ports[id] = model.PortUnplugged
			}
			r.forget(id)
		case !p.asked:
			p.asked, event.Ports[id] = true, model.PortPlugged
			r.awaited.Add(id)
			r.status.setPort(admin.Port{ID: id, Device: seen.Device.Name, State: admin.PortWaiting})
		case written && r.state.Synced:
			if state := r.report(r.plan.Port(id), progressOf); state != 0 && state != p.reported {
				p.reported, event.Ports[id] = state, state
			}
		}
	}
	return event
}

func (r *reports) forget(id model.PortID) {
	if r.ports[id].logged != "" {
		r.log.Info("a port is unplugged", "port", id)
	}
	delete(r.ports, id)
	delete(r.due, id)
	delete(r.awaited, id)
	r.state.Forget(id)
	r.status.removePort(id)
}

// portStatus returns the status of a port whose plan is in force, and the state that the source should hear of, if any.
func portStatus(p plan.Outcome) (status admin.Port, state model.PortState) {
	status = admin.Port{ID: p.ID, Device: p.Device.Name, State: admin.PortWaiting, LocalVLAN: p.Wired.VLAN, TrunkDevice: p.Trunk.Name, TrunkVLAN: p.Trunk.VLAN}
	if p.Answer != nil {
		status.Network, status.MAC, status.Addresses = p.Answer.Network, p.Answer.MAC, p.Answer.IPs
	}
	if p.IsWired() && p.Wired.Firewall != nil {
		status.Firewall = &admin.PortFirewall{Group: p.Wired.Firewall.ID, Name: p.Wired.Firewall.Name, Status: p.Wired.Firewall.Status(), NotOpening: p.NotOpening}
	}
	switch {
	case !p.Answered:
	case p.Answer == nil:
		status.State = admin.PortUnbound
	case !p.Answer.AdminUp:
		status.State, state = admin.PortDown, model.PortDown
	case p.Device.OFPort == 0 && p.Device.Error == "":
	case p.Device.OFPort == 0:
		status.Error, state = p.Device.Error, model.PortDown
	case p.Err != nil:
		status.State, status.Error, state = admin.PortFailed, p.Err.Error(), model.PortDown
	default:
		status.State, state = admin.PortUp, model.PortUp
	}
	return status, state
}

// report updates a port's status, and returns the state that the source should hear of, if any.
func (r *reports) report(outcome plan.Outcome, progressOf progress) model.PortState {
	p := r.ports[outcome.ID]
	status, state := portStatus(outcome)
	revoking, held := progressOf(outcome)
	// A start revokes every port. One that was plugged while no agent ran has lost nothing, and Nova is waiting for it.
	withheld := revoking && !p.fresh
	if withheld || held {
		status.State, status.Error, state = admin.PortWaiting, "", 0
	}
	r.awaited.Put(outcome.ID, !withheld && state == 0 && status.State == admin.PortWaiting)
	r.due.Put(outcome.ID, held)
	if revoking && !held && status.State != admin.PortFailed {
		status.State = admin.PortRevoking
	}
	p.fresh = p.fresh && state == 0
	r.record(p, status)
	r.status.setPort(status)
	return state
}

// record logs the state that a port has come to rest in, if that is new, and times the way from plug to wired.
func (r *reports) record(p *portReport, status admin.Port) {
	if status.State == admin.PortWaiting || status.State == admin.PortRevoking {
		return
	}
	if status.State == admin.PortUp && !p.pluggedAt.IsZero() {
		r.metrics.PortWired(time.Since(p.pluggedAt))
	}
	// A port that is unbound or down waits for someone else, such as a migration, and that time is not the agent's.
	if status.State != admin.PortFailed {
		p.pluggedAt = time.Time{}
	}
	if status.State != p.logged {
		p.logged = status.State
		r.log.Info("a port has changed state", "port", status.ID, r.state.Names.Ports[status.ID].Attr(), "device", status.Device, "state", status.State)
	}
}

// recheck has those of the ports reported again that are still there.
func (r *reports) recheck(ids set.Of[model.PortID]) {
	for id := range ids {
		r.due.Put(id, r.ports[id] != nil)
	}
}

// settled reports whether every port has come to rest.
func (r *reports) settled() bool { return len(r.awaited)+len(r.due)+len(r.state.Untaken()) == 0 }

// behind counts the ports that are not as they should be.
func (r *reports) behind(revoking set.Of[model.PortID]) (count int) {
	for _, ids := range []set.Of[model.PortID]{r.due, r.awaited, r.plan.Failed()} {
		revoking.AddAll(ids)
	}
	for id := range revoking {
		if r.ports[id] != nil {
			count++
		}
	}
	return count
}
