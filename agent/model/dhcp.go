package model

import (
	"net/netip"
	"time"
)

// DHCPNamespacePrefix begins the name of the namespace with a network's DHCP servers.
const DHCPNamespacePrefix = "qdhcp-"

// DHCPNamespace returns the name of that namespace.
func (id NetworkID) DHCPNamespace() string { return DHCPNamespacePrefix + string(id) }

// OwnerDHCP owns the port of a DHCP server.
const OwnerDHCP = "network:dhcp"

// RouterInterfaceOwners own the ports by which routers of each kind serve their subnets.
var RouterInterfaceOwners = []string{OwnerRouterInterface, OwnerHAInterface, OwnerDistributedInterface}

// DHCPNetwork is a network for which this node serves DHCP and DNS. It has only the subnets with DHCP enabled.
type DHCPNetwork struct {
	ID   NetworkID
	Name Name
	// Invalid says why the source could not read the network. Only ID is then set, and the agent leaves whatever the
	// node has of the network as it is.
	Invalid error
	// MTU is zero if it is unknown.
	MTU int
	// Servers has one for each segment of a routed network that reaches this node, and otherwise one in all.
	Servers []DHCPServer
	// Incomplete says why a server lacks its port, or an address in one of its subnets. The source keeps trying.
	Incomplete error
	// Remote are the subnets of other segments. Every server answers what a relay brings from them.
	Remote []DHCPSubnet
	// Ports are all of the network's, the servers' own too, sorted by ID.
	Ports []DHCPPort
}

// DHCPServer is one dnsmasq.
type DHCPServer struct {
	// Segment tells the servers of a routed network apart, as the stock agent does: it is the segment's VLAN or VNI, or
	// "None" for a flat one. Elsewhere it is empty.
	Segment string
	// Port is empty while the server has none.
	Port    PortID
	Subnets []DHCPSubnet
}

// DHCPSubnet is a subnet with what its guests are told.
type DHCPSubnet struct {
	ID string
	Subnet
	// AddressMode is ipv6_address_mode, which has the values of ipv6_ra_mode.
	AddressMode RAMode
	Routes      []Route
	// Segment is the ID of the subnet's segment, if the network is routed.
	Segment string
	// Delegated says that the subnet gets its prefix by IPv6 prefix delegation.
	Delegated bool
}

// DHCPPort is a port as a DHCP server sees it. Its texts are a tenant's, and may hold anything.
type DHCPPort struct {
	ID  PortID
	MAC MAC
	// Owner and Device are Neutron's device_owner and device_id.
	Owner, Device string
	Addresses     []DHCPAddress
	Options       []DHCPOption
	Created       time.Time
	// Version tells the source which state of the port is being served.
	Version uint64
}

// NeedsDHCP reports whether dnsmasq is to know the port. Routers' interfaces ask for no address, but have names.
func (p *DHCPPort) NeedsDHCP() bool {
	switch p.Owner {
	case OwnerVRRP, OwnerDHCP, "network:floatingip", "network:distributed":
		return false
	default:
		return true
	}
}

// ReservedDHCPPort is the Device of a DHCP port that waits for an agent to take it.
const ReservedDHCPPort = "reserved_dhcp_port"

// DHCPAddress is a fixed IP.
type DHCPAddress struct {
	Address netip.Addr
	Subnet  string
	// Hostname and FQDN are empty unless the source has assigned names.
	Hostname, FQDN string
}

// DHCPOption is one of a port's extra options, in dnsmasq's notation.
type DHCPOption struct {
	Family      Family
	Name, Value string
}

// DHCPNotice tells the DHCP agent that what it knows is out of date. The agent then asks its source.
type DHCPNotice struct {
	// Changed networks are fetched again, ahead of any full sync. They may be new, or gone.
	Changed []NetworkID
	// FullSync says that notices may have been lost, or that anything may have changed.
	FullSync bool
	// Revision grows with each state that the source has produced, so that status can say which one is applied.
	Revision uint64
	// Request is behind this notice, if the source knows of one.
	Request RequestID
}

// DHCPSettings is the part of the configuration that shapes the DHCP agent's servers.
type DHCPSettings struct {
	Host string
	OVS  OVSSettings
	// UseVeth plugs servers through veth pairs instead of OVS internal ports.
	UseVeth bool
	// Driver is dhcp_driver as it was written. Heartbeats repeat it.
	Driver string
	// ConfigDir holds a folder for each server.
	ConfigDir string
	// LeaseSeconds is -1 for leases without an end. RenewalSeconds and RebindingSeconds are zero for dnsmasq's defaults.
	LeaseSeconds, RenewalSeconds, RebindingSeconds int
	MaxLeases                                      int
	// Domain may be empty.
	Domain string
	// Forwarders answer what dnsmasq cannot. Without any, LocalResolver has it ask the node's own.
	Forwarders    []string
	LocalResolver bool
	// ConfigFile, LogDir and TXTRecord are empty for none.
	ConfigFile, LogDir, TXTRecord string
	BroadcastReplies              bool
	// AddressLists offers a port all of its addresses in one stateful IPv6 subnet.
	AddressLists bool

	// IsolatedMetadata serves metadata on subnets without a router, and ForceMetadata on all. With MetadataNetwork, a
	// network in 169.254.0.0/16 serves all guests of its router.
	IsolatedMetadata, ForceMetadata, MetadataNetwork bool
	// Metadata is enabled if either of the first two is set. Its Port and Mark mean nothing.
	Metadata MetadataSettings
	Daemons  DaemonSettings
}

// DefaultDHCPMetricsAddress is where the DHCP agent serves its metrics.
const DefaultDHCPMetricsAddress = "127.0.0.1:19704"
