package trace

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"shunt/agent/admin"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/model"
)

// strangerMAC stands for any MAC that the node does not know.
var strangerMAC = model.MAC{0x02, 'S', 'H', 'U', 'N', 'T'}

// neighbour is a station on a network. A guest's routes and ARP cache cannot be read, so a trace works out whom it
// would address.
type neighbour struct {
	mac model.MAC
	// port is set for one on this node, and peer for one that is known to be behind a tunnel.
	port admin.Port
	peer netip.Addr
	// host is its node, if that has been looked up. absence says why there is no such station.
	host, absence string
}

func (n neighbour) known() bool { return n.mac != strangerMAC }

func (n neighbour) group() bool { return n.mac.IsMulticast() }

func (n neighbour) local() bool { return n.port.ID != "" }

// resolve stands in for ARP and neighbour discovery.
func (t *tracer) resolve(network admin.WiredNetwork, addr netip.Addr) neighbour {
	for _, p := range t.status.Ports {
		if p.Network == network.ID && (slices.Contains(p.Addresses, addr) || p.MAC.LinkLocal() == addr) {
			if slices.Contains(t.standby, p.ID) {
				return neighbour{mac: p.MAC}
			}
			return neighbour{mac: p.MAC, port: p}
		}
	}
	for _, remote := range network.Remotes {
		if slices.Contains(remote.IPs, addr) {
			return neighbour{mac: remote.MAC, peer: remote.Peer}
		}
	}
	for _, l := range t.legs {
		if l.port.Network == network.ID && (l.owns(addr) || t.proxies(l, addr)) {
			return neighbour{mac: l.port.MAC, port: l.port}
		}
	}
	for _, l := range t.legs {
		if mac, ok := l.Neighbours[addr]; ok && l.port.Network == network.ID {
			return t.locate(network, mac)
		}
	}
	for _, p := range t.wiring.Ports {
		for _, pair := range p.AddressPairs {
			if p.VLAN == network.VLAN && pair.Prefix.IsSingleIP() && pair.Prefix.Addr() == addr {
				port, _ := t.portOn(p.Device)
				return neighbour{mac: pair.MAC, port: port}
			}
		}
	}
	return neighbour{mac: strangerMAC}
}

// proxies reports whether a floating namespace answers ARP for addr, as it does for what it routes to a router.
func (t *tracer) proxies(l *leg, addr netip.Addr) bool {
	if !strings.HasPrefix(l.Name, model.AgentGatewayPrefix) || !addr.Is4() || !t.packet.Source.Is4() {
		return false
	}
	way, err := l.router.Route(&ruleset.Packet{
		In: l.Name, Source: netip.AddrPortFrom(t.packet.Source, 0), Destination: netip.AddrPortFrom(addr, 0),
	})
	return err == nil && way.Leg != nil && strings.HasPrefix(way.Leg.Name, model.ToRouterPrefix)
}

// isGateway reports whether a sender may address the leg for what lies outside its subnet. A distributed router
// serves only its own node, and has packets for SNAT passed on to its central part.
func (t *tracer) isGateway(l *leg, fromElsewhere bool) bool {
	if port, _ := t.wired(l.port.ID); fromElsewhere && port.Port != nil && port.Distributed() {
		return false
	}
	return strings.HasPrefix(l.Name, model.InterfacePrefix) ||
		fromElsewhere && strings.HasPrefix(l.Name, model.SNATPortPrefix) && t.leavesByGateway(l)
}

// leavesByGateway reports whether the packet's destination is outside all of the subnets behind a router's SNAT ports.
func (t *tracer) leavesByGateway(l *leg) bool {
	return !slices.ContainsFunc(t.legs, func(other *leg) bool {
		return other.router == l.router && strings.HasPrefix(other.Name, model.SNATPortPrefix) && other.onLink(t.packet.Destination)
	})
}

// locate says where a MAC is.
func (n *node) locate(network admin.WiredNetwork, mac model.MAC) neighbour {
	found := neighbour{mac: mac}
	found.port, _ = find(n.status.Ports, func(p admin.Port) bool {
		return p.Network == network.ID && p.MAC == mac && !slices.Contains(n.standby, p.ID)
	})
	for _, p := range n.wiring.Ports {
		paired := slices.ContainsFunc(p.AddressPairs, func(pair model.AddressPair) bool { return pair.MAC == mac })
		if paired && p.VLAN == network.VLAN && !found.local() {
			found.port, _ = n.portOn(p.Device)
		}
	}
	remote, _ := find(network.Remotes, func(r model.RemotePort) bool { return r.MAC == mac })
	found.peer = remote.Peer
	return found
}

// nextHop returns the neighbour to which the sender addresses the packet: the one that via names, the destination
// itself, or else a router on this node that has an interface in the sender's subnet.
func (t *tracer) nextHop(network admin.WiredNetwork, via string, fromElsewhere bool) (neighbour, error) {
	if mac, err := model.ParseMAC(via); err == nil {
		return t.locate(network, mac), nil
	}
	if via != "" {
		addr, err := netip.ParseAddr(via)
		if err != nil {
			return neighbour{}, fmt.Errorf("--via: %q is neither an address nor a MAC", via)
		}
		return t.resolve(network, addr), nil
	}
	if mac, isGroup := groupMAC(t.packet.Destination); isGroup {
		return neighbour{mac: mac}, nil
	}
	direct := t.resolve(network, t.packet.Destination)
	if direct.known() {
		return direct, nil
	}
	var gateway *leg
	for _, l := range t.legs {
		if l.port.Network != network.ID {
			continue
		}
		if l.onLink(t.packet.Destination) && (t.packet.Destination.Is6() || l.onLink(t.packet.Source)) {
			return direct, nil
		}
		// A spoofed source is in no subnet, and is sent to the gateway all the same.
		if t.isGateway(l, fromElsewhere) && (gateway == nil || !gateway.onLink(t.packet.Source) && l.onLink(t.packet.Source)) {
			gateway = l
		}
	}
	if gateway == nil {
		return direct, nil
	}
	return neighbour{mac: gateway.port.MAC, port: gateway.port}, nil
}
