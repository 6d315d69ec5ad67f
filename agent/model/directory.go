package model

import "net/netip"

// Directory says who is on a network, on all nodes. A node needs none, and asks its source for one only for a trace.
type Directory struct {
	Subnets []DirectorySubnet
	Ports   []DirectoryPort
}

// DirectorySubnet is a subnet with the routes that its guests are meant to have.
type DirectorySubnet struct {
	Prefix netip.Prefix
	// Gateway is zero if it has none.
	Gateway netip.Addr
	Routes  []Route
}

// DirectoryPort is a port anywhere. Only its identity, owner, addresses and port security are certain to be set.
type DirectoryPort struct {
	Port
	Name Name
	// Host is empty for a port that is bound nowhere, and may be for one that is bound on several nodes.
	Host string
}

// OwnerFloatingIP owns the port that only reserves a floating IP's address.
const OwnerFloatingIP = "network:floatingip"
