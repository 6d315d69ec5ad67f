package fastpath

import (
	"cmp"
	"context"
	"errors"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/policy"
	"shunt/agent/set"
	"shunt/loader"
	"shunt/maps"
)

// Port is a wired port. One that stays on OVS is set too, since the maps must know whose its MACs are.
type Port struct {
	*model.Port
	// Device is the port's interface on the integration bridge.
	Device vswitch.Interface
	// Trunk is set if the port's packets come by a trunk's bridge.
	Trunk vswitch.Entrance
	// Verdict is that of all the port's features.
	Verdict model.Verdict
	// Zone is the conntrack zone of the port's firewall, or zero if that tracks no connections.
	Zone model.Zone
	// HasPaths says that nothing but Rules sets some of its packets to one MAC apart from others, so that its connections
	// may open in the fast path.
	HasPaths bool
	Rules    policy.Port
	// Revoking says that a change to the port may not be in force yet.
	Revoking bool
}

// writtenPort is a wired port as the maps have it.
type writtenPort struct {
	maps.Port
	network model.NetworkID
	// live says that the device's slot has a generation.
	live bool
	// gains says that the port is accelerated, or will be once a change to it is in force.
	gains    bool
	entrance vswitch.Entrance
	policy   *loader.Policy
}

// SetPort takes note of a port. The zero Port is one that is not wired, or has gone.
func (s *Switch) SetPort(id model.PortID, p Port) {
	s.trunkBridges.Remove(id, s.ports[id].Trunk.Bridge)
	if p.Trunk.Name != "" && p.Verdict.Granted() {
		s.trunkBridges.Add(id, p.Trunk.Bridge)
	}
	set.Store(s.ports, id, p, p.Port != nil)
	s.dirtyPorts[id] = true
	s.policingDue = s.policingDue || isPoliced(p.Device) || p.Port != nil && p.QoS.Limited()
}

func (s *Switch) suspendPort(id model.PortID) error {
	w := s.written
	entry := w.ports[id]
	switch {
	case entry == nil:
		return nil
	case entry.Device != nil:
		entry.live = false
		if err := w.maps.Suspend(entry.Device.Slot); err != nil || keepsItsInput(entry, s.ports[id]) {
			return err
		}
		// Conntrack is about to be flushed of whatever changes hands.
		return s.release(w.networks[entry.network])
	case entry.Transit:
		entry.Transit, w.transitCut = false, true
		return errors.Join(s.updateNetwork(entry.network), s.endCutTransit())
	default:
		return nil
	}
}

// endCutTransit ends every routed lease, since a lease does not say which of a router's ports it bypasses. Those that
// are still allowed cost one slow packet each.
func (s *Switch) endCutTransit() error {
	if !s.written.transitCut {
		return nil
	}
	s.written.transitCut = false
	return s.written.maps.RenewTransit()
}

// updatePort gives a port its slot and its hooks, or takes them away. The entries follow with its network.
func (s *Switch) updatePort(id model.PortID) (err error) {
	w := s.written
	old := cmp.Or(w.ports[id], &writtenPort{})
	if n := w.networks[old.network]; n != nil {
		delete(n.ports, id)
		s.dirtyNetworks[old.network] = true
	}
	delete(w.ports, id)

	entry, want, verdict := &writtenPort{}, maps.Attachment{}, model.Verdict{}
	p, wired := s.ports[id]
	if wired {
		filtered := s.config.Settings.Filters(p.Port)
		entry = &writtenPort{Port: maps.Port{Port: p.Port, Filtered: filtered, HasPaths: p.HasPaths}, network: p.Network, entrance: p.entrance()}
		entry.Zone, entry.Userspace, entry.Limits = p.Zone, s.usesUserspaceConntrack(), limitsOf(p, s.config.Settings)
		w.ports[id] = entry
		w.network(p.Network).ports[id] = entry
		s.dirtyNetworks[p.Network] = true

		want, verdict = s.evaluate(p, w)
		entry.gains = verdict.Granted() && w.hooks.refused[want.Ifindex] == ""
		if verdict.Granted() && p.Revoking {
			verdict = model.StaySlow("its policy is changing")
		}
		entry.Transit = verdict.Granted() && p.BelongsToRouter()
	}
	w.transitCut = w.transitCut || old.Transit && (!entry.Transit || entry.network != old.network)

	w.hooks.claim(id, claim{want.Ifindex, roleFor(entry.Limits), standInFor(entry.Limits.Policed), p.Device.Port.QoSType})
	if refusal := w.hooks.refused[want.Ifindex]; refusal != "" {
		want, verdict = maps.Attachment{}, model.StaySlow(refusal)
	}
	entry.Device, err = s.reattach(old.Device, want, want.Ifindex != 0)
	if s.shortOfRoom("some ports", err) {
		verdict = model.StaySlow(err.Error())
	} else if err != nil {
		return err
	}
	if entry.Device != nil && entry.Filtered && entry.HasPaths && w.keeper != nil {
		if entry.policy, err = s.addPolicy(p); err != nil {
			return err
		}
		entry.Policy = cmp.Or(entry.policy, &loader.Policy{}).ID
	}
	if err := w.maps.RemovePolicy(old.policy); err != nil {
		return err
	}
	s.status.setPort(id, portStatus{Acceleration(verdict), entry.network, entry.Device}, wired)

	if entry.Device != nil && entry.Device != old.Device {
		s.arrivals.add(id)
	}
	entry.live = entry.Device != nil && verdict.Granted() && !s.arrivals.has(id)
	if entry.live && (!old.live || entry.Device != old.Device || entry.network != old.network) {
		return w.maps.Renew(entry.Device.Slot)
	}
	return nil
}

