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
	// Firewall is nil unless the port is in a firewall group.
	Firewall *FirewallGroup
	// FirewallOnly says that Firewall filters the port, and its security groups do not. See AttachFirewall.
	FirewallOnly bool
	// Incoming says that the port's VM is migrating to this node, and may still run on another.
	Incoming bool
	// Subnets are those of IPs. They are needed only for a distributed router's interface.
	Subnets []PortSubnet
	// QoS is zero unless SwitchSettings.QoS is set.
	QoS QoS
	// Trunk is nil unless the port is the parent of one.
	Trunk *Trunk
	// TxSteering is empty unless the port has that hint.
	TxSteering TxSteering
	// LocalIPs are those that lead to the port, sorted. It has none unless SwitchSettings.LocalIPs is set.
	LocalIPs []LocalIP
	// Logs are those that concern the port. It has none without the log extension.
	Logs []Log
	// DHCP has at most one binding for each IP version. It has none without the dhcp extension.
	DHCP []DHCPBinding
	// Instance is the port's VM, and DHCPServers has the IPv4 addresses of its network's DHCP ports. Both are zero without
	// the metadata_path extension.
	Instance    Instance
	DHCPServers []AddressPair
}

// TxSteering says how the userspace datapath spreads packets over the transmit queues of an interface.
type TxSteering string

// Valid reports whether Open vSwitch has that mode.
func (s TxSteering) Valid() bool { return s == "hash" || s == "thread" }

// PortSubnet is a subnet in which a port has an address.
type PortSubnet struct {
	Prefix netip.Prefix
	// Gateway says that the port's address is the subnet's gateway.
	Gateway bool
}

// The owners of routers' ports.
const (
	OwnerRouterInterface = "network:router_interface"
	OwnerRouterGateway   = "network:router_gateway"
	// OwnerHAInterface is an HA router's interface, and OwnerVRRP the port by which its instances talk to each other.
	OwnerHAInterface = "network:ha_router_replicated_interface"
	OwnerVRRP        = "network:router_ha_interface"
	// OwnerDistributedInterface is a distributed router's interface. It has the same MAC on every node.
	OwnerDistributedInterface = "network:router_interface_distributed"
	// OwnerCentralSNAT leads to a distributed router's snat- namespace, and OwnerFloatingGateway to a node's fip- one.
	OwnerCentralSNAT     = "network:router_centralized_snat"
	OwnerFloatingGateway = "network:floatingip_agent_gateway"
)

// AddressPair is a MAC together with the source addresses that go with it.
type AddressPair struct {
	MAC    MAC
	Prefix netip.Prefix
}

// Filtered reports whether a firewall, if the node has one, applies to the port. Neutron trusts its own ports.
func (p *Port) Filtered() bool { return (p.PortSecurity || p.Firewall != nil) && !p.NetworkOwned() }

// NetworkOwned reports whether the port is one of Neutron's own, such as a router's or a DHCP server's.
func (p *Port) NetworkOwned() bool { return strings.HasPrefix(p.Owner, "network:") }

// BelongsToVM reports whether the port is an instance's.
func (p *Port) BelongsToVM() bool { return strings.HasPrefix(p.Owner, "compute:") }

// BelongsToRouter reports whether the port is one by which a router forwards packets.
func (p *Port) BelongsToRouter() bool {
	switch p.Owner {
	case OwnerRouterInterface, OwnerRouterGateway, OwnerHAInterface, OwnerDistributedInterface, OwnerCentralSNAT, OwnerFloatingGateway:
		return true
	default:
		return false
	}
}

// Distributed reports whether the port is a distributed router's interface.
func (p *Port) Distributed() bool { return p.Owner == OwnerDistributedInterface }

// Sources returns what the port may send from: its fixed addresses first, then its address pairs.
func (p *Port) Sources() []AddressPair {
	sources := make([]AddressPair, 0, len(p.IPs)+len(p.AddressPairs))
	for _, ip := range p.IPs {
		sources = append(sources, AddressPair{p.MAC, netip.PrefixFrom(ip, ip.BitLen())})
	}
	return append(sources, p.AddressPairs...)
}

// Members returns what the port adds to each group that it is in. An address pair that covers every address lets the
// port use any source, but must not open the group to everyone, so it counts only together with its MAC.
func (p *Port) Members() (members []Member) {
	for _, source := range p.Sources() {
		switch {
		case source.Prefix.Bits() > 0:
			members = append(members, Member{Prefix: source.Prefix})
		case source.Prefix.IsValid() && source.MAC != MAC{} && !source.MAC.IsMulticast():
			members = append(members, Member{source.Prefix, source.MAC})
		}
	}
	return members
}
