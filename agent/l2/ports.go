package l2

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/flows"
)

// port is a Neutron port that is plugged into the integration bridge.
type port struct {
	id model.PortID
	// devices names the interfaces that claim to be the port, and device is the one that is taken for it.
	devices set[string]
	device  vswitch.Interface

	// answer is what the source last said. It is nil before the port is answered, and for one that is not bound here.
	answer          *model.Port
	asked, answered bool
	// reported is the state that the source was last told of, or zero if it has answered since.
	reported model.PortState
	// fresh says that no agent has wired the port or reported on it yet.
	fresh bool
	// replugged says that the port has got a new device, which the source is yet to hear.
	replugged bool
	// logged is the state that the log last gave.
	logged admin.PortState
	// pluggedAt is zero unless the port was plugged while the agent ran, and is on its way to being wired.
	pluggedAt time.Time

	// network is nil unless the port is wired. wired and sets are then what its flows are compiled from.
	network *network
	wired   flows.Port
	sets    []model.AddressSetID
	// compiled says that the table has flows for the port.
	compiled bool
	// leavesBy is the other bridge that has flows for the port, which only a distributed router's needs.
	leavesBy *bridge
	// err is why the port cannot be wired.
	err error
}

func (p *port) unit() flows.Unit { return flows.Unit("port " + p.id) }

func (p *port) wantsWiring() bool { return p.answer != nil && p.answer.AdminUp && p.device.OFPort != 0 }

func (p *port) wantedNetwork() networkKey { return networkKey{p.answer.Network, p.answer.Segment} }

// placePorts decides the network of each dirty port. All leave before any joins, so that a segment can pass from one
// network to another in a single batch.
func (a *Agent) placePorts() {
	dirty := slices.SortedFunc(maps.Keys(a.dirty.ports), func(p, q *port) int { return cmp.Compare(p.id, q.id) })
	a.retagNetworks(dirty)
	for _, p := range dirty {
		if p.network != nil && (!p.wantsWiring() || p.wantedNetwork() != p.network.key() || a.obstacle(p) != nil) {
			a.leaveNetwork(p.network)
			p.network = nil
		}
	}
	for _, p := range dirty {
		err := a.obstacle(p)
		if err == nil && p.network == nil && p.wantsWiring() {
			if p.network, err = a.joinNetwork(p.wantedNetwork()); err != nil {
				err = fmt.Errorf("network %s: %w", p.answer.Network, err)
			}
		}
		if err != nil && (p.err == nil || p.err.Error() != err.Error()) {
			a.log.Error("cannot wire a port", "port", p.id, "error", err, a.requests.unwritten.Attr())
		}
		p.err = err
		a.failed.put(p, err != nil)
		a.rewire(p)
	}
	a.vlans.endRecovery()
}

// obstacle says why a port must not be wired although it is wanted.
func (a *Agent) obstacle(p *port) error {
	switch {
	case a.lacksDVRMAC(p):
		return errNoDVRMAC
	case p.wantsWiring():
		return a.admitHybrid(p)
	}
	return nil
}

// rewire gathers what a port's flows depend on, and notes the dependencies.
func (a *Agent) rewire(p *port) {
	old := p.wired
	if old.Port != nil {
		a.groupUsers.remove(p, old.Groups...)
		a.setUsers.remove(p, p.sets...)
	}
	p.wired, p.sets = flows.Port{}, nil
	if p.network != nil {
		p.wired = flows.Port{Port: p.answer, OFPort: p.device.OFPort, VLAN: p.network.VLAN, Bridged: a.bridged(p)}
		for _, id := range p.answer.Groups {
			if group := a.desired.groups[id]; group != nil {
				p.wired.SecurityGroups = append(p.wired.SecurityGroups, group)
			}
		}
		p.sets = a.compiler.AddressSets(p.wired)
		a.groupUsers.add(p, p.answer.Groups...)
		a.setUsers.add(p, p.sets...)
		a.flusher.Take(p.network.VLAN, p.id, p.answer.IPs)
	}
	if old.Port != nil && p.wired.OFPort != old.OFPort {
		p.reported = 0 // Nova waits to hear of a port that it has plugged again.
	}
}

// compilePorts compiles the dirty address sets and ports.
func (a *Agent) compilePorts() {
	a.assignConjunctions()
	for id := range a.dirty.addressSets {
		var compiled []flows.Flow
		if conjunction, used := a.conjunctions[id]; used {
			compiled = a.compiler.AddressSet(conjunction, a.desired.addressSets[id])
		}
		if !a.integration.table.Set(flows.Unit("address set "+id), compiled) {
			continue
		}
		for p := range a.setUsers[id] {
			if p.compiled {
				a.revoke(p)
			}
		}
	}
	for p := range a.dirty.ports {
		var compiled []flows.Flow
		if p.compiled = p.network != nil; p.compiled {
			compiled = a.compiler.Port(p.wired, a.conjunctions)
		}
		if a.integration.table.Set(p.unit(), compiled) {
			a.revoke(p)
		}
		a.compileLeaving(p)
		a.dirty.unreported.add(p)
	}
	a.dirty.ports, a.dirty.addressSets = nil, nil
}

// assignConjunctions gives ids to the address sets that are in use, and marks what an added, moved or dropped id affects.
func (a *Agent) assignConjunctions() {
	sameSets := maps.EqualFunc(a.conjunctions, a.setUsers, func(flows.ConjunctionID, set[*port]) bool { return true })
	if sameSets {
		return
	}
	old := a.conjunctions
	a.conjunctions = flows.NewConjunctionIDs(slices.Collect(maps.Keys(a.setUsers)))
	for _, ids := range []flows.ConjunctionIDs{old, a.conjunctions} {
		for id := range ids {
			if old[id] != a.conjunctions[id] {
				a.dirty.addressSets.add(id)
				a.dirty.ports.addAll(a.setUsers[id])
			}
		}
	}
}
