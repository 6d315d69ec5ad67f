package maps

import (
	"net/netip"

	"shunt/agent/model"
	"shunt/bpf"
)

// PortZones says in which conntrack zones the hybrid firewall tracks the fixed addresses of a network.
type PortZones map[bpf.ShuntPortZoneKey]bpf.ShuntPortZone

// PortZoneKey returns the key of an address on the network that has a zone.
func PortZoneKey(network model.Zone, address netip.Addr) bpf.ShuntPortZoneKey {
	return bpf.ShuntPortZoneKey{Address: AddressOf(address), Zone: uint16(network), Ipv6: address.Is6()}
}

// CompilePortZones has entries for slow ports too, so that nobody else opens a connection with their addresses.
func CompilePortZones(network Network) PortZones {
	entries := PortZones{}
	if !network.Hybrid || network.Zone == 0 {
		return entries
	}
	for _, port := range network.Ports {
		if port.Zone == 0 {
			continue
		}
		for _, ip := range port.IPs {
			key, home := PortZoneKey(network.Zone, ip), bpf.ShuntPortZone{Zone: uint32(port.Zone)}
			if other, shared := entries[key]; shared {
				home.Zone = min(home.Zone, other.Zone)
			} else if port.Device != nil {
				home.Slot = uint32(port.Device.Slot)
			}
			entries[key] = home
		}
	}
	return entries
}
