package model

import "net/netip"

// Tuple is one direction of a TCP or UDP connection.
type Tuple struct {
	Protocol            Protocol
	Source, Destination netip.AddrPort
}
