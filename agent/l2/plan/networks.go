package plan

import (
	"cmp"
	"fmt"
	"log/slog"
	"slices"

	"shunt/agent/model"
	"shunt/agent/set"
	"shunt/flows"
)

// networks has those that have wired ports on this node.
type networks struct {
	byKey     map[networkKey]*network
	byID      set.Index[model.NetworkID, *network]
	bySegment map[model.Segment]*network
	vlans     vlanPool
	// dirty has those whose flows have to be compiled again.
	dirty set.Of[*network]
}

// networkKey tells apart what needs a local VLAN of its own. A network may reach a node by several segments.
type networkKey struct {
	id      model.NetworkID
	segment model.Segment
}

type network struct {
	flows.Network
	id model.NetworkID
	// bridge carries the segment. It is nil for a local network.
	bridge *Bridge
	// recovered says that the network had its VLAN under the last agent.
	recovered bool
	ports     int
	// tunnels lead to the peers that l2population names for the network.
	tunnels []model.Tunnel
}

func (n *network) key() networkKey { return networkKey{n.id, n.Segment} }

func (n *network) unit() flows.Unit { return flows.Unit(fmt.Sprintf("network %d", n.VLAN)) }

func (all *networks) markOn(b *Bridge) {
	for _, n := range all.byKey {
		if n.bridge == b {
			all.dirty.Add(n)
		}
	}
}

// Segment is a network's segment on the node.
type Segment struct {
	flows.Network
	// Forwarding is zero unless the segment is tunnelled.
	model.Forwarding
}

// Networks returns the networks that have wired ports, sorted.
func (p *Plan) Networks() []model.NetworkID { return set.Sorted(p.networks.byID) }

// Segments returns those by which a network reaches the node, sorted by local VLAN.
func (p *Plan) Segments(id model.NetworkID) (segments []Segment) {
	for n := range p.networks.byID[id] {
		segment := Segment{Network: n.Network}
		if n.Segment.Type.Tunnelled() {
			segment.Forwarding = p.forwardingOf(n)
		}
		segments = append(segments, segment)
	}
	slices.SortFunc(segments, func(a, b Segment) int { return cmp.Compare(a.VLAN, b.VLAN) })
	return segments
}

// RecycleVLANs frees the closed local VLANs. It must wait until their flows and connections are gone.
func (p *Plan) RecycleVLANs() { p.networks.vlans.recycle() }

// joinNetwork counts one more port in a network, and sets the network up for its first.
func (p *Plan) joinNetwork(key networkKey) (*network, error) {
	all := &p.networks
	if n := all.byKey[key]; n != nil {
		n.ports++
		return n, nil
	}
	b, err := p.bridgeFor(key.segment)
	if err != nil {
		return nil, err
	}
	if owner := all.bySegment[key.segment]; owner != nil {
		return nil, fmt.Errorf("its segment is still in use by network %s", owner.id)
	}
	vlan, recovered, err := all.vlans.allocate(key)
	if err != nil {
		return nil, err
	}
	n := &network{Network: flows.Network{VLAN: vlan, Segment: key.segment}, id: key.id, bridge: b, recovered: recovered, ports: 1}
	all.byKey[key] = n
	all.byID.Add(n, n.id)
	all.dirty.Add(n)
	if b != nil {
		all.bySegment[n.Segment] = n
	}
	if !recovered {
		p.purgeVLAN(vlan)
		p.update.Opened = append(p.update.Opened, vlan)
	}
	p.pass.Log(slog.LevelInfo, "network has a local VLAN", slog.Any("network", n.id), slog.Any("local_vlan", vlan), slog.Bool("recovered", recovered))
	return n, nil
}

// leaveNetwork counts one port less in a network, and takes the network down after its last.
func (p *Plan) leaveNetwork(n *network) {
	n.ports--
	if n.ports > 0 {
		return
	}
	all := &p.networks
	delete(all.byKey, n.key())
	delete(all.bySegment, n.Segment)
	delete(all.dirty, n)
	all.byID.Remove(n, n.id)
	all.vlans.release(n.VLAN)
	p.tunnels.setUsed(n, nil)
	p.pass.Integration.Table.Set(n.unit(), nil)
	if n.bridge != nil {
		n.bridge.Table.Set(n.unit(), nil)
	}
	p.purgeVLAN(n.VLAN)
	p.update.Closed = append(p.update.Closed, n.VLAN)
	p.update.Networks.Add(n.id)
	p.pass.Log(slog.LevelInfo, "network has left the node", slog.Any("network", n.id), slog.Any("local_vlan", n.VLAN))
}

