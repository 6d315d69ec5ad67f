package model

import (
	"net/netip"
	"time"
)

// DHCPBinding is what the L2 agent's own DHCP server tells a VM for one IP version.
type DHCPBinding struct {
	Address netip.Addr
	// Subnet holds Address. Its name servers and Routes are of the same IP version.
	Subnet
	Routes []Route
	// MTU is zero if it is unknown.
	MTU int
}

// Server returns the address from which the VM is answered: its gateway, or for lack of one the metadata address.
func (b DHCPBinding) Server() netip.Addr {
	switch {
	case b.Gateway.IsValid():
		return b.Gateway
	case b.Address.Is4():
		return MetadataIPv4
	default:
		return MetadataIPv6
	}
}

// Binding returns the port's DHCP binding for an IP version.
func (p *Port) Binding(family Family) (_ DHCPBinding, found bool) {
	for _, b := range p.DHCP {
		if FamilyOf(b.Address) == family {
			return b, true
		}
	}
	return DHCPBinding{}, false
}

// Bind adds a DHCP binding, unless the port has one for that IP version.
func (p *Port) Bind(b DHCPBinding) {
	if _, bound := p.Binding(FamilyOf(b.Address)); !bound {
		p.DHCP = append(p.DHCP, b)
	}
}

// NodeDHCPSettings shapes the dhcp extension.
type NodeDHCPSettings struct {
	IPv6 bool
	// MAC is the source of the answers.
	MAC MAC
	// LeaseSeconds is -1 for leases without an end. RenewalSeconds and RebindingSeconds may be zero for the usual shares of it.
	LeaseSeconds, RenewalSeconds, RebindingSeconds int
	// Domain may be empty.
	Domain string
}

// DNSForwarderSettings shapes the dns_forwarder extension.
type DNSForwarderSettings struct {
	// Addresses are where guests send their queries. Upstreams are asked in turn, each for as long as Timeout.
	Addresses, Upstreams []netip.AddrPort
	Timeout              time.Duration
}

// MetadataPhysicalNetwork is the name under which bridge_mappings has the bridge of the metadata_path extension.
const MetadataPhysicalNetwork = "meta"

// MetadataPathSettings shapes the metadata_path extension.
type MetadataPathSettings struct {
	// Range has the addresses by which the proxy tells ports apart. Its first is the proxy's own.
	Range netip.Prefix
	// BaseMAC begins the MACs that go with those addresses.
	BaseMAC    MAC
	VLAN       SegmentID
	ListenPort uint16
	// Nova is a host and a port. Secret signs the instances' IDs, and must not reach the status socket.
	Nova   string
	Secret []byte `json:"-"`
	// StateDir holds the proxy's configuration. User and Group are those that it changes to.
	StateDir, User, Group string
	PIDDir, KillScripts   string
}

// Proxy returns where the proxy listens.
func (s *MetadataPathSettings) Proxy() netip.AddrPort {
	return netip.AddrPortFrom(s.Range.Addr().Next(), s.ListenPort)
}
