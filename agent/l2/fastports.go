package l2

import (
	"cmp"
	"errors"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/maps"
)

// fastPort is a wired port as the maps have it.
type fastPort struct {
	maps.Port
	network model.NetworkID
	sources []model.AddressPair
	// live says that the device's slot has a generation.
	live bool
}

// fastNetwork is a network as the maps have it.
type fastNetwork struct {
	ports set[*fastPort]
	exit  *maps.Attachment
}

func (f *accelerator) suspendPort(id model.PortID) error {
	s := f.compiled
	entry := s.ports[id]
	switch {
	case entry == nil:
		return nil
	case entry.Device != nil:
		entry.live = false
		return s.maps.Suspend(entry.Device.Slot)
	case entry.Transit:
		entry.Transit, s.transitCut = false, true
		return errors.Join(f.updateNetwork(entry.network), f.endCutTransit())
	default:
		return nil
	}
}

// endCutTransit ends every routed lease, since a lease does not say which of a router's ports it bypasses. Those that
// are still allowed cost one slow packet each.
func (f *accelerator) endCutTransit() error {
	if !f.compiled.transitCut {
		return nil
	}
	f.compiled.transitCut = false
	return f.compiled.maps.RenewTransit()
}

// updatePort gives a port its slot and its hooks, or takes them away. The entries follow with its network.
func (f *accelerator) updatePort(id model.PortID) (err error) {
	s, p := f.compiled, f.agent.ports[id]
	old := cmp.Or(s.ports[id], &fastPort{})
	if n := s.networks[old.network]; n != nil {
		delete(n.ports, old)
		f.dirtyNetworks.add(old.network)
	}
	delete(s.ports, id)

	entry, want, status := &fastPort{}, maps.Attachment{}, admin.Acceleration{}
	revoking := f.agent.revocations.has(id)
	if p != nil && p.network != nil {
		filtered := f.agent.settings.Firewall != model.NoFirewall && p.answer.Filtered()
		entry = &fastPort{Port: maps.Port{Port: p.answer, Filtered: filtered}, network: p.network.id, sources: p.answer.Sources()}
		s.ports[id] = entry
		s.hooks.notePolicing(p.device)
		f.fastNetwork(entry.network).ports.add(entry)
		f.dirtyNetworks.add(entry.network)

		switch status.Reason = f.portObstacle(p); {
		case status.Reason != "":
		case p.answer.BelongsToRouter():
			entry.Transit = !revoking
		default:
			var noInput error
			if want, noInput = inputOf(p); noInput != nil {
				status.Reason = noInput.Error()
			}
		}
		if status.Reason == "" && revoking {
			status.Reason = "its policy is changing"
		}
	}
	s.transitCut = s.transitCut || old.Transit && (!entry.Transit || entry.network != old.network)

	s.hooks.claim(id, want.Ifindex)
	if refusal := s.hooks.refused[want.Ifindex]; refusal != "" {
		want, status.Reason = maps.Attachment{}, refusal
	}
	if entry.Device, err = f.reattach(old.Device, want, want.Ifindex != 0); err != nil {
		return err
	}
	status.Accelerated = s.ports[id] != nil && status.Reason == ""
	f.board.setPort(id, fastVerdict{status, entry.Device})

	if entry.Device != nil && entry.Device != old.Device {
		f.agent.arrive(id)
	}
	entry.live = entry.Device != nil && !revoking && !f.agent.arriving(id)
	if entry.live && (!old.live || entry.Device != old.Device || entry.network != old.network) {
		return s.maps.Renew(entry.Device.Slot)
	}
	return nil
}

// reattach returns have if it is what is wanted. Otherwise it releases it, and returns a suspended one or nil.
func (f *accelerator) reattach(have *maps.Attachment, want maps.Attachment, wanted bool) (_ *maps.Attachment, err error) {
	if have != nil {
		if wanted && have.Ifindex == want.Ifindex && have.MTU == want.MTU {
			return have, nil
		}
		if err := f.compiled.maps.Release(have.Slot); err != nil {
			return nil, err
		}
	}
	if !wanted {
		return nil, nil
	}
	want.Slot, err = f.compiled.maps.Allocate()
	return &want, err
}

