package topology

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"time"

	"shunt/agent/model"
)

// VPNConnection is an IPsec tunnel from a router's gateway to a peer.
type VPNConnection struct {
	Name        string     `yaml:"name"`
	PeerAddress netip.Addr `yaml:"peer_address"`
	PeerSubnets []Prefix   `yaml:"peer_subnets,flow"`
	// LocalSubnets are by default those of the router's interfaces that have an IP version of PeerSubnets.
	LocalSubnets []Prefix `yaml:"local_subnets,omitempty,flow"`
	// PeerID and LocalID are addresses or names. By default they are the addresses of the two ends.
	PeerID  string `yaml:"peer_id,omitempty"`
	LocalID string `yaml:"local_id,omitempty"`
	PSK     string `yaml:"psk"`
	// Initiate and AdminUp are true when nil.
	Initiate *bool             `yaml:"initiate,omitempty"`
	AdminUp  *bool             `yaml:"admin_up,omitempty"`
	IKE      IKEPolicy         `yaml:"ike,omitempty,flow"`
	IPsec    IPsecPolicy       `yaml:"ipsec,omitempty,flow"`
	DPD      DeadPeerDetection `yaml:"dpd,omitempty,flow"`
}

// IKEPolicy is a model.IKEPolicy. Lifetime is in seconds.
type IKEPolicy struct {
	Version    int    `yaml:"version,omitempty"`
	Aggressive bool   `yaml:"aggressive,omitempty"`
	Encryption string `yaml:"encryption,omitempty"`
	Auth       string `yaml:"auth,omitempty"`
	PFS        string `yaml:"pfs,omitempty"`
	Lifetime   int    `yaml:"lifetime,omitempty"`
}

// IPsecPolicy is a model.IPsecPolicy. Lifetime is in seconds.
type IPsecPolicy struct {
	AH         bool   `yaml:"ah,omitempty"`
	Transport  bool   `yaml:"transport,omitempty"`
	Encryption string `yaml:"encryption,omitempty"`
	Auth       string `yaml:"auth,omitempty"`
	PFS        string `yaml:"pfs,omitempty"`
	Lifetime   int    `yaml:"lifetime,omitempty"`
}

// DeadPeerDetection is a model.DeadPeerDetection, with times in seconds.
type DeadPeerDetection struct {
	Action   string `yaml:"action,omitempty"`
	Interval int    `yaml:"interval,omitempty"`
	Timeout  int    `yaml:"timeout,omitempty"`
}

// RedactKeys overwrites the pre-shared keys, for a copy of the file that others will read.
func (f *File) RedactKeys() {
	for _, r := range f.Routers {
		for i := range r.VPNConnections {
			r.VPNConnections[i].PSK = model.Redacted
		}
	}
}

// toModel is given the subnets of the router's interfaces.
func (c *VPNConnection) toModel(r *Router, inside []netip.Prefix) model.VPNConnection {
	seconds := func(count, fallback int) time.Duration { return time.Duration(cmp.Or(count, fallback)) * time.Second }
	proposal := func(encryption, auth, pfs string, lifetime int) model.VPNProposal {
		return model.VPNProposal{
			Encryption: cmp.Or(encryption, "aes-128"), Integrity: cmp.Or(auth, "sha256"), Group: cmp.Or(pfs, "group14"), Lifetime: seconds(lifetime, 3600),
		}
	}
	ike, ipsec := c.IKE, c.IPsec
	connection := model.VPNConnection{
		ID: model.VPNConnectionID(c.Name), Service: model.VPNServiceID(r.Name), AdminUp: isTrue(c.AdminUp),
		Local: vpnEnd(netip.Addr{}, c.LocalID, c.LocalSubnets), Peer: vpnEnd(c.PeerAddress, c.PeerID, c.PeerSubnets),
		Key: model.Secret(c.PSK), Passive: !isTrue(c.Initiate),
		IKE:   model.IKEPolicy{VPNProposal: proposal(ike.Encryption, ike.Auth, ike.PFS, ike.Lifetime), Version: cmp.Or(ike.Version, 2), Aggressive: ike.Aggressive},
		IPsec: model.IPsecPolicy{VPNProposal: proposal(ipsec.Encryption, ipsec.Auth, ipsec.PFS, ipsec.Lifetime), AH: ipsec.AH, Transport: ipsec.Transport},
		DPD:   model.DeadPeerDetection{Action: cmp.Or(c.DPD.Action, "hold"), Interval: seconds(c.DPD.Interval, 30), Timeout: seconds(c.DPD.Timeout, 120)},
	}
	if own := find(r.Gateway.Addresses, func(a netip.Addr) bool { return a.Is4() == c.PeerAddress.Is4() }); own != nil {
		connection.Local.Address = *own
	}
	for _, subnet := range inside {
		sameFamily := func(peer Prefix) bool { return peer.Addr().Is4() == subnet.Addr().Is4() }
		if len(c.LocalSubnets) == 0 && slices.ContainsFunc(c.PeerSubnets, sameFamily) && !slices.Contains(connection.Local.Subnets, subnet) {
			connection.Local.Subnets = append(connection.Local.Subnets, subnet)
		}
	}
	return connection
}

func vpnEnd(address netip.Addr, id string, subnets []Prefix) model.VPNEnd {
	end := model.VPNEnd{Address: address, ID: id}
	if _, err := netip.ParseAddr(id); err != nil && id != "" {
		end.ID = "@" + id
	}
	for _, subnet := range subnets {
		end.Subnets = append(end.Subnets, subnet.Prefix)
	}
	return end
}

// vpnConnections is given the router's interfaces.
func (r *Router) vpnConnections(interfaces []model.RouterPort) (connections []model.VPNConnection) {
	var inside []netip.Prefix
	for _, port := range interfaces {
		for _, subnet := range port.Subnets {
			inside = append(inside, subnet.Prefix)
		}
	}
	for _, c := range r.VPNConnections {
		connections = append(connections, c.toModel(r, inside))
	}
	return connections
}

// maxVPNPaths bounds the pairs of subnets of one connection. Each takes three iptables rules.
const maxVPNPaths = 1024

func (r *routerChecker) vpnConnections() {
	for i, c := range r.router.VPNConnections {
		at := r.at.key("vpn_connections").index(i)
		r.claim("VPN connection of "+string(r.at), c.Name, at.key("name"))
		switch locals := cmp.Or(len(c.LocalSubnets), len(r.inside)); {
		case r.router.Gateway == nil:
			r.add(at, "needs a gateway")
		case locals*len(c.PeerSubnets) > maxVPNPaths:
			r.add(at, "has more than %d pairs of a local and a peer subnet", maxVPNPaths)
		default:
			if err := new(c.toModel(r.router, r.inside)).Check(); err != nil {
				r.add(at, "%v", err)
			}
		}
	}
}

// ReportVPN does nothing: a file keeps no status.
func (*RouterSource) ReportVPN(context.Context, model.RouterID, []model.VPNState) error { return nil }
