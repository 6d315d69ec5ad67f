package plan

import (
	"cmp"
	"fmt"
	"log/slog"
	"maps"
	"slices"

	"shunt/agent/l2/state"
	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/policy"
	"shunt/agent/set"
	"shunt/flows"
)

// Port is a port as the first phase has left it.
type Port struct {
	state.Port
	// Wired is what the port's flows are compiled from. It is zero unless the port is to carry traffic.
	Wired flows.Port
	// Err is why the port cannot be wired although it is wanted.
	Err error
}

// IsWired reports whether the port is to carry traffic.
func (p Port) IsWired() bool { return p.Wired.Port != nil }

// Outcome is a port with what the second phase has made of the extensions' shares.
type Outcome struct {
	Port
	// Bridge carries the port's segment. It is nil unless the port is wired, and for a local network.
	Bridge  *Bridge
	Zone    model.Zone
	Verdict model.Verdict
	Uniform bool
	// Rules are those by which connections may open in the fast path.
	Rules      policy.Port
	NotOpening string
	Trunk      vswitch.Entrance
}

type port struct {
	Outcome
	// network is nil unless the port is wired.
	network *network
	// compiled says that the tables have flows for the port.
	compiled bool
	// config has the extensions' keys for the other_config of the port's row.
	config map[string]string
	// sendLimits are those of the last compilation. A policer changes no flow, and hits do not pass it.
	sendLimits model.QoSLimit
}

func (p *port) wanted() bool { return p.Answer != nil && p.Answer.AdminUp && p.Device.OFPort != 0 }

func (p *port) wantedNetwork() networkKey { return networkKey{p.Answer.Network, p.Answer.Segment} }

// Port returns the plan of one port, which is zero if it has none.
func (p *Plan) Port(id model.PortID) Outcome { return cmp.Or(p.ports[id], &port{}).Outcome }

// Compiled reports whether the bridges' tables have flows for a port.
func (p *Plan) Compiled(id model.PortID) bool { return p.ports[id] != nil && p.ports[id].compiled }

// Failed returns the ports that could not be wired.
func (p *Plan) Failed() set.Of[model.PortID] { return p.failed }

// placePorts decides the network of each port that has changed. All leave before any joins, so that a segment can pass
// from one network to another in a single pass.
func (p *Plan) placePorts() {
	if !p.synced {
		p.synced = true
		p.networks.vlans.recover(p.state.Interfaces, p.pass.Integration.Name)
	}
	// A pass that failed between its phases has left ports uncompiled, and the extensions have to see them again.
	p.uncompiled.AddAll(p.unplaced)
	p.unplaced, p.pass.Ports = nil, nil
	var changed []*port
	for _, id := range set.Sorted(p.uncompiled) {
		entry := cmp.Or(p.ports[id], &port{})
		entry.Port.Port = *cmp.Or(p.state.Ports[id], &state.Port{ID: id})
		p.ports[id], changed = entry, append(changed, entry)
	}
	p.retagNetworks(changed)
	for _, entry := range changed {
		if entry.network != nil && (!entry.wanted() || entry.wantedNetwork() != entry.network.key() || p.admit(entry) != nil) {
			p.leaveNetwork(entry.network)
			entry.network = nil
		}
	}
	for _, entry := range changed {
		p.place(entry)
		p.pass.Ports = append(p.pass.Ports, entry.Port)
	}
	p.networks.vlans.endRecovery()
}

func (p *Plan) admit(entry *port) error {
	for _, extension := range p.extensions {
		if e, ok := extension.(Admitter); ok && entry.wanted() {
			if err := e.Admit(&p.pass, entry.Port.Port); err != nil {
				return err
			}
		}
	}
	return nil
}

// place joins a port to its network, and gathers what its flows depend on.
func (p *Plan) place(entry *port) {
	err := p.admit(entry)
	if err == nil && entry.network == nil && entry.wanted() {
		if entry.network, err = p.joinNetwork(entry.wantedNetwork()); err != nil {
			err = fmt.Errorf("network %s: %w", entry.Answer.Network, err)
		}
	}
	if err != nil && (entry.Err == nil || entry.Err.Error() != err.Error()) {
		p.pass.Log(slog.LevelError, "cannot wire a port", slog.Any("port", entry.ID), slog.Any("error", err))
	}
	entry.Err = err
	p.failed.Put(entry.ID, err != nil)

	if entry.IsWired() {
		p.groupUsers.Remove(entry.ID, entry.Wired.Groups...)
	}
	entry.Wired = flows.Port{}
	if entry.network == nil {
		return
	}
	entry.Wired = flows.Port{Port: entry.Answer, OFPort: entry.Device.OFPort, VLAN: entry.network.VLAN, Bridged: p.state.Bridged(entry.Port.Port)}
	entry.Wired.SecurityGroups = entry.Answer.SecurityGroupsIn(p.state.Groups)
	p.groupUsers.Add(entry.ID, entry.Answer.Groups...)
}

func (p *Plan) compilePorts() {
	for id := range p.uncompiled {
		entry := p.ports[id]
		if p.compilePort(entry) {
			p.update.Narrowed.Add(id)
		}
		if !entry.Plugged() {
			delete(p.ports, id)
		}
	}
	p.update.Ports, p.uncompiled = p.uncompiled, nil
}