// portObstacle says why a wired port stays on OVS, if it does.
func (f *accelerator) portObstacle(p *port) string {
	if reason := cmp.Or(f.compiled.survey.obstacle, interfaceObstacle(p.device)); reason != "" {
		return reason
	}
	switch on, chosen := f.compiled.portSwitches[p.id]; {
	case chosen && !on:
		return `switched off by "shunt fastpath off --port"`
	case !chosen && f.compiled.hooks.killSwitch.OnlyChosen:
		return `only ports chosen by "shunt fastpath on --port" are accelerated`
	case len(f.agent.networksByID[p.network.id]) > 1:
		return "its network reaches this node by several segments"
	case p.answer.QoS.Limited():
		return "its QoS policy has a rate limit or a minimum bandwidth"
	case p.answer.QoS.MarkDSCP && p.answer.BelongsToRouter():
		return "its QoS policy marks what the router sends"
	case p.answer.Incoming:
		return "its VM is migrating to this node"
	case isTrunkPatch(p.device):
		return "it is part of a trunk"
	default:
		return ""
	}
}

func (f *accelerator) fastNetwork(id model.NetworkID) *fastNetwork {
	if f.compiled.networks[id] == nil {
		f.compiled.networks[id] = &fastNetwork{}
	}
	return f.compiled.networks[id]
}

func (f *accelerator) updateNetworks() error {
	for id := range f.dirtyNetworks {
		if err := f.updateNetwork(id); err != nil {
			return err
		}
	}
	f.dirtyNetworks = nil
	return f.endCutTransit()
}

func (f *accelerator) updateNetwork(id model.NetworkID) (err error) {
	s, state := f.compiled, f.fastNetwork(id)
	compiled := maps.Network{ID: id}
	var way exit
	if segments := f.agent.networksByID[id]; len(segments) == 1 {
		for n := range segments {
			compiled.Segment = n.Segment
			if tunnelObstacle(n.Segment.Type) == "" {
				way = s.survey.exits[n.bridge]
			}
			if n.bridge != nil && n.bridge == f.agent.tunnel {
				compiled.Remotes = f.agent.forwardingOf(n).Remotes
			}
		}
	}
	old := state.exit
	if state.exit, err = f.reattach(old, way.Attachment, way.nic != 0 && s.hooks.refused[way.nic] == ""); err != nil {
		return err
	}
	compiled.Exit = state.exit
	for entry := range state.ports {
		compiled.Ports = append(compiled.Ports, entry.Port)
	}
	moved, err := s.maps.SetNetwork(id, maps.CompileNetwork(compiled))
	if err == nil && state.exit != nil && (moved || state.exit != old) {
		err = s.maps.Renew(state.exit.Slot)
	}
	if state.exit == nil && len(state.ports) == 0 {
		delete(s.networks, id)
	}
	return err
}

func (f *accelerator) updatePeers() error {
	removed := false
	for peer := range f.dirtyPeers {
		_, present := f.agent.tunnels.ports[peer]
		removed = removed || !present
		if err := f.compiled.maps.SetPeer(peer, present); err != nil {
			return err
		}
	}
	if f.dirtyPeers = nil; removed {
		return f.endExitLeases()
	}
	return nil
}

func (f *accelerator) updateDVRMACs() error {
	s, now := f.compiled, f.agent.desired.dvrMACs
	if s.dvrMACs == now {
		return nil
	}
	s.dvrMACs = now
	if changed, err := s.maps.SetDVRMACs(now); err != nil || !changed {
		return err
	}
	return f.endExitLeases()
}

// endExitLeases ends the leases of all flows that enter or leave the node.
func (f *accelerator) endExitLeases() error {
	for _, n := range f.compiled.networks {
		if n.exit != nil {
			if err := f.compiled.maps.Renew(n.exit.Slot); err != nil {
				return err
			}
		}
	}
	return nil
}
