package model

import (
	"net/netip"
	"time"
)

// Tuple is one direction of a TCP or UDP connection.
type Tuple struct {
	Protocol            Protocol
	Source, Destination netip.AddrPort
}

// Translation is what a router's conntrack does to the packets of a Tuple.
type Translation struct {
	NewSource, NewDestination netip.AddrPort
	// Timeout is how long conntrack keeps the connection if it sees no further packet.
	Timeout time.Duration
}
