package admin

import (
	"net/netip"

	"shunt/agent/model"
)

// VPNConnection is one of a router's IPsec tunnels, as it was last seen.
type VPNConnection struct {
	ID          model.VPNConnectionID `json:"id"`
	Name        model.Name            `json:"name,omitempty"`
	Peer        netip.Addr            `json:"peer"`
	PeerSubnets []netip.Prefix        `json:"peer_subnets"`
	Status      model.VPNStatus       `json:"status"`
	// Reason says why this node does not try to bring the tunnel up, if it does not.
	Reason string `json:"reason,omitempty"`
}
