package maps

import "net/netip"

// Address is an IP address as the maps hold it. An IPv4 one takes the first four bytes.
type Address = [16]byte

// AddressOf returns the entry for addr, which is all zeros for the zero Addr.
func AddressOf(addr netip.Addr) (entry Address) {
	copy(entry[:], addr.AsSlice())
	return entry
}

func decodeAddress(entry Address, ipv6 bool) netip.Addr {
	if ipv6 {
		return netip.AddrFrom16(entry)
	}
	return netip.AddrFrom4([4]byte(entry[:]))
}

// decodePeer tells the IP version from the address, since no IPv6 tunnel ends at the start of a /32.
func decodePeer(entry Address) netip.Addr {
	return decodeAddress(entry, [12]byte(entry[4:]) != [12]byte{})
}
