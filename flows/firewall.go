package flows

import (
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// The ICMPv6 types that the firewall treats specially.
const (
	mldQuery              uint8 = 130
	routerSolicitation    uint8 = 133
	routerAdvertisement   uint8 = 134
	neighborSolicitation  uint8 = 135
	neighborAdvertisement uint8 = 136
)

func icmp6(icmpType uint8) match {
	return match{ether: ipv6, protocol: model.ICMPv6, icmpType: &icmpType}
}

var dhcpPorts = map[etherType]struct{ client, server uint16 }{ipv4: {68, 67}, ipv6: {546, 547}}

func dhcpRequest(ip etherType) match {
	return match{ether: ip, protocol: model.UDP, srcPort: exactly(dhcpPorts[ip].client), dstPort: exactly(dhcpPorts[ip].server)}
}

func dhcpReply(ip etherType) match {
	return match{ether: ip, protocol: model.UDP, srcPort: exactly(dhcpPorts[ip].server), dstPort: exactly(dhcpPorts[ip].client)}
}

// rarp is how a hypervisor announces a VM that has migrated, so that every switch on the way learns its new place.
const rarp model.EtherType = 0x8035

// unruled leaves out the ethertypes that would open a way around the firewall: ARP, IPv4, IPv6 and VLAN tags.
func unruled(permitted []model.EtherType) (ethers []etherType) {
	for _, number := range permitted {
		if !slices.Contains([]model.EtherType{0x0806, 0x0800, 0x86dd, 0x8100, 0x88a8}, number) {
			ethers = append(ethers, numbered(number))
		}
	}
	return ethers
}

// firewallBase returns the part of the firewall that is the same for every port.
func firewallBase(permitted []model.EtherType) []Flow {
	spoofed, denied, invalid := refuse(refusedSource), refuse(refusedByRules), refuse(refusedState)
	flows := []Flow{
		flow(tableEgress, priorityImpostor, icmp6(routerAdvertisement), spoofed...),
		flow(tableEgress, priorityDefault, match{}, spoofed...),
		flow(tableIngress, priorityLinkControlIn, match{ether: arp}, outputToPort()),
		flow(tableIngress, priorityDefault, match{}, denied...),
		flow(tableDeliver, priorityOnward, match{}, outputToPort()),
	}
	for _, table := range []TableID{tableEgressRules, tableIngressRules} {
		flows = append(flows, flow(table, priorityInvalid, match{state: ctInvalid}, invalid...), flow(table, priorityDefault, match{}, denied...))
	}
	for _, icmpType := range []uint8{mldQuery, routerAdvertisement, neighborSolicitation, neighborAdvertisement} {
		flows = append(flows, flow(tableIngress, priorityLinkControlIn, icmp6(icmpType), outputToPort()))
	}
	for _, ether := range unruled(permitted) {
		flows = append(flows, flow(tableIngress, priorityLinkControlIn, match{ether: ether}, outputToPort()))
	}
	for _, ip := range ipTypes {
		flows = append(flows,
			flow(tableEgress, priorityImpostor, dhcpReply(ip), spoofed...),
			flow(tableEgressPassed, priorityCommit, match{state: ctNew, ether: ip}, commit(), resubmit(tableForward)),
			flow(tableIngress, priorityDHCPReply, dhcpReply(ip), outputToPort()),
			flow(tableIngress, priorityTrack, match{ether: ip}, track(tableIngressRules)),
			flow(tableDeliver, priorityCommit, match{state: ctNew, ether: ip}, commit(), outputToPort()),
		)
	}
	return flows
}

// filteredPort returns the flows that lead a port's packets to its rules, and check where they claim to be from.
func filteredPort(p Port, stateless bool, permitted []model.EtherType) []Flow {
	flows := []Flow{
		flow(tableClassify, priorityFromPort, match{inPort: p.OFPort},
			append([]action{setPort(p.OFPort), setNetwork(p.VLAN)}, p.enter(egressRules, tableEgress)...)...),
	}
	pass, handOver := resubmit(tableEgressPassed), append([]action{setPort(p.OFPort)}, p.enter(ingressRules, tableIngress)...)
	if p.Incoming {
		// The VM runs either here or still on the node that it comes from, and nothing says when that changes.
		handOver = slices.Insert(handOver, 0, copyTo(tableExit))
	}
	for _, address := range p.macs() {
		shared := p.borrows(address)
		flows = append(flows,
			flow(tableClassify, priorityToPort-shared, match{vlan: tagged(p.VLAN), dstMAC: mac(address)},
				append([]action{setPort(p.OFPort), setNetwork(p.VLAN), popVLAN}, p.enter(ingressRules, tableIngress)...)...),
			flow(tableEgressPassed, priorityHandOver-shared, match{network: p.VLAN, dstMAC: mac(address)}, handOver...),
		)
		for _, ether := range append(unruled(permitted), numbered(rarp)) {
			flows = append(flows, flow(tableEgress, priorityLinkControlOut, match{port: p.OFPort, srcMAC: mac(address), ether: ether}, pass))
		}
	}

	// A packet from another local port has been through conntrack already.
	toRules, ready := track(tableEgressRules), match{port: p.OFPort, state: ctTracked, zone: p.VLAN}
	if stateless {
		toRules, ready = resubmit(tableEgressRules), match{port: p.OFPort}
	}
	flows = append(flows, flow(tableIngress, priorityTracked, ready, resubmit(tableIngressRules)))

	from := func(source model.AddressPair, m match) match {
		m.port, m.srcMAC, m.src = p.OFPort, mac(source.MAC), source.Prefix
		return m
	}
	unconfigured := model.AddressPair{MAC: p.MAC, Prefix: host(netip.IPv4Unspecified())}
	flows = append(flows, flow(tableEgress, priorityDHCPRequest, from(unconfigured, dhcpRequest(ipv4)), pass))
	for _, source := range append(p.sources(), linkLocal(p.MAC)) {
		ip := ipTypeOf(model.FamilyOf(source.Prefix.Addr()))
		flows = append(flows,
			flow(tableEgress, priorityDHCPRequest, from(source, dhcpRequest(ip)), pass),
			flow(tableEgress, priorityOwnSource, from(source, match{ether: ip}), toRules),
		)
		if ip == ipv4 {
			flows = append(flows, flow(tableEgress, priorityLinkControlOut, from(source, match{ether: arp}), pass))
			continue
		}
		for _, icmpType := range []uint8{mldQuery, routerSolicitation, neighborSolicitation} {
			flows = append(flows, flow(tableEgress, priorityLinkControlOut, from(source, icmp6(icmpType)), pass))
		}
		for _, address := range p.macs() {
			m := icmp6(neighborAdvertisement)
			m.port, m.srcMAC, m.ndTarget = p.OFPort, mac(address), source.Prefix
			flows = append(flows, flow(tableEgress, priorityLinkControlOut, m, pass))
		}
	}
	// As with the stock firewall, a router solicitation needs no ingress rule if its sender is on the same node.
	solicitation := icmp6(routerSolicitation)
	solicitation.inPort = p.OFPort
	flows = append(flows, flow(tableIngress, priorityLinkControlIn, solicitation, outputToPort()))

	// No rule may let a port advertise an address that is not its own.
	forged := icmp6(neighborAdvertisement)
	forged.port = p.OFPort
	return append(flows, flow(tableEgress, priorityImpostor, forged, refuse(refusedSource)...))
}

// spoofingGuards returns what protects a port's neighbours when there is no firewall. IP sources are not checked.
func spoofingGuards(p Port) []Flow {
	advertisement := icmp6(neighborAdvertisement)
	advertisement.inPort = p.OFPort
	var flows []Flow
	for _, m := range []match{advertisement, {inPort: p.OFPort, ether: arp}} {
		m.vlan = noVLAN
		flows = append(flows, flow(tableInput, priorityCheckNeighbour, m, resubmit(tableARPSpoof)))
	}
	sources := p.sources()
	for _, address := range p.macs() {
		flows = append(flows, flow(tableMACSpoof, priorityOwnAddress, match{inPort: p.OFPort, srcMAC: mac(address)}, resubmit(tablePacketRate)))
		sources = append(sources, linkLocal(address))
	}
	for _, source := range sources {
		m := match{inPort: p.OFPort, ether: arp, src: source.Prefix}
		if source.Prefix.Addr().Is6() {
			m = advertisement
			m.ndTarget = source.Prefix
		}
		flows = append(flows, flow(tableARPSpoof, priorityOwnAddress, m, resubmit(tableMACSpoof)))
	}
	return flows
}

// sources leaves out invalid prefixes, which a match would take for any address.
func (p Port) sources() []model.AddressPair {
	return slices.DeleteFunc(p.Sources(), func(source model.AddressPair) bool { return !source.Prefix.IsValid() })
}

func linkLocal(address model.MAC) model.AddressPair {
	return model.AddressPair{MAC: address, Prefix: host(address.LinkLocal())}
}

// macs returns the MACs that the port may use. A group address is never one: it would divert the network's floods.
func (p Port) macs() []model.MAC {
	macs := []model.MAC{p.MAC}
	for _, pair := range p.AddressPairs {
		if !slices.Contains(macs, pair.MAC) {
			macs = append(macs, pair.MAC)
		}
	}
	return slices.DeleteFunc(macs, model.MAC.IsMulticast)
}

// borrows returns what a flow that leads a MAC to the port loses in priority: an address pair must not take away the
// traffic of the port that owns the MAC.
func (p Port) borrows(address model.MAC) priority {
	if address == p.MAC {
		return 0
	}
	return 1
}
