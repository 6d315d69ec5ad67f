// Package topology is the source of desired state that needs no server: a YAML file which describes a whole cluster.
//
// The YAML keys in this package are a public interface: keys may be added, but never renamed or removed.
package topology

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"

	"go.yaml.in/yaml/v3"

	"shunt/agent/model"
)

// Version is the only version of the file format.
const Version = 1

// File is a topology as it is written. Every node of a cluster reads the same one.
type File struct {
	Version int `yaml:"version,omitempty"`
	// Release is the one whose stock agent's names and defaults the nodes take. Zero stands for Zed.
	Release        model.Release   `yaml:"release,omitempty"`
	Nodes          []Node          `yaml:"nodes"`
	Networks       []Network       `yaml:"networks,omitempty"`
	SecurityGroups []SecurityGroup `yaml:"security_groups,omitempty"`
	FirewallGroups []FirewallGroup `yaml:"firewall_groups,omitempty"`
	Ports          []Port          `yaml:"ports,omitempty"`
	Routers        []Router        `yaml:"routers,omitempty"`
	MeteringLabels []MeteringLabel `yaml:"metering_labels,omitempty"`
	Logs           []Log           `yaml:"logs,omitempty"`
}

// Node is a machine that runs agents.
type Node struct {
	// Name equals the agents' [DEFAULT] host.
	Name string `yaml:"name"`
	// TunnelAddress is where the node ends tunnels. A node that has no port on a tunnel network needs none.
	TunnelAddress netip.Addr `yaml:"tunnel_address"`
	// FloatingGateways let the node serve the floating IPs that its ports have on distributed routers.
	FloatingGateways []FloatingGateway `yaml:"floating_gateways,omitempty"`
}

// Network is a layer-2 network with one segment.
type Network struct {
	Name            string            `yaml:"name"`
	Type            model.NetworkType `yaml:"type"`
	VNI             model.SegmentID   `yaml:"vni,omitempty"`
	GREKey          model.SegmentID   `yaml:"gre_key,omitempty"`
	PhysicalNetwork string            `yaml:"physical_network,omitempty"`
	VLAN            model.SegmentID   `yaml:"vlan,omitempty"`
	// MTU is zero for the default; see EffectiveMTU.
	MTU     int            `yaml:"mtu,omitempty"`
	Subnets []netip.Prefix `yaml:"subnets,omitempty,flow"`
	DHCP    []DHCP         `yaml:"dhcp,omitempty"`
	// AddressScope holds all the subnets. Routers keep scopes apart.
	AddressScope model.AddressScope `yaml:"address_scope,omitempty"`
}

// Port is a place on a network where a VM may be plugged in.
type Port struct {
	// Name equals the iface-id of the OVS interface.
	Name      string       `yaml:"name"`
	Network   string       `yaml:"network"`
	Node      string       `yaml:"node"`
	MAC       model.MAC    `yaml:"mac"`
	Addresses []netip.Addr `yaml:"addresses,omitempty,flow"`
	// PortSecurity and AdminUp are true when nil.
	PortSecurity   *bool         `yaml:"port_security,omitempty"`
	AdminUp        *bool         `yaml:"admin_up,omitempty"`
	SecurityGroups []string      `yaml:"security_groups,omitempty,flow"`
	FirewallGroup  string        `yaml:"firewall_group,omitempty"`
	AddressPairs   []AddressPair `yaml:"address_pairs,omitempty"`
	QoS            QoS           `yaml:"qos,omitempty"`
	// Subports make the port the parent of a trunk.
	Subports   []Subport        `yaml:"subports,omitempty"`
	LocalIPs   []LocalIP        `yaml:"local_ips,omitempty"`
	TxSteering model.TxSteering `yaml:"tx_steering,omitempty"`
}

// AddressPair is a further source that a port may use.
type AddressPair struct {
	Address Prefix `yaml:"address"`
	// MAC is the port's own when nil.
	MAC *model.MAC `yaml:"mac,omitempty"`
}

