package fastpath

import (
	"errors"
	"fmt"
	"slices"

	"shunt/agent/model"
	"shunt/agent/set"
	"shunt/maps"
)

// Network is a network that has wired ports on this node.
type Network struct {
	// Segments are those by which it reaches the node. With more than one it stays on OVS.
	Segments []model.Segment
	// VLAN is the local VLAN of the one segment.
	VLAN model.LocalVLAN
	// Remotes are the ports that l2population has placed behind tunnel peers.
	Remotes []model.RemotePort
}

// writtenNetwork is a network as the maps have it.
type writtenNetwork struct {
	ports map[model.PortID]*writtenPort
	exit  *maps.Attachment
	// paused says that the exit is suspended while its bond settles.
	paused bool
	// zone is zero unless connections open on the network. inputs are those that have given them hints since they were
	// last released.
	zone   model.Zone
	inputs map[*maps.Attachment]bool
	// portZones are the entries by which those connections would be handed over.
	portZones maps.PortZones
	// checked is the last connection that the self-check has looked at.
	checked model.Tuple
}

// SetNetwork takes note of a network. One without segments has left the node.
func (s *Switch) SetNetwork(id model.NetworkID, n Network) {
	if (len(n.Segments) > 1) != (len(s.networks[id].Segments) > 1) {
		s.markAll()
	}
	set.Store(s.networks, id, n, len(n.Segments) > 0)
	s.dirtyNetworks[id] = true
}

// SetTunnel takes note of whether a tunnel has a working port.
func (s *Switch) SetTunnel(tunnel model.Tunnel, present bool) {
	set.Store(s.tunnels, tunnel, true, present)
	s.dirtyTunnels[tunnel] = true
}

// SetDVRMACs takes note of the MACs under which nodes send what they have routed. Nil is for a node without DVR.
func (s *Switch) SetDVRMACs(macs *model.DVRMACs) { s.dvrMACs = macs }

func (w *written) network(id model.NetworkID) *writtenNetwork {
	if w.networks[id] == nil {
		w.networks[id] = &writtenNetwork{ports: map[model.PortID]*writtenPort{}}
	}
	return w.networks[id]
}

func (s *Switch) updateNetworks() error {
	for id := range s.dirtyNetworks {
		if err := s.updateNetwork(id); err != nil {
			return err
		}
	}
	clear(s.dirtyNetworks)
	return s.endCutTransit()
}

func (s *Switch) updateNetwork(id model.NetworkID) (err error) {
	w := s.written
	state, compiled := w.network(id), maps.Network{ID: id}
	var way exit
	if n := s.networks[id]; len(n.Segments) == 1 {
		compiled.Segment, compiled.Remotes = n.Segments[0], n.Remotes
		way = w.node.exits[carrierOf(compiled.Segment)]
		compiled.Hashed = way.hashed
		if way.Ifindex != 0 {
			compiled.OtherLegs = way.nics[1:]
		}
		if w.keeper != nil {
			compiled.Zone, compiled.Hybrid = model.Zone(n.VLAN), s.isHybrid()
		}
	}
	old, wasPaused := state.exit, state.paused
	refused := slices.ContainsFunc(way.nics, func(nic maps.Ifindex) bool { return w.hooks.refused[nic] != "" })
	state.paused = way.settling
	state.exit, err = s.reattach(old, way.Attachment, way.nics != nil && !refused)
	if err != nil && !s.shortOfRoom(fmt.Sprintf("network %s between nodes", id), err) {
		return err
	}
	compiled.Exit = state.exit
	for _, entry := range state.ports {
		compiled.Ports = append(compiled.Ports, entry.Port)
	}
	if err := s.updateZone(state, compiled); err != nil {
		return err
	}
	moved, err := w.maps.SetNetwork(id, maps.CompileNetwork(compiled))
	s.status.setNetwork(id, err)
	if s.shortOfRoom(fmt.Sprintf("network %s", id), err) {
		err = s.withdraw(id, state)
	} else if err == nil && (moved || state.exit != old || state.paused != wasPaused) {
		err = s.renewExit(state)
	}
	if state.exit == nil && len(state.ports) == 0 {
		delete(w.networks, id)
	}
	return err
}

// withdraw takes all of a network's entries from the maps, and ends its leases. Its ports keep their slots and hooks.
func (s *Switch) withdraw(id model.NetworkID, n *writtenNetwork) error {
	if err := s.release(n); err != nil {
		return err
	}
	writer := s.written.maps
	_, err := writer.SetNetwork(id, maps.NetworkEntries{})
	for _, entry := range n.ports {
		if entry.live {
			err = errors.Join(err, writer.Renew(entry.Device.Slot))
		}
	}
	return errors.Join(err, s.renewExit(n))
}

// renewExit ends the leases of a network's flows that enter or leave the node.
func (s *Switch) renewExit(n *writtenNetwork) error {
	switch {
	case n.exit == nil:
		return nil
	case n.paused:
		return s.written.maps.Suspend(n.exit.Slot)
	default:
		return s.written.maps.Renew(n.exit.Slot)
	}
}

func (s *Switch) updateTunnels() error {
	removed := false
	for tunnel := range s.dirtyTunnels {
		removed = removed || !s.tunnels[tunnel]
		err := s.written.maps.SetTunnel(tunnel, s.tunnels[tunnel])
		if err != nil && !s.shortOfRoom("the tunnels to some peers", err) {
			return err
		}
	}
	clear(s.dirtyTunnels)
	if removed {
		return s.endExitLeases()
	}
	return nil
}

func (s *Switch) updateDVRMACs() error {
	w := s.written
	if w.dvrMACs == s.dvrMACs {
		return nil
	}
	w.dvrMACs = s.dvrMACs
	changed, err := w.maps.SetDVRMACs(s.dvrMACs)
	if !s.shortOfRoom("what other nodes have routed", err) && (err != nil || !changed) {
		return err
	}
	return s.endExitLeases()
}

// endExitLeases ends the leases of all flows that enter or leave the node.
func (s *Switch) endExitLeases() error {
	for _, n := range s.written.networks {
		if err := s.renewExit(n); err != nil {
			return err
		}
	}
	return nil
}