// compilePort reports whether the port had a plan before, and the new one is anything but that with more grants.
func (p *Plan) compilePort(entry *port) (narrowed bool) {
	old, had, sent := entry.Outcome, entry.compiled, entry.sendLimits
	var sum Share
	entry.Bridge, entry.compiled = nil, entry.network != nil
	if entry.compiled {
		sum, entry.Bridge = p.sumShares(entry.Port), entry.network.bridge
		entry.sendLimits = entry.Wired.QoS.Egress
	}
	entry.Zone, entry.Verdict, entry.Uniform, entry.Rules = sum.Zone, sum.Verdict, sum.Uniform, cmp.Or(sum.Rules, &policy.Port{}).Except(p.diverted)
	entry.config, entry.Trunk, entry.NotOpening = sum.PortConfig, sum.Trunk, sum.NotOpening
	narrowed = old.Zone != entry.Zone || old.Verdict != entry.Verdict || old.Uniform != entry.Uniform || !old.Trunk.Same(entry.Trunk) ||
		sent != entry.sendLimits

	unit := flows.Unit("port " + entry.ID)
	replace := func(b *Bridge, compiled []flows.Flow) {
		if b != nil {
			added, withdrew := b.Table.Set(unit, compiled)
			narrowed = narrowed || added || withdrew
		}
	}
	replace(p.pass.Integration, sum.Flows)
	if old.Bridge != entry.Bridge {
		replace(old.Bridge, nil)
	}
	replace(entry.Bridge, sum.OuterFlows)
	_, withdrew := p.pass.Integration.Table.Set("grants of "+unit, sum.Grants)
	return had && (narrowed || withdrew)
}

func (p *Plan) sumShares(port Port) Share {
	sum := Share{Flows: p.pass.Compiler.Port(port.Wired), Uniform: true}
	verdicts := []model.Verdict{model.Accelerate()}
	if port.Wired.Incoming {
		verdicts[0] = model.StaySlow("its VM is migrating to this node")
	}
	diverted := false
	for _, extension := range p.extensions {
		share := extension.Port(&p.pass, port)
		if _, diverts := extension.(Diverter); diverts && len(share.Flows) > 0 {
			diverted = true
		}
		sum.PortConfig = merged(sum.PortConfig, share.PortConfig)
		sum.Flows, sum.OuterFlows = append(sum.Flows, share.Flows...), append(sum.OuterFlows, share.OuterFlows...)
		sum.Grants, sum.Zone = append(sum.Grants, share.Grants...), cmp.Or(sum.Zone, share.Zone)
		sum.Uniform = sum.Uniform && (share.Uniform || len(share.Flows)+len(share.OuterFlows) == 0)
		sum.Rules, sum.NotOpening = cmp.Or(sum.Rules, share.Rules), cmp.Or(sum.NotOpening, share.NotOpening)
		if share.Trunk.Name != "" {
			sum.Trunk = share.Trunk
		}
		verdicts = append(verdicts, share.Verdict)
	}
	sum.Verdict, sum.Uniform = model.Unanimous(verdicts...), sum.Uniform && (!diverted || sum.Rules != nil)
	return sum
}

// merged changes neither map.
func merged(config, more map[string]string) map[string]string {
	if len(more) == 0 {
		return config
	}
	all := maps.Clone(more)
	maps.Copy(all, config)
	return all
}

// interfaceConfig leaves an operator's tx-steering alone in the releases that have no port hints.
func (p *Plan) interfaceConfig(answer *model.Port) map[string]string {
	if p.state.Release < model.Release2023_2 {
		return nil
	}
	return map[string]string{"tx-steering": string(answer.TxSteering)}
}

// Tags returns the VLANs of some ports' interfaces: those that are wired, and those that are dead.
//
// An interface without a tag would get the floods of every network, so it does not wait for the source to be put in
// the dead VLAN. It does wait until ovs-vswitchd has opened it: no tag takes effect sooner, and if the source has
// answered by then, the switch is spared a reconfiguration.
func (p *Plan) Tags(ids set.Of[model.PortID]) (wired, dead vswitch.Rows) {
	for _, id := range set.Sorted(ids) {
		others := p.state.InterfacesOf(id)
		if entry := p.ports[id]; entry != nil && entry.network != nil {
			wired.Tags = append(wired.Tags, vswitch.Tag{
				Interface: entry.Device, VLAN: entry.network.VLAN, Config: merged(entry.network.portConfig(), entry.config),
				InterfaceConfig: p.interfaceConfig(entry.Answer),
			})
			others = slices.DeleteFunc(others, func(iface vswitch.Interface) bool { return iface.Name == entry.Device.Name })
		}
		for _, iface := range others {
			opening := iface.Port.Tag == 0 && iface.OFPort == 0 && iface.Error == ""
			if !opening && (p.state.Synced || iface.Port.Tag == 0) {
				dead.Tags = append(dead.Tags, vswitch.Tag{Interface: iface, VLAN: model.DeadVLAN})
			}
		}
	}
	return wired, dead
}
