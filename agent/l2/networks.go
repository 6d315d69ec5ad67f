package l2

import (
	"fmt"
	"net/netip"
	"slices"

	"shunt/agent/model"
	"shunt/flows"
)

const (
	maxProviderVLAN model.SegmentID = 4094
	maxVNI          model.SegmentID = 1<<24 - 1
)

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
	// peers are the tunnel peers that l2population names for the network.
	peers []netip.Addr
	// holders has the last local port that had each address.
	holders map[netip.Addr]model.PortID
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
	n.holders = map[netip.Addr]model.PortID{}
	a.networks[key] = n
	a.networksByID.add(n, n.id)
	if b != nil {
		a.segmentOwner[n.Segment] = n
	}
	if !recovered {
		a.purgeVLAN(vlan)
		a.flushBefore.add(connections{zone: vlan})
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
	a.setPeers(n, nil)
	a.integration.table.Set(n.unit(), nil)
	if n.bridge != nil {
		n.bridge.table.Set(n.unit(), nil)
	}
	a.purgeVLAN(n.VLAN)
	a.flushAfter.add(connections{zone: n.VLAN})
	a.vlans.release(n.VLAN)
	a.fast.dirtyNetworks.add(n.id)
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

func (a *Agent) bridgeFor(segment model.Segment) (*bridge, error) {
	switch segment.Type {
	case model.NetworkLocal:
		return nil, nil
	case model.NetworkFlat, model.NetworkVLAN:
		b := a.physical[segment.PhysicalNetwork]
		if b == nil {
			return nil, fmt.Errorf("physical network %q is not in bridge_mappings", segment.PhysicalNetwork)
		}
		if segment.Type == model.NetworkVLAN && (segment.ID == 0 || segment.ID > maxProviderVLAN) {
			return nil, fmt.Errorf("VLAN %d is not between 1 and %d", segment.ID, maxProviderVLAN)
		}
		return b, nil
	case model.NetworkVXLAN:
		if !slices.Contains(a.settings.Tunnels.Types, segment.Type) {
			return nil, fmt.Errorf("%s is not in tunnel_types", segment.Type)
		}
		if segment.ID > maxVNI {
			return nil, fmt.Errorf("VNI %d is above %d", segment.ID, maxVNI)
		}
		return a.tunnel, nil
	default:
		return nil, fmt.Errorf("network type %q is not supported", segment.Type)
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
	a.fast.dirtyNetworks.add(n.id)
	b := n.bridge
	if b == nil {
		return
	}
	inner := a.compiler.Network(n.Network, b.inner.ofport)
	if b == a.tunnel {
		forwarding := a.forwardingOf(n)
		inner = append(inner, a.compiler.Remotes(n.Network, b.inner.ofport, forwarding.Remotes)...)
		b.table.Set(n.unit(), a.tunnelFlows(n, forwarding))
	} else {
		b.table.Set(n.unit(), flows.Physical{Patch: b.outer.ofport}.Network(n.Network))
	}
	a.integration.table.Set(n.unit(), inner)
}
