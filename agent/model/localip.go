package model

import (
	"cmp"
	"net/netip"
)

// LocalIP is an IPv4 address under which the VMs of one node and network reach a port among them.
type LocalIP struct {
	Address netip.Addr
	// FixedIP is the port's own address that it stands for.
	FixedIP netip.Addr
}

// Compare orders local IPs by their addresses.
func (l LocalIP) Compare(other LocalIP) int {
	return cmp.Or(l.Address.Compare(other.Address), l.FixedIP.Compare(other.FixedIP))
}
