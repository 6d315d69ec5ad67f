package plan

import (
	"cmp"
	"crypto/sha1"
	"encoding/hex"
	"fmt"
	"strings"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/set"
	"shunt/flows"
)

const (
	// innerPatchPrefix and outerPatchPrefix begin the names of the patch ports to a physical bridge.
	innerPatchPrefix = "int-"
	outerPatchPrefix = "phy-"
	// noPeer is the peer of a patch port that is not connected yet.
	noPeer = "nonexistent-peer"

	baseUnit flows.Unit = "base"
)

// Bridge is an OVS bridge that the agent programs.
type Bridge struct {
	Name string
	// PhysicalNetwork is set for the bridges of bridge_mappings, which the operator creates. Tunnel marks the tunnel bridge.
	PhysicalNetwork string
	Tunnel          bool
	// Inner is the patch port on the integration bridge that leads here, and Outer its peer.
	Inner, Outer Patch
	Table        flows.Table
	// Purge selects flows that Table does not know of, and that must go with the next write.
	Purge []flows.Selector
}

// Patch is a patch port. Its number is zero while it has none.
type Patch struct {
	Name   string
	OFPort model.OFPort
}

func (p *Plan) declareBridges() {
	settings := p.state.Settings
	p.pass.Integration = &Bridge{Name: settings.OVS.IntegrationBridge}
	p.pass.Integration.Table.Set(baseUnit, p.pass.Compiler.Base())
	for _, physicalNetwork := range set.Sorted(settings.BridgeMappings) {
		name := settings.BridgeMappings[physicalNetwork]
		p.pass.Outer = append(p.pass.Outer, &Bridge{
			Name: name, PhysicalNetwork: physicalNetwork,
			Inner: Patch{Name: patchName(innerPatchPrefix, name)}, Outer: Patch{Name: patchName(outerPatchPrefix, name)},
		})
	}
	if t := settings.Tunnels; len(t.Types) > 0 {
		p.tunnel = &Bridge{Name: t.Bridge, Tunnel: true, Inner: Patch{Name: t.IntegrationPatch}, Outer: Patch{Name: t.TunnelPatch}}
		p.pass.Outer = append(p.pass.Outer, p.tunnel)
	}
}

// patchName shortens a name that is too long as the stock agent does, so that either finds the other's ports.
func patchName(prefix, bridge string) string {
	name := prefix + bridge
	if len(name) <= vswitch.MaxDeviceName {
		return name
	}
	sum := sha1.Sum([]byte(bridge))
	suffix := hex.EncodeToString(sum[:3])
	return name[:vswitch.MaxDeviceName-len(suffix)] + suffix
}

// Bridges returns the integration bridge and the others.
func (p *Plan) Bridges() (integration *Bridge, outer []*Bridge) {
	return p.pass.Integration, p.pass.Outer
}

// Missing reports whether b is a physical bridge that the operator has not created.
func (p *Plan) Missing(b *Bridge) bool {
	return b.PhysicalNetwork != "" && p.state.Bridges[b.Name].Name == ""
}

// BridgeRows returns the bridges that are not missing, and their patch ports. Those that are not connected stay so.
func (p *Plan) BridgeRows() vswitch.Rows {
	s := p.state.Settings
	spec := vswitch.BridgeSpec{Name: p.pass.Integration.Name, Datapath: s.OVS.Datapath, Controller: s.Controller, MACTableSize: s.MACTableSize}
	rows := vswitch.Rows{Bridges: []vswitch.BridgeSpec{spec}}
	for _, b := range p.pass.Outer {
		if p.Missing(b) {
			continue
		}
		spec.Name = b.Name
		peerOf := func(end Patch) string { return p.state.Interfaces[end.Name].Options["peer"] }
		innerPeer, outerPeer := b.Outer.Name, b.Inner.Name
		if peerOf(b.Inner) != innerPeer || peerOf(b.Outer) != outerPeer {
			innerPeer, outerPeer = noPeer, noPeer
		}
		rows.Bridges, rows.Ports = append(rows.Bridges, spec), append(rows.Ports, p.patches(b, innerPeer, outerPeer)...)
	}
	p.addSnooping(rows)
	return rows
}

func (p *Plan) patches(b *Bridge, innerPeer, outerPeer string) []vswitch.PortSpec {
	return []vswitch.PortSpec{
		{Bridge: p.pass.Integration.Name, Name: b.Inner.Name, Type: "patch", Options: map[string]string{"peer": innerPeer}},
		{Bridge: b.Name, Name: b.Outer.Name, Type: "patch", Options: map[string]string{"peer": outerPeer}},
	}
}

// ConnectedPatches returns the patch ports that join b to the integration bridge. They must wait until both bridges
// have their flows: flows that do not know of a patch port would let provider tags and local VLANs mix.
func (p *Plan) ConnectedPatches(b *Bridge) []vswitch.PortSpec {
	return p.patches(b, b.Outer.Name, b.Inner.Name)
}

// PatchError says why flows cannot name the patch ports of an outer bridge, if they cannot.
func (p *Plan) PatchError(b *Bridge) error {
	inner, outer := p.state.Interfaces[b.Inner.Name], p.state.Interfaces[b.Outer.Name]
	if inner.OFPort != 0 && outer.OFPort != 0 {
		return nil
	}
	return fmt.Errorf("patch ports %s and %s: %s", b.Inner.Name, b.Outer.Name, cmp.Or(inner.Error, outer.Error, "no OpenFlow port yet"))
}

// readPatches recompiles what names a bridge's patch ports, if their numbers have changed.
func (p *Plan) readPatches() {
	for _, b := range p.pass.Outer {
		inner, outer := p.state.Interfaces[b.Inner.Name].OFPort, p.state.Interfaces[b.Outer.Name].OFPort
		if inner == b.Inner.OFPort && outer == b.Outer.OFPort {
			continue
		}
		b.Inner.OFPort, b.Outer.OFPort, p.pass.Repatched = inner, outer, true
		p.networks.markOn(b)
		switch {
		case outer == 0:
		case b.Tunnel:
			b.Table.Set(baseUnit, p.tunnelCompiler().Base())
		default:
			b.Table.Set(baseUnit, p.physicalCompiler(b).Base())
		}
	}
}

func (p *Plan) physicalCompiler(b *Bridge) flows.Physical {
	return flows.Physical{Patch: b.Outer.OFPort, Distributed: p.state.Settings.DistributedRouting}
}

// noteInterface admits an interface of the integration bridge that is neither Neutron's nor a patch port of ours.
// Patch ports, also those left from a mapping that has been removed, are admitted network by network.
func (p *Plan) noteInterface(name string) {
	var foreign []flows.Flow
	if iface := p.state.Interfaces[name]; iface.Bridge == p.pass.Integration.Name {
		p.networks.vlans.avoid(iface.Port.Tag)
		ours := iface.Type == "patch" && (strings.HasPrefix(name, innerPatchPrefix) || name == p.state.Settings.Tunnels.IntegrationPatch)
		if iface.PortID() == "" && iface.OFPort != 0 && !ours {
			foreign = p.pass.Compiler.Foreign(iface.OFPort)
		}
	}
	p.pass.Integration.Table.Set(flows.Unit("foreign "+name), foreign)
}
