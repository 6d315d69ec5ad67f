package flows

import "shunt/agent/model"

// A distributed router has the same MAC on every node. What it sends therefore leaves a node under that node's DVR
// MAC and gets the router's back where it arrives, and nothing that is meant for it leaves at all. Stock nodes do the
// same, so both kinds can share a router.

// dvrBase returns the integration bridge's part that is the same for every network.
func dvrBase() []Flow {
	return []Flow{
		flow(tableRestore, priorityDefault, match{}, resubmit(tablePacketRate)),
		flow(tableToRouter, priorityDefault, match{}),
		flow(tableSortDVR, priorityDefault, match{}),
		// NORMAL would learn that the router is behind the patch port.
		flow(tableClassify, priorityRoutedAstray, match{routed: true}),
	}
}

// DVRMACs returns the flows that recognise the nodes' DVR MACs in what comes from a patch port.
func (b Integration) DVRMACs(macs model.DVRMACs) []Flow {
	flows := []Flow{flow(tableSortDVR, priorityToDVRMAC, match{dstMAC: mac(macs.Local)}, resubmit(tableToRouter))}
	for _, remote := range macs.Remote {
		flows = append(flows, flow(tableSortDVR, priorityFromDVRMAC, match{srcMAC: mac(remote)}, setRouted(), resubmit(tableRestore)))
	}
	return flows
}

// routedDelivery returns the flows that hand a port what another node has routed to it.
func routedDelivery(p Port) []Flow {
	var flows []Flow
	for _, address := range p.macs() {
		m := match{routed: true, vlan: tagged(p.VLAN), dstMAC: mac(address)}
		flows = append(flows, flow(tableClassify, priorityRoutedToPort-p.borrows(address), m, popVLAN, output(p.OFPort)))
	}
	return flows
}

// distributedPort returns the integration bridge's flows for a distributed router's interface.
func distributedPort(p Port) []Flow {
	restore := []action{setSourceMAC(p.MAC), resubmit(tablePacketRate)}
	deliver := []action{setDestinationMAC(p.MAC), popVLAN, output(p.OFPort)}
	network := match{vlan: tagged(p.VLAN)}
	local := match{network: p.VLAN, dstMAC: mac(p.MAC)}
	flows := []Flow{
		// The first packet of a filtered port's connection must be committed before, and so comes by tableForward.
		flow(tableEgressPassed, priorityPassToRouter, local, output(p.OFPort)),
		flow(tableForward, priorityForwardToRouter, local, untag, output(p.OFPort)),
		// Replies come back on another network, so a remote port may stay unknown for good. It must not be flooded to.
		flow(tableOutput, priorityUnknownOfRouter, match{port: p.OFPort}, resubmit(tableExit)),
		flow(tableToRouter, priorityARPToRouter, match{vlan: tagged(p.VLAN), ether: arp, arpTarget: mac(p.MAC)}, deliver...),
		flow(tableToRouter, priorityAnyToRouter, network, deliver...),
	}
	// A packet does not say which of a network's routers has sent it. The gateway of its destination is the likeliest.
	var anyGateway priority
	for _, subnet := range p.Subnets {
		var gateway priority
		if subnet.Gateway {
			gateway, anyGateway = 1, 1
		}
		if subnet.Prefix.IsValid() {
			m := match{vlan: tagged(p.VLAN), ether: ipTypeOf(model.FamilyOf(subnet.Prefix.Addr())), dst: subnet.Prefix}
			flows = append(flows, flow(tableRestore, priorityRestoreBySubnet+gateway, m, restore...))
		}
	}
	return append(flows, flow(tableRestore, priorityRestore+anyGateway, network, restore...))
}

// Leaving returns the flows, alike on the tunnel bridge and on a physical one, that keep a distributed router's
// interface to this node. local is the node's DVR MAC.
func Leaving(p Port, local model.MAC) []Flow {
	advertisement := icmp6(routerAdvertisement)
	advertisement.vlan, advertisement.srcMAC = tagged(p.VLAN), mac(p.MAC)
	flows := []Flow{
		flow(tableLeaveDVR, priorityKeepDiscovery, advertisement),
		flow(tableLeaveDVR, priorityKeepToRouter, match{vlan: tagged(p.VLAN), dstMAC: mac(p.MAC)}),
		flow(tableLeaveDVR, prioritySwapMAC, match{vlan: tagged(p.VLAN), srcMAC: mac(p.MAC)}, setSourceMAC(local), resubmit(tableFromPatch)),
	}
	for _, ip := range p.IPs {
		if ip.Is4() {
			flows = append(flows, flow(tableLeaveDVR, priorityKeepDiscovery, match{vlan: tagged(p.VLAN), ether: arp, dst: host(ip)}))
		}
	}
	return flows
}

// DVRMACs returns the flows that keep other nodes' DVR MACs from being learned.
func (b Tunnel) DVRMACs(macs model.DVRMACs) []Flow { return unlearned(tableTunnelDVR, macs, b.Patch) }

// DVRMACs returns the flows that keep other nodes' DVR MACs from being learned.
func (b Physical) DVRMACs(macs model.DVRMACs) []Flow {
	return unlearned(tablePhysicalDVR, macs, b.Patch)
}

func unlearned(table TableID, macs model.DVRMACs, patch model.OFPort) []Flow {
	var flows []Flow
	for _, remote := range macs.Remote {
		flows = append(flows, flow(table, priorityFromDVRMAC, match{srcMAC: mac(remote)}, output(patch)))
	}
	return flows
}
