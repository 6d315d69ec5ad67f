package flows

import (
	"fmt"
	"net/netip"

	"shunt/agent/model"
)

// Tunnel compiles the flows of the tunnel bridge.
type Tunnel struct {
	// Patch leads to the integration bridge.
	Patch        model.OFPort
	ARPResponder bool
	Distributed  bool
}

// arrivalTables keep the tunnel types apart, each of which numbers its segments on its own.
var arrivalTables = map[model.NetworkType]TableID{
	model.NetworkGRE: tableFromGRE, model.NetworkVXLAN: tableFromVXLAN, model.NetworkGeneve: tableFromGeneve,
}

// Tunnels gives the tunnel port of each peer, for one tunnel type. A peer that has none is left out of every flow.
type Tunnels map[netip.Addr]model.OFPort

// Base returns the flows that the bridge has without any network or peer.
func (b Tunnel) Base() []Flow {
	first := tableFromPatch
	if b.Distributed {
		first = tableLeaveDVR
	}
	flows := []Flow{
		flow(tableInput, priorityEntry, match{inPort: b.Patch}, resubmit(first)),
		flow(tableInput, priorityDefault, match{}),
		flow(tableFromPatch, priorityDefault, match{dstMAC: unicast}, resubmit(tableUnicast)),
		flow(tableFromPatch, priorityDefault, match{dstMAC: multicast}, resubmit(tableFlood)),
		flow(tableFromGRE, priorityDefault, match{}),
		flow(tableFromVXLAN, priorityDefault, match{}),
		flow(tableFromGeneve, priorityDefault, match{}),
		flow(tableLearnRemote, priorityOnward, match{}, learnRemote(), output(b.Patch)),
		flow(tableUnicast, priorityDefault, match{}, resubmit(tableFlood)),
		flow(tableFlood, priorityDefault, match{}),
	}
	// A packet that meets a cached flow teaches the bridge only at the next revalidation. With flows of their own, the
	// announcements of a MAC that has moved do not meet those of its other traffic.
	for _, announcement := range []match{{ether: arp, arpTarget: broadcast}, icmp6(routerAdvertisement), icmp6(neighborAdvertisement)} {
		flows = append(flows, flow(tableLearnRemote, priorityAnnouncement, announcement, learnRemote(), output(b.Patch)))
	}
	if b.Distributed {
		flows = append(flows,
			flow(tableLeaveDVR, priorityDefault, match{}, resubmit(tableFromPatch)),
			flow(tableTunnelDVR, priorityDefault, match{}, resubmit(tableLearnRemote)),
		)
	}
	if b.ARPResponder {
		flows = append(flows,
			flow(tableFromPatch, priorityEntry, match{ether: arp, dstMAC: broadcast}, resubmit(tableARPResponder)),
			flow(tableARPResponder, priorityDefault, match{}, resubmit(tableFlood)),
		)
	}
	return flows
}

// Peer admits a tunnel port.
func (b Tunnel) Peer(kind model.NetworkType, port model.OFPort) []Flow {
	return []Flow{flow(tableInput, priorityEntry, match{inPort: port}, resubmit(arrivalTables[kind]))}
}

// Network returns the flow that takes a network's packets out of the tunnels.
func (b Tunnel) Network(n Network) []Flow {
	next := tableLearnRemote
	if b.Distributed {
		next = tableTunnelDVR
	}
	return []Flow{
		flow(arrivalTables[n.Segment.Type], priorityEntry, match{tunnelID: &n.Segment.ID}, pushVLAN, setVLAN(n.VLAN), resubmit(next)),
	}
}

// Flood returns the flow that copies a network's broadcasts and unknown unicasts to peers.
func (b Tunnel) Flood(n Network, peers []netip.Addr, tunnels Tunnels) []Flow {
	var outputs []action
	for _, peer := range peers {
		if port := tunnels[peer]; port != 0 {
			outputs = append(outputs, output(port))
		}
	}
	if len(outputs) == 0 {
		return nil
	}
	actions := append([]action{popVLAN, setTunnelID(n.Segment.ID)}, outputs...)
	return []Flow{flow(tableFlood, priorityEntry, match{vlan: tagged(n.VLAN)}, actions...)}
}

// Remotes returns the flows for the remote ports that l2population has named.
func (b Tunnel) Remotes(n Network, remotes []model.RemotePort, tunnels Tunnels) []Flow {
	var flows []Flow
	for _, remote := range remotes {
		if port := tunnels[remote.Peer]; port != 0 {
			flows = append(flows, flow(tableUnicast, priorityPopulated, match{vlan: tagged(n.VLAN), dstMAC: mac(remote.MAC)},
				popVLAN, setTunnelID(n.Segment.ID), output(port)))
		}
		for _, ip := range remote.IPs {
			if b.ARPResponder && ip.Is4() {
				request := match{vlan: tagged(n.VLAN), ether: arp, arpRequest: true, dst: host(ip)}
				flows = append(flows, flow(tableARPResponder, priorityEntry, request, answerARP(remote.MAC, ip)...))
			}
		}
	}
	return flows
}

// Forwarding selects every flow, learned or written, that forwards a local VLAN to remote ports.
func (b Tunnel) Forwarding(vlan model.LocalVLAN) []Selector {
	var selectors []Selector
	for table := tableUnicast; table <= tableFlood; table++ {
		selectors = append(selectors, Selector(fmt.Sprintf("table=%d%s", table, match{vlan: masked{uint16(vlan), noVLAN.mask}})))
	}
	return selectors
}

// LearnedBehind selects the learned flows that lead to a tunnel port.
func (b Tunnel) LearnedBehind(port model.OFPort) Selector {
	return Selector(fmt.Sprintf("table=%d,cookie=%#x/-1,out_port=%d", tableUnicast, learnedCookie, port))
}
