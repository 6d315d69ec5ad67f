package l2

import (
	"fmt"
	"slices"

	"shunt/agent/model"
	"shunt/flows"
)

const maxProviderVLAN model.SegmentID = 4094

// networkKey tells apart what needs a local VLAN of its own. A network may reach a node by several segments.
type networkKey struct {
	id      model.NetworkID
	segment model.Segment
}

// network is a network that has wired ports on this node.
type network struct {
	flows.Network
	id model.NetworkID
	// bridge carries the segment. It is nil for a local network.
	bridge *bridge
	// recovered says that the network had its VLAN under the last agent.
	recovered bool
	ports     int
	// tunnels lead to the peers that l2population names for the network.
	tunnels []model.Tunnel
}

func (n *network) key() networkKey { return networkKey{n.id, n.Segment} }

func (n *network) unit() flows.Unit { return flows.Unit(fmt.Sprintf("network %d", n.VLAN)) }

// joinNetwork counts one more port in a network, and sets the network up for its first.
func (a *Agent) joinNetwork(key networkKey) (*network, error) {
	if n := a.networks[key]; n != nil {
		n.ports++
		return n, nil
	}
	b, err := a.bridgeFor(key.segment)
	if err != nil {
		return nil, err
	}
	if owner := a.segmentOwner[key.segment]; owner != nil {
		return nil, fmt.Errorf("its segment is still in use by network %s", owner.id)
	}
	vlan, recovered, err := a.vlans.allocate(key)
	if err != nil {
		return nil, err
	}
	n := &network{Network: flows.Network{VLAN: vlan, Segment: key.segment}, id: key.id, bridge: b, recovered: recovered, ports: 1}
	a.networks[key] = n
	a.networksByID.add(n, n.id)
	if b != nil {
		a.segmentOwner[n.Segment] = n
	}
	if !recovered {
		a.purgeVLAN(vlan)
		a.flusher.Open(vlan)
	}
	a.dirty.networks.add(n)
	a.log.Info("network has a local VLAN", "network", n.id, "local_vlan", vlan, "recovered", recovered)
	return n, nil
}

// leaveNetwork counts one port less in a network, and takes the network down after its last.
func (a *Agent) leaveNetwork(n *network) {
	if n.ports--; n.ports > 0 {
		return
	}
	delete(a.networks, n.key())
	delete(a.segmentOwner, n.Segment)
	delete(a.dirty.networks, n)
	a.networksByID.remove(n, n.id)
	a.setTunnels(n, nil)
	a.integration.table.Set(n.unit(), nil)
	if n.bridge != nil {
		n.bridge.table.Set(n.unit(), nil)
	}
	a.purgeVLAN(n.VLAN)
	a.flusher.Close(n.VLAN)
	a.vlans.release(n.VLAN)
	a.describeNetwork(n.id)
	a.log.Info("network has left the node", "network", n.id, "local_vlan", n.VLAN)
}

// purgeVLAN removes what was learned or inherited in a VLAN. It is needed at allocation as well as at release, because
// cached flows go on learning for a moment, and an earlier agent may not have lived to release it.
func (a *Agent) purgeVLAN(vlan model.LocalVLAN) {
	a.integration.purge = append(a.integration.purge, a.compiler.Learned(vlan))
	if a.tunnel != nil {
		a.tunnel.purge = append(a.tunnel.purge, a.tunnelCompiler().Forwarding(vlan)...)
	}
}

// bridgeFor returns the bridge that carries a segment, which is nil for a local network, or says why none can.
func (a *Agent) bridgeFor(segment model.Segment) (*bridge, error) {
	var b *bridge
	switch kind := segment.Type; {
	case kind == model.NetworkLocal:
		return nil, nil
	case kind == model.NetworkFlat || kind == model.NetworkVLAN:
		if b = a.physical[segment.PhysicalNetwork]; b == nil {
			return nil, fmt.Errorf("physical network %q is not in bridge_mappings", segment.PhysicalNetwork)
		}
	case !kind.Tunnelled():
		return nil, fmt.Errorf("network type %q is not supported", kind)
	case !slices.Contains(a.settings.Tunnels.Types, kind):
		return nil, fmt.Errorf("%s is not in tunnel_types", kind)
	default:
		b = a.tunnel
	}
	if first, last := segment.Type.IDRange(); last != 0 && (segment.ID < first || segment.ID > last) {
		return nil, fmt.Errorf("%s segmentation id %d is not between %d and %d", segment.Type, segment.ID, first, last)
	}
	return b, nil
}

// retagNetworks lets a VLAN network keep its local VLAN, and with that its connections, when all its ports move to
// another provider tag at once.
func (a *Agent) retagNetworks(dirty []*port) {
	type move struct {
		from *network
		to   networkKey
	}
	movers := map[move][]*port{}
	for _, p := range dirty {
		if p.network == nil || !p.wantsWiring() || p.network.Segment.Type != model.NetworkVLAN {
			continue
		}
		m, retagged := move{p.network, p.wantedNetwork()}, p.network.key()
		retagged.segment.ID = m.to.segment.ID
		if _, err := a.bridgeFor(m.to.segment); err != nil || m.to != retagged || a.segmentOwner[m.to.segment] != nil {
			continue
		}
		if movers[m] = append(movers[m], p); len(movers[m]) < m.from.ports {
			continue
		}
		n := m.from
		delete(a.networks, n.key())
		delete(a.segmentOwner, n.Segment)
		n.Segment = m.to.segment
		a.networks[m.to], a.segmentOwner[n.Segment] = n, n
		a.dirty.networks.add(n)
		for _, mover := range movers[m] {
			a.revoke(mover) // Cached flows still use the old tag, which may go to another network.
		}
		a.log.Info("network has another provider tag", "network", n.id, "vlan", n.Segment.ID)
	}
}

func (a *Agent) markNetworksOf(b *bridge) {
	for _, n := range a.networks {
		if n.bridge == b {
			a.dirty.networks.add(n)
		}
	}
}

func (a *Agent) compileNetwork(n *network) {
	a.describeNetwork(n.id)
	b := n.bridge
	if b == nil {
		return
	}
	if b.inner.ofport == 0 {
		a.integration.table.Set(n.unit(), nil) // The number that the patch port had may go to another port.
		return
	}
	inner := a.compiler.Network(n.Network, b.inner.ofport)
	if b == a.tunnel {
		forwarding := a.forwardingOf(n)
		inner = append(inner, a.compiler.Remotes(n.Network, b.inner.ofport, forwarding.Remotes)...)
		b.table.Set(n.unit(), a.tunnelFlows(n, forwarding))
	} else {
		b.table.Set(n.unit(), a.physicalCompiler(b).Network(n.Network))
	}
	a.integration.table.Set(n.unit(), inner)
}
