package flows

import (
	"net/netip"

	"shunt/agent/model"
)

// metadataPort is the TCP port of the metadata address.
const metadataPort = 80

var (
	// MetadataProxyMAC is that of the proxy's device, and metadataMAC the answer to ARP for the metadata address.
	MetadataProxyMAC = model.MAC{0xfa, 0x16, 0xee, 0, 0, 1}
	metadataMAC      = model.MAC{0xfa, 0x16, 0xee, 0xff, 0xff, 0xff}
)

// MetadataPath compiles the flows that lead requests for metadata to a proxy on the node. Addresses overlap between
// networks, so on the metadata bridge each port's give way to an alias, by which the proxy knows the port.
type MetadataPath struct {
	// Inner is the patch port that leads to the metadata bridge, and Outer its peer. Device is the proxy's port there.
	Inner, Outer, Device model.OFPort
	Proxy                netip.AddrPort
}

// Alias is how a port appears to the proxy.
type Alias struct {
	MAC     model.MAC
	Address netip.Addr
}

// Integration returns a port's flows on the integration bridge. Only its own MAC and the given address are served, and
// nothing else that it sends to the metadata address leaves the bridge.
func (b MetadataPath) Integration(p Port, address netip.Addr) []Flow {
	metadata := host(model.MetadataIPv4)
	request := match{
		inPort: p.OFPort, vlan: noVLAN, srcMAC: mac(p.MAC), ether: ipv4, protocol: model.TCP,
		src: host(address), dst: metadata, dstPort: exactly(metadataPort),
	}
	answer := match{inPort: b.Inner, vlan: tagged(p.VLAN), dstMAC: mac(p.MAC), ether: ipv4, src: metadata}
	flows := []Flow{
		flow(tableInput, priorityMetadata, request, loadVLAN(p.VLAN), output(b.Inner)),
		flow(tableInput, priorityMetadata, answer, popVLAN, output(p.OFPort)),
		flow(tableClassify, priorityStrayMetadata, match{inPort: p.OFPort, ether: ipv4, dst: metadata}),
	}
	// A guest's route to the metadata address may be on its link, or lead through a DHCP server that is down.
	for _, hop := range append([]model.AddressPair{{MAC: metadataMAC, Prefix: metadata}}, p.DHCPServers...) {
		question := match{inPort: p.OFPort, ether: arp, arpRequest: true, dst: hop.Prefix}
		flows = append(flows, flow(tableClassify, priorityMetadataHop, question, answerARP(hop.MAC, hop.Prefix.Addr())...))
	}
	return flows
}

// Base returns the flows that the metadata bridge has besides those of any physical bridge.
func (b MetadataPath) Base() []Flow {
	return []Flow{
		flow(tableInput, priorityMetadata, match{inPort: b.Outer, ether: ipv4, dst: host(model.MetadataIPv4)}, resubmit(tableToAlias)),
		flow(tableInput, priorityMetadata, match{inPort: b.Device, ether: arp}, resubmit(tableAliasARP)),
		flow(tableInput, priorityMetadata, match{inPort: b.Device, ether: ipv4}, resubmit(tableFromAlias)),
		flow(tableToProxy, priorityEntry, match{ether: ipv4, protocol: model.TCP, dstPort: exactly(metadataPort)},
			setDestinationMAC(MetadataProxyMAC), actionf("set_field:%s->ip_dst", b.Proxy.Addr()), actionf("set_field:%d->tcp_dst", b.Proxy.Port()),
			output(b.Device)),
		flow(tableToAlias, priorityDefault, match{}),
		flow(tableAliasARP, priorityDefault, match{}),
		flow(tableFromAlias, priorityDefault, match{}),
	}
}

// Translation returns a port's flows on the metadata bridge.
func (b MetadataPath) Translation(p Port, address netip.Addr, alias Alias) []Flow {
	answer := match{ether: ipv4, protocol: model.TCP, src: host(b.Proxy.Addr()), srcPort: exactly(b.Proxy.Port()), dst: host(alias.Address)}
	return []Flow{
		flow(tableToAlias, priorityEntry, match{vlan: tagged(p.VLAN), srcMAC: mac(p.MAC), ether: ipv4, src: host(address)},
			popVLAN, setSourceMAC(alias.MAC), actionf("set_field:%s->ip_src", alias.Address), resubmit(tableToProxy)),
		flow(tableAliasARP, priorityEntry, match{ether: arp, arpRequest: true, dst: host(alias.Address)}, answerARP(alias.MAC, alias.Address)...),
		flow(tableFromAlias, priorityEntry, answer,
			loadVLAN(p.VLAN), setDestinationMAC(p.MAC), actionf("set_field:%s->ip_src", model.MetadataIPv4), actionf("set_field:%s->ip_dst", address),
			actionf("set_field:%d->tcp_src", metadataPort), output(b.Outer)),
	}
}
