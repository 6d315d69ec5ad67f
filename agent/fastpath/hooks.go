package fastpath

import (
	"cmp"
	"slices"
	"time"

	"shunt/agent/model"
	"shunt/agent/set"
	"shunt/loader"
	"shunt/maps"
)

// hookSlice is how long one pass may spend on hooks. The kernel takes tens of milliseconds over each change, and no
// port should have to wait for its flows behind a thousand of them.
const hookSlice = 50 * time.Millisecond

// hooks tracks which devices should have the programs.
type hooks struct {
	programs *loader.FastPath
	// claims and portsOn are inverses. A device has several ports if it is a trunk's, or passes from one to another.
	claims  map[model.PortID]claim
	portsOn map[maps.Ifindex][]model.PortID
	others  map[maps.Ifindex]loader.Role

	// due has the devices whose hooks are known to be wrong, and unchecked those that are to be looked at anyway.
	due, unchecked map[maps.Ifindex]bool
	// refused says why a device could not be given its hooks.
	refused map[maps.Ifindex]string
	// nativeXDP is what the log last said about the uplink's.
	nativeXDP string
	// swept says that no other devices have hooks.
	swept      bool
	killSwitch loader.KillSwitch
}

func newHooks(programs *loader.FastPath) hooks {
	return hooks{
		programs: programs, claims: map[model.PortID]claim{}, portsOn: map[maps.Ifindex][]model.PortID{},
		due: map[maps.Ifindex]bool{}, refused: map[maps.Ifindex]string{},
	}
}

// claim is what a port needs. Its device is zero if it needs no hooks.
type claim struct {
	device maps.Ifindex
	role   loader.Role
	// policer is what OVS is configured to police the device with.
	policer model.Policer
	// qdisc is the type of its QoS row, which native XDP must not skip.
	qdisc string
}

func (h *hooks) claim(id model.PortID, now claim) {
	old, device := h.claims[id].device, now.device
	if h.claims[id] == now {
		return
	}
	set.Store(h.claims, id, now, device != 0)
	if old != 0 {
		rest := slices.DeleteFunc(h.portsOn[old], func(other model.PortID) bool { return other == id })
		set.Store(h.portsOn, old, rest, len(rest) > 0)
		h.due[old] = true
	}
	if device != 0 {
		h.portsOn[device] = append(h.portsOn[device], id)
		h.due[device] = true
	}
}

func (h *hooks) setOthers(now map[maps.Ifindex]loader.Role) {
	for _, devices := range []map[maps.Ifindex]loader.Role{h.others, now} {
		for device := range devices {
			before, had := h.others[device]
			if after, has := now[device]; had != has || before != after {
				h.due[device] = true
			}
		}
	}
	h.others = now
}

// role says whether a device should have hooks, and which.
func (h *hooks) role(device maps.Ifindex) (role loader.Role, wanted bool) {
	if role, wanted = h.others[device]; !wanted {
		for _, id := range h.portsOn[device] {
			role, wanted = max(role, h.claims[id].role), true
		}
	}
	return role, wanted && h.killSwitch.Mode != loader.Detached
}

// attach gives a device its hooks, and with them the policer whose place they take.
func (h *hooks) attach(device maps.Ifindex, role loader.Role) error {
	var policer model.Policer
	for _, id := range h.portsOn[device] {
		policer = cmp.Or(policer, h.claims[id].policer)
	}
	if err := h.programs.HoldPolicer(device, policer); err != nil {
		return err
	}
	return h.programs.Attach(device, role)
}

func (h *hooks) claimed() map[maps.Ifindex]bool {
	devices := map[maps.Ifindex]bool{}
	for device := range h.portsOn {
		devices[device] = true
	}
	for device := range h.others {
		devices[device] = true
	}
	return devices
}

func (h *hooks) checkAll() { h.unchecked = h.claimed() }

// followKillSwitch goes over every port and device when an operator has worked a switch.
func (s *Switch) followKillSwitch() error {
	w := s.written
	now, err := s.programs.KillSwitch()
	if err != nil || now == w.hooks.killSwitch {
		return err
	}
	mode := w.hooks.killSwitch.Mode
	w.hooks.killSwitch = now
	for device := range w.hooks.claimed() {
		w.hooks.due[device] = true
	}
	s.markAll()
	w.portSwitches, err = s.programs.PortSwitches()
	if err == nil && mode != now.Mode {
		err = s.releaseAll()
	}
	s.distrustAll()
	return err
}

// updateHooks does as much of the outstanding work as fits into one pass.
func (s *Switch) updateHooks() error {
	h := &s.written.hooks
	if !h.swept {
		h.swept, s.policingDue = true, true
		keep := h.claimed()
		if err := h.programs.DetachAllBut(func(device maps.Ifindex) bool { return keep[device] }); err != nil {
			s.log.Warn("cannot remove an earlier agent's hooks", "error", err)
		}
	}
	deadline := time.Now().Add(hookSlice)
	for _, devices := range []map[maps.Ifindex]bool{h.due, h.unchecked} {
		for device := range devices {
			if time.Now().After(deadline) {
				return nil
			}
			made := h.programs.HooksMade()
			s.updateHook(device)
			// Only a port that is new to its network is known to have had no part in any opened connection.
			_, other := h.others[device]
			missed := h.programs.HooksMade() != made && (other || !h.due[device])
			delete(devices, device)
			if missed {
				if err := s.releaseAll(); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (s *Switch) updateHook(device maps.Ifindex) {
	h, refusal := &s.written.hooks, ""
	role, wanted := h.role(device)
	if wanted {
		if err := h.attach(device, role); err != nil {
			refusal = err.Error()
		} else {
			s.adjustNativeXDP(device, role)
		}
	}
	if !wanted || refusal != "" {
		s.policingDue = true
		if err := h.programs.Detach(device); err != nil {
			s.log.Warn("cannot take the fast path off a device", "ifindex", device, "error", err)
		}
	}
	if h.refused[device] == refusal {
		return
	}
	set.Store(h.refused, device, refusal, refusal != "")
	if refusal != "" {
		s.log.Warn("a device stays on OVS", "ifindex", device, "reason", refusal)
	}
	for _, id := range h.portsOn[device] {
		s.dirtyPorts[id] = true
	}
	if _, other := h.others[device]; other {
		s.markAll()
	}
}

// adjustNativeXDP cannot fail a device: TC carries whatever XDP does not.
func (s *Switch) adjustNativeXDP(device maps.Ifindex, role loader.Role) {
	h, state := &s.written.hooks, "on"
	err := h.programs.AdjustNativeXDP(device, role)
	if role != loader.UplinkRole || !h.programs.HasNativeXDP() {
		if err != nil {
			s.log.Warn("cannot adjust native XDP to a device", "ifindex", device, "error", err)
		}
		return
	}
	if err != nil {
		state = "off: " + err.Error()
	}
	if state != h.nativeXDP {
		h.nativeXDP = state
		s.log.Info("native XDP on the uplink", "ifindex", device, "state", state)
		h.checkAll()
	}
}
