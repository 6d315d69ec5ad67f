package l2

import (
	"context"
	"strconv"
	"strings"
	"time"

	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/ovs/vswitch"
	"shunt/flows"
)

// absorb takes in what has changed in OVSDB.
func (a *Agent) absorb(changes ovs.Changes) {
	if changes.Reconnected {
		a.invalidateBridges()
	}
	a.qos.absorb(changes)
	for _, id := range changes.Attached {
		if p := a.ports[id]; p != nil && p.asked && p.reported != model.PortDown {
			p.replugged, p.reported = true, 0
			a.dirty.unreported.add(p)
		}
	}
	for name := range changes.Interfaces {
		iface, _ := a.db.Interface(name)
		a.absorbDevice(name, iface)
		a.absorbTunnel(name, iface)
		a.trunks.absorb(name, iface)
		if iface.Bridge != a.integration.name {
			a.fast.BridgesChanged()
		}
	}
}

// absorbDevice follows the interfaces of the integration bridge. iface is zero if the interface has gone.
func (a *Agent) absorbDevice(name string, iface vswitch.Interface) {
	if p := a.ports[a.devices[name].PortID()]; p != nil {
		delete(p.devices, name)
		a.devicesChanged(p)
	}
	delete(a.devices, name)

	var foreign []flows.Flow
	if iface.Bridge == a.integration.name {
		a.devices[name] = iface
		a.vlans.avoid(iface.Port.Tag)
		switch id := iface.PortID(); {
		case id != "":
			if a.ports[id] == nil {
				_, recorded := recordedNetwork(iface.Port.OtherConfig)
				// One that was plugged while no agent ran may have replaced one that the source takes for up.
				a.ports[id] = &port{id: id, fresh: !recorded, replugged: !recorded && !a.started}
				if a.started {
					a.ports[id].pluggedAt = time.Now()
				}
			}
			a.ports[id].devices.add(name)
			a.devicesChanged(a.ports[id])
		case iface.OFPort != 0 && !a.leadsToBridge(iface):
			foreign = a.compiler.Foreign(iface.OFPort)
		}
	}
	a.integration.table.Set(flows.Unit("foreign "+name), foreign)
}

// leadsToBridge reports whether iface is a patch port of ours, or one left from a mapping that has been removed.
// Such ports are admitted network by network.
func (a *Agent) leadsToBridge(iface vswitch.Interface) bool {
	return iface.Type == "patch" &&
		(strings.HasPrefix(iface.Name, innerPatchPrefix) || iface.Name == a.settings.Tunnels.IntegrationPatch)
}

// devicesChanged picks the interface that carries a port. There are several when one was left behind, and OVS gives
// the newest the highest number.
func (a *Agent) devicesChanged(p *port) {
	p.device = vswitch.Interface{}
	for name := range p.devices {
		iface := a.devices[name]
		if iface.OFPort > p.device.OFPort || iface.OFPort == p.device.OFPort && name > p.device.Name {
			p.device = iface
		}
	}
	a.dirty.ports.add(p)
	a.dirty.unreported.add(p)
}

func (a *Agent) tagWiredPorts(ctx context.Context) error {
	var txn ovs.Txn
	for p := range a.dirty.unreported {
		if p.network == nil {
			continue
		}
		have, config := p.device.Port, p.network.portConfig()
		matches := have.Tag == p.network.VLAN && have.Access
		for key, value := range config {
			matches = matches && have.OtherConfig[key] == value
		}
		if !matches {
			txn.SetVLAN(have, p.network.VLAN, config)
		}
	}
	bridge, _ := a.db.Bridge(a.integration.name)
	a.flusher.Record(&txn, bridge)
	return a.apply(ctx, "put ports in their local VLANs", &txn)
}

// tagDeadPorts keeps floods away from interfaces that are not wired. One without a tag would get those of every
// network, so it does not wait for the source. It does wait until ovs-vswitchd has opened it: no tag takes effect
// sooner, and if the source has answered by then, the switch is spared a reconfiguration.
func (a *Agent) tagDeadPorts(ctx context.Context) error {
	var txn ovs.Txn
	for p := range a.dirty.unreported {
		for name := range p.devices {
			iface := a.devices[name]
			have := iface.Port
			wired := p.network != nil && name == p.device.Name
			opening := have.Tag == 0 && iface.OFPort == 0 && iface.Error == ""
			if !wired && !opening && have.Tag != model.DeadVLAN && (a.desired.synced || have.Tag == 0) {
				txn.SetDead(have)
			}
		}
	}
	return a.apply(ctx, "put ports in the dead VLAN", &txn)
}

// The keys of a port's other_config that record its network, as the stock agent spells them.
const (
	configNetwork         = "net_uuid"
	configType            = "network_type"
	configPhysicalNetwork = "physical_network"
	configSegment         = "segmentation_id"
	configTag             = "tag"
	// noPhysicalNetwork is how Python prints a missing value.
	noPhysicalNetwork = "None"
)

// portConfig returns what is recorded on the network's ports. An empty value stands for an absent key.
func (n *network) portConfig() map[string]string {
	config := map[string]string{
		configNetwork:         string(n.id),
		configType:            string(n.Segment.Type),
		configPhysicalNetwork: noPhysicalNetwork,
		configSegment:         "",
		configTag:             strconv.Itoa(int(n.VLAN)),
	}
	if n.Segment.PhysicalNetwork != "" {
		config[configPhysicalNetwork] = n.Segment.PhysicalNetwork
	}
	if n.Segment.Type != model.NetworkFlat && n.Segment.Type != model.NetworkLocal {
		config[configSegment] = strconv.FormatUint(uint64(n.Segment.ID), 10)
	}
	return config
}

// recordedNetwork is the inverse of portConfig.
func recordedNetwork(config map[string]string) (networkKey, bool) {
	key := networkKey{model.NetworkID(config[configNetwork]), model.Segment{Type: model.NetworkType(config[configType])}}
	if name := config[configPhysicalNetwork]; name != noPhysicalNetwork {
		key.segment.PhysicalNetwork = name
	}
	if id, err := strconv.ParseUint(config[configSegment], 10, 32); err == nil {
		key.segment.ID = model.SegmentID(id)
	}
	return key, key.id != ""
}