// SecurityGroup is a named list of rules.
type SecurityGroup struct {
	Name      string `yaml:"name"`
	Stateless bool   `yaml:"stateless,omitempty"`
	Rules     []Rule `yaml:"rules,omitempty"`
}

// Rule allows one kind of traffic. What it leaves out matches everything, except for Family.
type Rule struct {
	Direction model.Direction `yaml:"direction"`
	// Family, when empty, is IPv6 if the remote prefix or the protocol says so, and IPv4 otherwise.
	Family       Family    `yaml:"family,omitempty"`
	Protocol     Protocol  `yaml:"protocol,omitempty"`
	Ports        PortRange `yaml:"ports,omitempty"`
	ICMPType     *uint8    `yaml:"icmp_type,omitempty"`
	ICMPCode     *uint8    `yaml:"icmp_code,omitempty"`
	RemotePrefix Prefix    `yaml:"remote_prefix,omitempty"`
	RemoteGroup  string    `yaml:"remote_group,omitempty"`
}

// Marshal writes f as YAML that Parse reads back. It does not check f.
func (f *File) Marshal() ([]byte, error) {
	var text bytes.Buffer
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	if err := encoder.Encode(f); err != nil {
		return nil, fmt.Errorf("write the topology: %w", err)
	}
	if err := encoder.Close(); err != nil {
		return nil, fmt.Errorf("write the topology: %w", err)
	}
	return text.Bytes(), nil
}

// Node returns the node of that name, or nil. Like its siblings it points into f, so that callers can edit f.
func (f *File) Node(name string) *Node {
	return find(f.Nodes, func(n Node) bool { return n.Name == name })
}

// Network returns the network of that name, or nil.
func (f *File) Network(name string) *Network {
	return find(f.Networks, func(n Network) bool { return n.Name == name })
}

// SecurityGroup returns the group of that name, or nil.
func (f *File) SecurityGroup(name string) *SecurityGroup {
	return find(f.SecurityGroups, func(g SecurityGroup) bool { return g.Name == name })
}

// Port returns the port of that name, or nil.
func (f *File) Port(name string) *Port {
	return find(f.Ports, func(p Port) bool { return p.Name == name })
}

func find[T any](items []T, match func(T) bool) *T {
	if i := slices.IndexFunc(items, match); i >= 0 {
		return &items[i]
	}
	return nil
}

// Segment returns how the network is carried between nodes.
func (n *Network) Segment() model.Segment {
	return model.Segment{Type: n.Type, PhysicalNetwork: n.PhysicalNetwork, ID: max(n.VNI, n.GREKey, n.VLAN)}
}

// EffectiveMTU returns MTU, or else what fits into a 1500-byte IPv4 underlay.
func (n *Network) EffectiveMTU() int {
	switch {
	case n.MTU != 0:
		return n.MTU
	case n.Type == model.NetworkVXLAN, n.Type == model.NetworkGeneve:
		return 1450
	case n.Type == model.NetworkGRE:
		return 1458
	default:
		return 1500
	}
}

// allowForIPv6Underlay lowers the default MTU of tunnel networks by what an IPv6 header has over an IPv4 one.
func (f *File) allowForIPv6Underlay() {
	if !slices.ContainsFunc(f.Nodes, func(n Node) bool { return n.TunnelAddress.Is6() }) {
		return
	}
	for i, network := range f.Networks {
		if network.MTU == 0 && network.Type.Tunnelled() {
			f.Networks[i].MTU = network.EffectiveMTU() - 20
		}
	}
}

// Subnet returns the subnet that holds addr.
func (n *Network) Subnet(addr netip.Addr) (netip.Prefix, bool) {
	for _, subnet := range n.Subnets {
		if subnet.Contains(addr) {
			return subnet, true
		}
	}
	return netip.Prefix{}, false
}