// reattach returns have if it is what is wanted. Otherwise it releases it, and returns a suspended one or nil.
func (s *Switch) reattach(have *maps.Attachment, want maps.Attachment, wanted bool) (_ *maps.Attachment, err error) {
	if have != nil {
		if wanted && have.Ifindex == want.Ifindex && have.VLAN == want.VLAN && have.MTU == want.MTU {
			return have, nil
		}
		if err := s.written.maps.Release(have.Slot); err != nil {
			return nil, err
		}
	}
	if !wanted {
		return nil, nil
	}
	want.Slot, err = s.written.maps.Allocate()
	if err != nil {
		return nil, err
	}
	return &want, nil
}

// evaluate adds to a port's own verdict what the node, its device and the operator have to say. With a grant it
// returns the device that needs hooks, which a router's port does not.
func (s *Switch) evaluate(p Port, w *written) (maps.Attachment, model.Verdict) {
	reason := cmp.Or(w.node.slowReason, w.node.copying[p.Trunk.Bridge], w.node.limitReason(p, s.config.Settings.OVS.Datapath))
	switch on, chosen := w.portSwitches[p.ID]; {
	case reason != "":
	case chosen && !on:
		reason = `switched off by "shunt fastpath off --port"`
	case !chosen && w.hooks.killSwitch.OnlyChosen:
		reason = `only ports chosen by "shunt fastpath on --port" are accelerated`
	case len(s.networks[p.Network].Segments) > 1:
		reason = "its network reaches this node by several segments"
	case !p.Verdict.Granted() || p.BelongsToRouter():
		return maps.Attachment{}, p.Verdict
	default:
		input, err := inputOf(p)
		if err == nil {
			return input, p.Verdict
		}
		reason = err.Error()
	}
	return maps.Attachment{}, model.StaySlow(reason)
}

// DryRun says what status would show if acceleration were on and all that has been set were committed. It changes
// nothing.
func (s *Switch) DryRun(ctx context.Context) (ports map[model.PortID]admin.Acceleration, limits []string) {
	w := &written{node: s.probeNode(ctx)}
	// An agent would make the switches anew if it could not read them.
	w.hooks.killSwitch, w.portSwitches, _ = loader.ReadSwitches(s.config.FastPath.PinPath)
	w.hooks.refused = map[maps.Ifindex]string{}
	probe := func(device maps.Ifindex, role loader.Role) {
		if err := loader.ProbeDevice(s.config.FastPath, loader.HookFor(s.config.Settings.OVS.Datapath), device, role); err != nil {
			w.hooks.refused[device] = err.Error()
		}
	}
	for device, role := range w.node.devices {
		probe(device, role)
	}
	ports = map[model.PortID]admin.Acceleration{}
	for id, p := range s.ports {
		input, verdict := s.evaluate(p, w)
		if input.Ifindex != 0 {
			probe(input.Ifindex, roleFor(limitsOf(p, s.config.Settings)))
		}
		if refusal := w.hooks.refused[input.Ifindex]; refusal != "" {
			verdict = model.StaySlow(refusal)
		}
		ports[id] = Acceleration(verdict)
	}
	return ports, w.limits()
}
