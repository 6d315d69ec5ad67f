package l2

import (
	"context"
	"errors"
	"time"

	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/loader"
	"shunt/maps"
)

// hookSlice is how long one pass may spend on hooks. The kernel takes tens of milliseconds over each change, and no
// port should have to wait for its flows behind a thousand of them.
const hookSlice = 50 * time.Millisecond

// hooks tracks which devices should have the programs.
type hooks struct {
	programs *loader.FastPath
	// deviceOf and portsOn are inverses. A device has two ports while it passes from one to the other.
	deviceOf map[model.PortID]maps.Ifindex
	portsOn  index[maps.Ifindex, model.PortID]
	others   map[maps.Ifindex]loader.Role

	// due has the devices whose hooks are known to be wrong, and unchecked those that are to be looked at anyway.
	due, unchecked set[maps.Ifindex]
	// policed has the due devices on which OVS is to enforce a rate limit.
	policed set[maps.Ifindex]
	// refused says why a device could not be given its hooks.
	refused map[maps.Ifindex]string
	// nativeXDP is what the log last said about the uplink's.
	nativeXDP string
	// swept says that no other devices have hooks.
	swept      bool
	killSwitch loader.KillSwitch
}

func newHooks(programs *loader.FastPath) hooks {
	return hooks{programs: programs, deviceOf: map[model.PortID]maps.Ifindex{}, refused: map[maps.Ifindex]string{}}
}

// claim says which device a port needs hooks on. Zero is none.
func (h *hooks) claim(id model.PortID, device maps.Ifindex) {
	old := h.deviceOf[id]
	if old == device {
		return
	}
	put(h.deviceOf, id, device, device != 0)
	if old != 0 {
		h.portsOn.remove(id, old)
		h.due.add(old)
	}
	if device != 0 {
		h.portsOn.add(id, device)
		h.due.add(device)
	}
}

func (h *hooks) setOthers(now map[maps.Ifindex]loader.Role) {
	for _, devices := range []map[maps.Ifindex]loader.Role{h.others, now} {
		for device := range devices {
			before, had := h.others[device]
			if after, has := now[device]; had != has || before != after {
				h.due.add(device)
			}
		}
	}
	h.others = now
}

// role says whether a device should have hooks, and which.
func (h *hooks) role(device maps.Ifindex) (role loader.Role, wanted bool) {
	if role, wanted = h.others[device]; !wanted {
		role, wanted = loader.PortRole, len(h.portsOn[device]) > 0
	}
	return role, wanted && h.killSwitch.Mode != loader.Detached
}

func (h *hooks) claimed() (devices set[maps.Ifindex]) {
	for device := range h.portsOn {
		devices.add(device)
	}
	for device := range h.others {
		devices.add(device)
	}
	return devices
}

func (h *hooks) checkAll() { h.unchecked = h.claimed() }

// followKillSwitch goes over every port and device when an operator has worked a switch.
func (f *accelerator) followKillSwitch() error {
	s := f.compiled
	now, err := f.programs.KillSwitch()
	if err != nil || now == s.hooks.killSwitch {
		return err
	}
	s.hooks.killSwitch = now
	s.hooks.due.addAll(s.hooks.claimed())
	f.markAll()
	s.portSwitches, err = f.programs.PortSwitches()
	return err
}

// updateHooks does as much of the outstanding work as fits into one pass.
func (f *accelerator) updateHooks(ctx context.Context) {
	h := &f.compiled.hooks
	if !h.swept {
		h.swept = true
		keep := h.claimed()
		if err := h.programs.DetachAllBut(keep.has); err != nil {
			f.agent.log.Warn("cannot remove an earlier agent's hooks", "error", err)
		}
	}
	deadline := time.Now().Add(hookSlice)
	for _, devices := range []set[maps.Ifindex]{h.due, h.unchecked} {
		for device := range devices {
			if time.Now().After(deadline) {
				return
			}
			f.updateHook(ctx, device)
			delete(devices, device)
		}
	}
}

func (f *accelerator) updateHook(ctx context.Context, device maps.Ifindex) {
	h, refusal := &f.compiled.hooks, ""
	role, wanted := h.role(device)
	if wanted {
		if err := h.programs.Attach(device, role); err != nil {
			refusal = err.Error()
		} else {
			f.adjustNativeXDP(device, role)
		}
	}
	if !wanted || refusal != "" {
		if err := errors.Join(h.programs.Detach(device), f.makeWayForPolicing(ctx, device)); err != nil {
			f.agent.log.Warn("cannot take the fast path off a device", "ifindex", device, "error", err)
		}
	}
	if h.refused[device] == refusal {
		return
	}
	if put(h.refused, device, refusal, refusal != ""); refusal != "" {
		f.agent.log.Warn("a device stays on OVS", "ifindex", device, "reason", refusal)
	}
	for id := range h.portsOn[device] {
		f.dirtyPorts.add(f.agent.ports[id])
	}
	if _, other := h.others[device]; other {
		f.markAll()
		f.showLimits()
	}
}

// adjustNativeXDP cannot fail a device: TC carries whatever XDP does not.
func (f *accelerator) adjustNativeXDP(device maps.Ifindex, role loader.Role) {
	h, state := &f.compiled.hooks, "on"
	err := h.programs.AdjustNativeXDP(device, role)
	if role != loader.UplinkRole || !h.programs.HasNativeXDP() {
		if err != nil {
			f.agent.log.Warn("cannot adjust native XDP to a device", "ifindex", device, "error", err)
		}
		return
	}
	if err != nil {
		state = "off: " + err.Error()
	}
	if state != h.nativeXDP {
		h.nativeXDP = state
		f.agent.log.Info("native XDP on the uplink", "ifindex", device, "state", state)
		h.checkAll()
	}
}

// notePolicing has a device that OVS is to police cleared of whatever is in its way.
func (h *hooks) notePolicing(iface ovs.Interface) {
	if device := maps.Ifindex(iface.Index); device != 0 && isPoliced(iface) {
		h.policed.add(device)
		h.due.add(device)
	}
}

func (f *accelerator) makeWayForPolicing(ctx context.Context, device maps.Ifindex) error {
	policed := f.compiled.hooks.policed
	if !policed.has(device) {
		return nil
	}
	delete(policed, device)
	if freed, err := loader.FreeIngress(device); !freed {
		return err
	}
	// OVS has failed to police the device while the qdisc was in the way, and tries again only on a change.
	return f.agent.db.Apply(ctx, new(ovs.Txn))
}
