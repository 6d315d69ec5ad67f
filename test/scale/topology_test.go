//go:build e2e

package scale

import (
	"fmt"
	"net/netip"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
)

const (
	localNode = "local"

	tunnelPeers   = 500
	remoteMembers = 5000
	// Every peer has one member on each of the networks.
	tenantNetworks = remoteMembers / tunnelPeers
)

var localIP = netip.MustParseAddr("10.91.0.1")

// address returns the nth address, from zero, after the first of 10.second.0.0/16.
func address(second, n int) netip.Addr {
	return netip.AddrFrom4([4]byte{10, byte(second), byte((n + 1) >> 8), byte(n + 1)})
}

func tenantNetwork(n int) topology.Network {
	return topology.Network{
		Name: fmt.Sprint("net", n), Type: model.NetworkVXLAN, VNI: model.SegmentID(1 + n),
		Subnets: []netip.Prefix{netip.PrefixFrom(address(100+n, 0), 16).Masked()},
	}
}

// addPort spreads ports evenly over the networks.
func addPort(file *topology.File, node, group string) {
	n := len(file.Ports)
	file.Ports = append(file.Ports, topology.Port{
		Name: fmt.Sprint("port", n), Node: node, Network: file.Networks[n%tenantNetworks].Name,
		MAC:       model.MAC{0xfa, 0x16, 0x3e, 0, byte(n >> 8), byte(n)},
		Addresses: []netip.Addr{address(100+n%tenantNetworks, n/tenantNetworks)}, SecurityGroups: []string{group},
	})
}

// switchTopology has the local ports first. They have ten rules each, of which four name the remote group.
func switchTopology(localPorts int) *topology.File {
	rules := []topology.Rule{{Direction: model.Egress}, {Direction: model.Egress, Family: topology.IPv6}}
	for i := range uint16(8) {
		rule := topology.Rule{
			Direction: model.Ingress, Protocol: topology.Protocol(model.TCP), Ports: topology.PortRange{Min: 8000 + i, Max: 8000 + i},
		}
		if i%2 == 0 {
			rule.RemoteGroup = "clients"
		} else {
			rule.RemotePrefix.Prefix = netip.PrefixFrom(address(int(i), 0), 16).Masked()
		}
		rules = append(rules, rule)
	}
	file := &topology.File{
		Nodes:          []topology.Node{{Name: localNode, TunnelAddress: localIP}},
		SecurityGroups: []topology.SecurityGroup{{Name: "servers", Rules: rules}, {Name: "clients"}},
	}
	for n := range tenantNetworks {
		file.Networks = append(file.Networks, tenantNetwork(n))
	}
	for range localPorts {
		addPort(file, localNode, "servers")
	}
	for n := range tunnelPeers {
		peer := topology.Node{Name: fmt.Sprint("peer", n), TunnelAddress: address(92, n)}
		file.Nodes = append(file.Nodes, peer)
		for range tenantNetworks {
			addPort(file, peer.Name, "clients")
		}
	}
	return file
}

// routingTopology gives each router a gateway and an interface on a network of its own.
func routingTopology(routers int) *topology.File {
	file := &topology.File{
		Nodes: []topology.Node{{Name: localNode, TunnelAddress: localIP}},
		Networks: []topology.Network{{
			Name: "public", Type: model.NetworkFlat, PhysicalNetwork: "external", Subnets: []netip.Prefix{lab.OutsideAddress.Masked()},
		}},
	}
	external := lab.OutsideAddress.Addr()
	for n := range routers {
		external = external.Next()
		file.Routers = append(file.Routers, topology.Router{Name: fmt.Sprint("router", n), Node: localNode, Gateway: &topology.Gateway{
			Network: "public", Addresses: []netip.Addr{external}, NextHops: []netip.Addr{lab.OutsideAddress.Addr()},
		}})
		addInterface(file, &file.Routers[n])
	}
	return file
}

func addInterface(file *topology.File, router *topology.Router) {
	n := len(file.Networks)
	network, gateway := tenantNetwork(n), address(100, n<<8)
	network.Subnets = []netip.Prefix{netip.PrefixFrom(gateway, 24).Masked()}
	file.Networks = append(file.Networks, network)
	router.Interfaces = append(router.Interfaces, topology.Interface{Network: network.Name, Addresses: []netip.Addr{gateway}})
}
