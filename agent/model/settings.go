package model

import (
	"net/netip"
	"time"
)

// Datapath is an Open vSwitch datapath type.
type Datapath string

// The datapath types.
const (
	KernelDatapath    Datapath = "system"
	UserspaceDatapath Datapath = "netdev"
)

// Firewall is the way in which security groups are enforced.
type Firewall string

// The firewall drivers, by their short names.
const (
	NoFirewall     Firewall = "noop"
	OVSFirewall    Firewall = "openvswitch"
	HybridFirewall Firewall = "iptables_hybrid"
)

// EtherType is the protocol number of an Ethernet frame.
type EtherType uint16

// OVSSettings says how to reach Open vSwitch.
type OVSSettings struct {
	// Connection is ovsdb_connection, such as "tcp:127.0.0.1:6640" or "unix:/run/openvswitch/db.sock".
	Connection string
	Timeout    time.Duration
	// RunDir holds the sockets of ovsdb-server, ovs-vswitchd and the bridges.
	RunDir            string
	IntegrationBridge string
	Datapath          Datapath
	// TLS is set only for a Connection that starts with "ssl:".
	TLS TLSFiles
}

// TLSFiles are the paths of a client's PEM files.
type TLSFiles struct{ CA, Certificate, Key string }

// SwitchSettings is the part of the configuration that shapes the L2 agent's bridges.
type SwitchSettings struct {
	Host string
	OVS  OVSSettings
	// Controller is the target of the bridges' Controller rows, such as "tcp:127.0.0.1:6633".
	Controller string
	// BridgeMappings gives the bridge of each physical network.
	BridgeMappings   map[string]string
	Tunnels          TunnelSettings
	Firewall         Firewall
	DropFlowsOnStart bool
	// NoIPSets is enable_ipset = false: the hybrid firewall gives each member of a remote group a rule of its own.
	NoIPSets bool
	// PermittedEtherTypes pass the openvswitch firewall without a rule. ARP, IPv4 and IPv6 are ignored here.
	PermittedEtherTypes []EtherType
	// EgressDirect is explicitly_egress_direct: what a port sends to an unknown MAC goes only towards the other
	// nodes, and is not flooded on this one.
	EgressDirect bool
	// DistributedRouting is enable_distributed_routing.
	DistributedRouting bool
	// QoS says that the qos extension is on. Without it the agent leaves the rate limits in OVSDB alone.
	QoS bool
	// MeterBandwidth is qos_meter_bandwidth: meters limit bandwidth, instead of policing and QoS rows.
	MeterBandwidth bool
	// NoTrunks is trunk_enabled = false.
	NoTrunks bool
	// LocalIPs says that the local_ip extension is on, and StaticNAT that it does without conntrack.
	LocalIPs, StaticNAT bool
	// SharedNICs has the devices that each physical network shares with SR-IOV. It is nil without the fdb extension.
	SharedNICs map[string][]string
	// DHCP, DNSForwarder and MetadataPath are nil without their extensions.
	DHCP         *NodeDHCPSettings
	DNSForwarder *DNSForwarderSettings
	MetadataPath *MetadataPathSettings
	NetworkLog   *NetworkLogSettings
	// FirewallGroups is empty without the extension fwaas_v2.
	FirewallGroups FirewallGroupDriver
	// MACTableSize is bridge_mac_table_size. Zero stands for its default.
	MACTableSize int
	// MaxConnections limits the conntrack entries of each network's zone at all times. Zero is no limit.
	MaxConnections int
	// Hint is no option. The L2 agent sets it where connections open in the fast path.
	Hint Hint
	IGMP IGMPSettings
}

// Hint is the packet mark by which the fast path tells OVS the role of a packet, which goes into its two lowest bits.
type Hint uint32

// The roles that pass a firewall without a rule of their own, and the bits that any role takes.
const (
	HintReply Hint = 1 + iota
	HintRelated
	HintRoles
)

// IGMPSettings says how the integration bridge forwards multicast.
type IGMPSettings struct {
	// Snooping sends a group's packets only to the ports that have joined it. The other fields need it, and are nil if
	// their option is not set.
	Snooping bool
	// Flood and FloodReports send all groups' packets, and all reports, towards the other nodes.
	Flood, FloodReports *bool
	// FloodUnregistered sends the packets of a group that nobody has joined to every port.
	FloodUnregistered *bool
}

// TunnelSettings shapes the tunnel bridge. Without Types the node has none.
type TunnelSettings struct {
	Types  []NetworkType
	Bridge string
	// IntegrationPatch is the patch port on the integration bridge, and TunnelPatch its peer on the tunnel bridge.
	IntegrationPatch, TunnelPatch string
	LocalIP                       netip.Addr
	VXLANPort                     uint16
	DontFragment                  bool
	// Checksum and NoChecksum say that tunnel_csum is set to true or to false. Without it, Open vSwitch decides.
	Checksum, NoChecksum bool
	// TOS is OVS's tunnel option of that name: empty, "inherit" or a number.
	TOS          string
	L2Population bool
	ARPResponder bool
}

// Overhead returns what a tunnel adds to a guest's IP packet, in bytes. Geneve without options is VXLAN's size.
func (t TunnelSettings) Overhead(kind NetworkType) int {
	const udpHeader, greChecksum, ipv6Excess = 8, 4, 20
	overhead := VXLANOverhead
	if kind == NetworkGRE {
		if overhead -= udpHeader; t.Checksum {
			overhead += greChecksum
		}
	}
	if t.LocalIP.Is6() {
		overhead += ipv6Excess
	}
	return overhead
}

// FastPathSettings is the [fastpath] section.
type FastPathSettings struct {
	Enabled bool
	// PinPath is a folder on a BPF file system.
	PinPath string
	// Lease is how long one packet through the slow path vouches for its flow.
	Lease time.Duration
	// MaxFlows is the size of the flow cache, a power of two.
	MaxFlows uint32
	// MaxConnections is how many connections the table of opened ones is made for.
	MaxConnections int
	// UplinkXDP allows native XDP on the uplink, where the kernel datapath is in use.
	UplinkXDP bool
}

// Defaults of Shunt's own options.
const (
	DefaultRunDir   = "/run/shunt"
	DefaultPinPath  = "/sys/fs/bpf/shunt"
	DefaultLease    = 2 * time.Second
	DefaultMaxFlows = 1 << 16

	DefaultL2MetricsAddress = "127.0.0.1:19702"
	DefaultL3MetricsAddress = "127.0.0.1:19703"
)

// DefaultStallTimeout is how long an agent's loop may be busy with one pass before it counts as stuck. It exceeds the
// five minutes that one write of flows may take: restarting the agent then would only begin that write again.
const DefaultStallTimeout = 6 * time.Minute
