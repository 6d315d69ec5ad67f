package trace

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"shunt/agent/admin"
	"shunt/agent/model"
)

// lookUp asks the agent's source for a next hop that the node does not know: the owner of an address, or with routed set
// the hop that a guest's routes give for it. Only a tunnel network has no hosts but its ports, so no other is asked about.
func (t *tracer) lookUp(ctx context.Context, network admin.WiredNetwork, addr netip.Addr, routed bool) neighbour {
	isLocalIP := slices.ContainsFunc(t.wiring.Ports, func(p admin.WiredPort) bool {
		return p.Network == network.ID && slices.ContainsFunc(p.LocalIPs, func(l model.LocalIP) bool { return l.Address == addr })
	})
	if network.Segment.PhysicalNetwork != "" || isLocalIP {
		return neighbour{mac: strangerMAC}
	}
	directory, err := admin.AskDirectory(ctx, t.runDir, network.ID)
	if err != nil {
		t.warn("the ports of other nodes could not be looked up: %v", err)
		return neighbour{mac: strangerMAC}
	}
	if routed {
		if slices.ContainsFunc(directory.Subnets, func(s model.DirectorySubnet) bool { return isBroadcastOf(s.Prefix, addr) }) {
			return neighbour{mac: broadcastMAC}
		}
		if addr = guestsNextHop(directory.Subnets, t.packet); !addr.IsValid() {
			return nobody("%s is outside the subnets of network %s, and the sender's has no gateway; if the guest has a route of its own, give it with --via",
				t.packet.Destination, t.names.Network(network.ID))
		}
		if known := t.resolve(network, addr); known.known() {
			return known
		}
	}
	return t.ownerIn(directory.Ports, network, addr)
}

func nobody(format string, args ...any) neighbour {
	return neighbour{mac: strangerMAC, absence: fmt.Sprintf(format, args...)}
}

// guestsNextHop returns the zero address if the guest has no route.
func guestsNextHop(subnets []model.DirectorySubnet, p Packet) netip.Addr {
	subnets = slices.DeleteFunc(slices.Clone(subnets), func(s model.DirectorySubnet) bool { return !p.family().Has(s.Prefix) })
	if len(subnets) == 0 || p.Destination.Is6() && p.Destination.IsLinkLocalUnicast() ||
		slices.ContainsFunc(subnets, func(s model.DirectorySubnet) bool { return s.Prefix.Contains(p.Destination) }) {
		return p.Destination
	}
	// An address pair may be in no subnet.
	own := subnets[max(0, slices.IndexFunc(subnets, func(s model.DirectorySubnet) bool { return s.Prefix.Contains(p.Source) }))]
	hop, bits := own.Gateway, -1
	for _, route := range own.Routes {
		if route.Destination.Contains(p.Destination) && route.Destination.Bits() > bits {
			hop, bits = route.NextHop, route.Destination.Bits()
		}
	}
	if hop.IsUnspecified() {
		return p.Destination
	}
	return hop
}

// ownerIn returns the port that would answer ARP or neighbour discovery for an address.
func (t *tracer) ownerIn(ports []model.DirectoryPort, network admin.WiredNetwork, addr netip.Addr) neighbour {
	at := func(p model.DirectoryPort, mac model.MAC) neighbour {
		found := t.locate(network, mac)
		switch {
		case found.local(), p.NetworkOwned() && p.Owner != model.OwnerRouterInterface:
			// The others of Neutron's own ports may be on several nodes, whatever their bindings say.
		case p.Host == t.status.Host:
			return nobody("%s belongs to port %s, which is bound to this node but not plugged", addr, model.Label(p.ID, p.Name))
		default:
			found.host = p.Host
		}
		return found
	}
	owner, owned := find(ports, func(p model.DirectoryPort) bool { return slices.Contains(p.IPs, addr) || p.MAC.LinkLocal() == addr })
	switch {
	case owned && (owner.BelongsToRouter() || owner.Host != ""):
		return at(owner, owner.MAC)
	case owned && owner.NetworkOwned(), addr.Is6() && addr.IsLinkLocalUnicast():
		return neighbour{mac: strangerMAC}
	}
	// A virtual address is usually reserved by a port that is bound nowhere, and used through address pairs.
	var unchecked []string
	for _, p := range ports {
		pair, paired := find(p.AddressPairs, func(pair model.AddressPair) bool { return pair.Prefix.Contains(addr) })
		switch {
		case p.Host == "" || p.NetworkOwned():
		case paired && pair.Prefix.Bits() > 0:
			t.warn("%s is taken to be on port %s, whose address pair %s covers it; --via can give another MAC", addr, model.Label(p.ID, p.Name), pair.Prefix)
			return at(p, pair.MAC)
		case paired || !p.PortSecurity || t.wiring.Settings.Firewall == model.NoFirewall:
			unchecked = append(unchecked, model.Label(p.ID, p.Name))
		}
	}
	if len(unchecked) > 0 {
		t.warn("a guest that may use any address could have taken %s, as could that of port %s; if one has, give its MAC with --via", addr, unchecked[0])
	}
	if owned {
		return nobody("%s belongs to port %s, which is bound to no node", addr, model.Label(owner.ID, owner.Name))
	}
	return nobody("no port of network %s has the address %s, so nobody answers when the sender asks for its MAC", t.names.Network(network.ID), addr)
}
