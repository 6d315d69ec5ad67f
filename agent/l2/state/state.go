// Package state holds what the L2 agent plans from: what its source wants, and what it has seen of Open vSwitch.
package state

import (
	"slices"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/policy"
	"shunt/agent/set"
)

// State belongs to one goroutine. Its methods note what they change.
type State struct {
	Settings model.SwitchSettings
	// Ports has the Neutron ports that are plugged into the integration bridge.
	Ports map[model.PortID]*Port
	Wanted
	Seen

	changes Changes
}

// Wanted is what the source has said, apart from its answers for ports. The fields are those of model.SwitchUpdate.
type Wanted struct {
	Groups      map[model.GroupID]*model.SecurityGroup
	AddressSets policy.Sets
	Forwarding  map[model.NetworkID]*model.Forwarding
	Tunnels     set.Of[model.Tunnel]
	DVRMACs     *model.DVRMACs
	Release     model.Release
	Names       model.Names

	Synced, TunnelsSynced bool
	Revision              uint64
}

// Port is a Neutron port that is, or just was, plugged into the integration bridge.
type Port struct {
	ID model.PortID
	// Device is the interface that is taken for the port. It is zero if the port has been unplugged.
	Device vswitch.Interface
	// Answer is what the source last said. It is nil until Answered, and for a port that is not bound here.
	Answer   *model.Port
	Answered bool

	// interfaces names all that claim to be the port.
	interfaces set.Of[string]
}

// Plugged reports whether the port has an interface.
func (p *Port) Plugged() bool { return p.Device.Name != "" }

// Changes names what is different since the last TakeChanges.
type Changes struct {
	Ports       set.Of[model.PortID]
	Groups      set.Of[model.GroupID]
	AddressSets set.Of[model.AddressSetID]
	Forwarding  set.Of[model.NetworkID]
	Tunnels     set.Of[model.Tunnel]
	Interfaces  set.Of[string]
	// Attached has the ports that have got a new device, even if it is just like the last.
	Attached set.Of[model.PortID]
	// VLANs have been seen in an earlier agent's flows.
	VLANs            set.Of[model.LocalVLAN]
	DVRMACs, Release bool
	// Config says that rows other than interfaces and ports may have changed.
	Config bool
}

// Merge adds other to c.
func (c *Changes) Merge(other Changes) {
	c.Ports.AddAll(other.Ports)
	c.Groups.AddAll(other.Groups)
	c.AddressSets.AddAll(other.AddressSets)
	c.Forwarding.AddAll(other.Forwarding)
	c.Tunnels.AddAll(other.Tunnels)
	c.Interfaces.AddAll(other.Interfaces)
	c.Attached.AddAll(other.Attached)
	c.VLANs.AddAll(other.VLANs)
	c.DVRMACs, c.Release, c.Config = c.DVRMACs || other.DVRMACs, c.Release || other.Release, c.Config || other.Config
}

// New returns a state that wants and has seen nothing.
func New(settings model.SwitchSettings) *State {
	return &State{
		Settings: settings, Ports: map[model.PortID]*Port{},
		Wanted: Wanted{
			Groups: map[model.GroupID]*model.SecurityGroup{}, AddressSets: policy.Sets{},
			Forwarding: map[model.NetworkID]*model.Forwarding{},
		},
		Seen: Seen{Interfaces: map[string]vswitch.Interface{}},
	}
}

// TakeChanges returns what has changed since it was last called.
func (s *State) TakeChanges() Changes {
	changes := s.changes
	s.changes = Changes{}
	return changes
}

// Untaken returns the ports that have changed since the last TakeChanges.
func (s *State) Untaken() set.Of[model.PortID] { return s.changes.Ports }

// Accept takes in an update from the source.
func (s *State) Accept(update model.SwitchUpdate) {
	for id, members := range update.AddressSets {
		set.Store(s.AddressSets, id, members, members != nil)
		s.changes.AddressSets.Add(id)
	}
	for id, group := range update.Groups {
		set.Store(s.Groups, id, group, group != nil)
		s.changes.Groups.Add(id)
	}
	for id, answer := range update.Ports {
		if p := s.Ports[id]; p != nil {
			p.Answered, p.Answer = true, answer
			s.changes.Ports.Add(id)
		}
	}
	for id, forwarding := range update.Forwarding {
		set.Store(s.Forwarding, id, forwarding, forwarding != nil)
		s.changes.Forwarding.Add(id)
	}
	// With l2population the networks name their tunnels instead.
	if settings := s.Settings.Tunnels; !settings.L2Population {
		for tunnel, present := range update.Tunnels {
			if slices.Contains(settings.Types, tunnel.Type) {
				s.Tunnels.Put(tunnel, present)
				s.changes.Tunnels.Add(tunnel)
			}
		}
	}
	if update.DVRMACs != nil && s.Settings.DistributedRouting {
		s.acceptDVRMACs(update.DVRMACs)
	}
	if update.Release != 0 && update.Release != s.Release {
		s.Release, s.changes.Release = update.Release, true
	}
	if update.Names != nil {
		s.Names = *update.Names
	}
	s.Synced, s.TunnelsSynced = s.Synced || update.Synced, s.TunnelsSynced || update.TunnelsSynced
	s.InheritedForwarding = s.InheritedForwarding && !s.TunnelsSynced
	s.Revision = max(s.Revision, update.Revision)
}

func (s *State) acceptDVRMACs(macs *model.DVRMACs) {
	if s.DVRMACs == nil || s.DVRMACs.Local != macs.Local {
		for id, p := range s.Ports {
			if p.Answer != nil && p.Answer.Distributed() {
				s.changes.Ports.Add(id)
			}
		}
	}
	s.DVRMACs, s.changes.DVRMACs = macs, true
}

// Forget drops a port that has been unplugged, with the source's answer for it.
func (s *State) Forget(id model.PortID) { delete(s.Ports, id) }
