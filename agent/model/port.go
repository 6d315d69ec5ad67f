package model

import (
	"net/netip"
	"strings"
)

// PortID names a port. It equals the iface-id of the OVS interface that the port is plugged into.
type PortID string

// Port is a port that is bound to this node.
type Port struct {
	ID      PortID
	Network NetworkID
	Segment Segment
	MAC     MAC
	IPs     []netip.Addr
	// AddressPairs are further sources that the port may use.
	AddressPairs []AddressPair
	// Owner is Neutron's device_owner, such as "compute:nova" or "network:dhcp".
	Owner        string
	AdminUp      bool
	PortSecurity bool
	Groups       []GroupID
}

// AddressPair is a MAC together with the source addresses that go with it.
type AddressPair struct {
	MAC    MAC
	Prefix netip.Prefix
}

// Filtered reports whether a firewall, if the node has one, applies to the port. Neutron trusts its own ports.
func (p *Port) Filtered() bool { return p.PortSecurity && !p.NetworkOwned() }

// NetworkOwned reports whether the port is one of Neutron's own, such as a router's or a DHCP server's.
func (p *Port) NetworkOwned() bool { return strings.HasPrefix(p.Owner, "network:") }

// BelongsToRouter reports whether the port is one of a router's interfaces or its gateway.
func (p *Port) BelongsToRouter() bool {
	return p.Owner == "network:router_interface" || p.Owner == "network:router_gateway"
}

// Sources returns what the port may send from: its fixed addresses first, then its address pairs.
func (p *Port) Sources() []AddressPair {
	sources := make([]AddressPair, 0, len(p.IPs)+len(p.AddressPairs))
	for _, ip := range p.IPs {
		sources = append(sources, AddressPair{p.MAC, netip.PrefixFrom(ip, ip.BitLen())})
	}
	return append(sources, p.AddressPairs...)
}

// MemberPrefixes returns what the port adds to each group that it is in. An address pair that covers every address
// is left out: it lets the port use any source, but must not open the group to all of them.
func (p *Port) MemberPrefixes() []netip.Prefix {
	var prefixes []netip.Prefix
	for _, source := range p.Sources() {
		if source.Prefix.Bits() > 0 {
			prefixes = append(prefixes, source.Prefix)
		}
	}
	return prefixes
}