// purgeVLAN removes what was learned or inherited in a VLAN. It is needed at allocation as well as at release, because
// cached flows go on learning for a moment, and an earlier agent may not have lived to release it.
func (p *Plan) purgeVLAN(vlan model.LocalVLAN) {
	p.pass.Integration.Purge = append(p.pass.Integration.Purge, p.pass.Compiler.Learned(vlan))
	if p.tunnel != nil {
		p.tunnel.Purge = append(p.tunnel.Purge, p.tunnelCompiler().Forwarding(vlan)...)
	}
}

// bridgeFor returns the bridge that carries a segment, which is nil for a local network, or says why none can.
func (p *Plan) bridgeFor(segment model.Segment) (*Bridge, error) {
	b := p.tunnel
	switch kind := segment.Type; {
	case kind == model.NetworkLocal:
		return nil, nil
	case kind == model.NetworkFlat || kind == model.NetworkVLAN:
		i := slices.IndexFunc(p.pass.Outer, func(b *Bridge) bool { return !b.Tunnel && b.PhysicalNetwork == segment.PhysicalNetwork })
		if i < 0 {
			return nil, fmt.Errorf("physical network %q is not in bridge_mappings", segment.PhysicalNetwork)
		}
		b = p.pass.Outer[i]
	case !kind.Tunnelled():
		return nil, fmt.Errorf("network type %q is not supported", kind)
	case !slices.Contains(p.state.Settings.Tunnels.Types, kind):
		return nil, fmt.Errorf("%s is not in tunnel_types", kind)
	}
	if first, last := segment.Type.IDRange(); last != 0 && (segment.ID < first || segment.ID > last) {
		return nil, fmt.Errorf("%s segmentation id %d is not between %d and %d", segment.Type, segment.ID, first, last)
	}
	return b, nil
}

// retagNetworks lets a VLAN network keep its local VLAN, and with that its connections, when all its ports move to
// another provider tag at once.
func (p *Plan) retagNetworks(changed []*port) {
	type move struct {
		from *network
		to   networkKey
	}
	all, movers := &p.networks, map[move][]model.PortID{}
	for _, entry := range changed {
		n := entry.network
		if n == nil || !entry.wanted() || n.Segment.Type != model.NetworkVLAN {
			continue
		}
		m, retagged := move{n, entry.wantedNetwork()}, n.key()
		retagged.segment.ID = m.to.segment.ID
		if _, err := p.bridgeFor(m.to.segment); err != nil || m.to != retagged || all.bySegment[m.to.segment] != nil {
			continue
		}
		movers[m] = append(movers[m], entry.ID)
		if len(movers[m]) < n.ports {
			continue
		}
		delete(all.byKey, n.key())
		delete(all.bySegment, n.Segment)
		n.Segment = m.to.segment
		all.byKey[m.to], all.bySegment[n.Segment] = n, n
		all.dirty.Add(n)
		p.update.Narrowed.Add(movers[m]...) // Cached flows still use the old tag, which may go to another network.
		p.pass.Log(slog.LevelInfo, "network has another provider tag", slog.Any("network", n.id), slog.Any("vlan", n.Segment.ID))
	}
}

func (p *Plan) compileNetworks() {
	for n := range p.networks.dirty {
		p.update.Networks.Add(n.id)
		if n.bridge != nil {
			p.pass.Integration.Table.Set(n.unit(), p.compileNetwork(n))
		}
	}
	p.networks.dirty = nil
}

// compileNetwork sets a network's flows on its own bridge, and returns those for the integration bridge.
func (p *Plan) compileNetwork(n *network) []flows.Flow {
	b := n.bridge
	if b.Inner.OFPort == 0 {
		return nil // The number that the patch port had may go to another port.
	}
	inner := p.pass.Compiler.Network(n.Network, b.Inner.OFPort)
	if !b.Tunnel {
		b.Table.Set(n.unit(), p.physicalCompiler(b).Network(n.Network))
		return inner
	}
	forwarding := p.forwardingOf(n)
	b.Table.Set(n.unit(), p.tunnelFlows(n, forwarding))
	return append(inner, p.pass.Compiler.Remotes(n.Network, b.Inner.OFPort, forwarding.Remotes)...)
}
