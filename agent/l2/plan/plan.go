// Package plan computes what the L2 agent's node should hold. It does no I/O.
//
// A pass has two phases, because flows name ports by numbers that only ovs-vswitchd can give. Devices places the ports
// in their networks and says which OVSDB rows they need. Once those are written, Flows compiles the bridges' tables.
// Both look only at what has changed.
package plan

import (
	"net/netip"
	"slices"
	"time"

	"shunt/agent/l2/state"
	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/agent/set"
	"shunt/flows"
)

// Plan is what the node should hold. It belongs to one goroutine.
type Plan struct {
	state      *state.State
	extensions []Extension
	pass       Pass
	// diverted has the addresses of every Diverter.
	diverted []netip.Addr

	// tunnel is nil on a node without tunnels.
	tunnel *Bridge

	ports      map[model.PortID]*port
	groupUsers set.Index[model.GroupID, model.PortID]
	failed     set.Of[model.PortID]
	networks   networks
	tunnels    tunnels

	// unplaced has the ports that the first phase has yet to look at, and uncompiled those that the second has.
	unplaced, uncompiled set.Of[model.PortID]
	// unwritten has each extension's latest devices, by its place in the list, and then the tunnel ports, until they are written.
	unwritten map[int]*Devices
	// synced and tunnelsSynced are what the state said in the last pass.
	synced, tunnelsSynced bool
	update                Update
}

// Update says what a pass has changed in the plan.
type Update struct {
	// Ports have been planned anew. Those in Narrowed may have lost a permission, so their fast path has to be
	// suspended before the plan is written.
	Ports, Narrowed set.Of[model.PortID]
	Networks        set.Of[model.NetworkID]
	// Tunnels says of each that has changed whether it has a port.
	Tunnels map[model.Tunnel]bool
	// Opened has the local VLANs that were given to a network that did not have them before, and Closed those whose
	// network has left.
	Opened, Closed []model.LocalVLAN
	Notes          []Note
}

// New returns the plan of a node that has bridges and nothing else.
func New(s *state.State, extensions []Extension) *Plan {
	settings := s.Settings
	p := &Plan{
		state: s, extensions: extensions, ports: map[model.PortID]*port{}, unwritten: map[int]*Devices{},
		networks: networks{byKey: map[networkKey]*network{}, bySegment: map[model.Segment]*network{}}, tunnels: newTunnels(),
		update: Update{Tunnels: map[model.Tunnel]bool{}},
		pass: Pass{State: s, Compiler: flows.Integration{
			Firewall: settings.Firewall, EtherTypes: settings.PermittedEtherTypes, EgressDirect: settings.EgressDirect,
			Distributed: settings.DistributedRouting, Userspace: settings.OVS.Datapath != model.KernelDatapath, Hint: settings.Hint,
			FirewallGroups: settings.FirewallGroups == model.OVSGroupDriver,
		}},
	}
	for _, extension := range extensions {
		if e, ok := extension.(Diverter); ok {
			p.diverted = append(p.diverted, e.Diverts()...)
		}
	}
	p.declareBridges()
	return p
}

// OpeningMembers returns those members of an address set with which connections may open in the fast path.
func (p *Plan) OpeningMembers(id model.AddressSetID) []model.Member {
	// The hybrid firewall leaves out those that its ipset has no room for.
	if p.state.Settings.Firewall == model.HybridFirewall && len(p.state.AddressSets[id]) >= model.MaxSetMembers {
		return nil
	}
	return policy.MembersExcept(p.state.AddressSets[id], p.diverted)
}

// Note takes in what has changed in the state, for the next pass.
func (p *Plan) Note(changes state.Changes) {
	p.pass.Changed.Merge(changes)
	p.unplaced.AddAll(changes.Ports)
	for id := range changes.Groups {
		p.unplaced.AddAll(p.groupUsers[id])
	}
	for id := range changes.Forwarding {
		p.networks.dirty.AddAll(p.networks.byID[id])
	}
	for vlan := range changes.VLANs {
		p.networks.vlans.avoid(vlan)
	}
	for name := range changes.Interfaces {
		p.noteInterface(name)
		p.noteTunnelPort(name)
	}
	if changes.Release {
		p.unplaced.Add(set.Sorted(p.ports)...)
	}
	p.noteTunnels(changes)
}

// Retry has the next pass try again to wire the ports that have failed.
func (p *Plan) Retry() { p.unplaced.AddAll(p.failed) }

// Pending reports whether the next pass has anything to plan.
func (p *Plan) Pending() bool {
	return p.state.Synced && len(p.unplaced)+len(p.uncompiled)+len(p.pass.Changed.AddressSets)+len(p.networks.dirty)+len(p.tunnels.dirty) > 0
}

// Devices is the first phase. It returns the extensions' devices and the tunnel ports, and does so again until Written
// is called for them. Meanwhile the flows do without them.
func (p *Plan) Devices(now time.Time) (planned []*Devices) {
	// Before the source has answered for every port, what is missing from the state means nothing.
	if !p.state.Synced {
		return nil
	}
	p.pass.Now = now
	p.placePorts()
	for i, extension := range p.extensions {
		if e, ok := extension.(DeviceExtension); ok {
			if devices := e.Devices(&p.pass); devices != nil {
				p.unwritten[i] = devices
			}
		}
	}
	p.unwritten[p.tunnelsPlace()] = p.tunnelPorts()
	for _, i := range set.Sorted(p.unwritten) {
		planned = append(planned, p.unwritten[i])
	}
	return planned
}

// tunnelsPlace is the key of the tunnel ports in unwritten.
func (p *Plan) tunnelsPlace() int { return len(p.extensions) }

// Written notes that devices exist.
func (p *Plan) Written(devices *Devices) {
	for i, unwritten := range p.unwritten {
		if unwritten == devices {
			delete(p.unwritten, i)
		}
	}
}

// Flows is the second phase. It brings the bridges' tables up to date, and returns what both phases have changed.
func (p *Plan) Flows() Update {
	p.readPatches()
	if p.state.Synced {
		p.compileShared()
		p.compilePorts()
		p.compileTunnels()
		p.compileNetworks()
		p.pass.Changed, p.pass.Ports, p.pass.Repatched = state.Changes{}, nil, false
	}
	update := p.update
	update.Notes, p.pass.notes, p.update = p.pass.notes, nil, Update{Tunnels: map[model.Tunnel]bool{}}
	return update
}

func (p *Plan) compileShared() {
	for _, extension := range p.extensions {
		e, ok := extension.(SharedExtension)
		if !ok {
			continue
		}
		shared := e.Shared(&p.pass)
		p.uncompiled.Add(slices.DeleteFunc(shared.Recompile, func(id model.PortID) bool { return p.ports[id] == nil })...)
		p.update.Narrowed.Add(shared.Narrowed...)
		for _, grant := range shared.Grants {
			if _, withdrew := grant.Bridge.Table.Set(grant.Unit, grant.Flows); withdrew {
				isNew := func(id model.PortID) bool { return !p.Compiled(id) }
				p.update.Narrowed.Add(slices.DeleteFunc(grant.Users, isNew)...)
			}
		}
	}
}
