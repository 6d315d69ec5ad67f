package l2

import (
	"cmp"
	"fmt"

	"shunt/agent/admin"
	"shunt/agent/model"
)

// report tells the source and the status what has become of ports. Unless the pass was written, it only says which
// have come and gone.
func (a *Agent) report(written, first bool) {
	if !a.started && !first {
		return
	}
	a.started = true
	event := model.SwitchEvent{Ports: map[model.PortID]model.PortState{}}
	if first {
		event.Capabilities = new(a.db.System().Capabilities)
	}
	for p := range a.dirty.unreported {
		if p.replugged && len(p.devices) > 0 {
			event.Replugged = append(event.Replugged, p.id)
		}
		p.replugged = false
		switch {
		case len(p.devices) == 0 && !p.compiled:
			if p.asked {
				event.Ports[p.id] = model.PortUnplugged
			}
			a.forget(p)
		case !p.asked:
			p.asked, event.Ports[p.id] = true, model.PortPlugged
			a.awaited.add(p)
			a.board.setPort(admin.Port{ID: p.id, Device: p.device.Name, State: admin.PortWaiting})
		case written && a.desired.synced:
			if state := a.reportPort(p); state != 0 && state != p.reported {
				p.reported, event.Ports[p.id] = state, state
			}
		}
	}
	if first || len(event.Ports)+len(event.Replugged) > 0 {
		a.source.Notify(event)
	}
}

func (a *Agent) forget(p *port) {
	if p.logged != "" {
		a.log.Info("a port is unplugged", "port", p.id)
	}
	delete(a.ports, p.id)
	a.hybrid.remove(p.id)
	for _, ports := range []set[*port]{a.dirty.ports, a.dirty.unreported, a.failed, a.awaited} {
		delete(ports, p)
	}
	a.board.removePort(p.id)
}

// reportPort updates a port's status, and returns the state that the source should hear of, if any.
func (a *Agent) reportPort(p *port) (state model.PortState) {
	status := admin.Port{ID: p.id, Device: p.device.Name, State: admin.PortWaiting}
	if p.answer != nil {
		status.Network, status.MAC, status.Addresses = p.answer.Network, p.answer.MAC, p.answer.IPs
	}
	// A bridge or a flush that fails holds up only its own ports, which are looked at again after each pass.
	n := p.network
	held := n != nil && (n.bridge != nil && !n.bridge.current() || a.flusher.Owes(n.VLAN, p.wired.IPs))
	awaited, revoking := false, a.revocations.has(p.id)
	switch {
	// A start revokes every port. One that was plugged while no agent ran has lost nothing, and Nova is waiting for it.
	case revoking && !p.fresh:
	case !p.answered, held:
		awaited = true
	case p.answer == nil:
		status.State = admin.PortUnbound
	case !p.answer.AdminUp:
		status.State, state = admin.PortDown, model.PortDown
	case p.device.OFPort == 0 && p.device.Error == "":
		awaited = true
	case p.device.OFPort == 0:
		status.Error, state = p.device.Error, model.PortDown
	case p.err != nil:
		status.State, status.Error, state = admin.PortFailed, p.err.Error(), model.PortDown
	default:
		status.State, state = admin.PortUp, model.PortUp
	}
	if revoking && status.State != admin.PortFailed {
		status.State = admin.PortRevoking
	}
	p.fresh = p.fresh && state == 0
	if p.network != nil {
		status.LocalVLAN = p.network.VLAN
	}
	a.awaited.put(p, awaited)
	a.dirty.unreported.put(p, held)
	a.recordPort(p, status.State)
	a.board.setPort(status)
	return state
}

// publish shows the outcome of a pass, and logs a failure when it first occurs.
func (a *Agent) publish(err error) {
	state := admin.Sync{Revision: a.desired.revision}
	if err != nil {
		state.Error = err.Error()
	}
	if state.Error != "" && state.Error != a.lastError {
		a.log.Error("cannot bring Open vSwitch up to date; trying again", "error", err, a.requests.unwritten.Attr())
	}
	a.lastError = state.Error

	var failed *port
	for p := range a.failed {
		if failed == nil || p.id < failed.id {
			failed = p
		}
	}
	if failed != nil {
		state.Error = cmp.Or(state.Error, fmt.Sprintf("port %s: %v", failed.id, failed.err))
	}
	state.InSync = state.Error == "" && a.desired.synced && !a.tunnels.inherited &&
		len(a.awaited) == 0 && len(a.dirty.unreported) == 0 && a.revocations.idle() && a.fast.Idle()
	a.board.setSync(state)
}
