package topology

import (
	"fmt"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// HA puts a router, or the SNAT namespace of a distributed one, on several nodes, of which one at a time is primary.
type HA struct {
	// Nodes are in the order of their priority.
	Nodes []string `yaml:"nodes,flow"`
	// Network carries VRRP. It has no subnets, and HA routers may share it.
	Network string `yaml:"network"`
	// VRID is derived from the router's name when zero.
	VRID uint8 `yaml:"vrid,omitempty"`
}

const (
	maxHANodes = 32
	// firstPriority is that of the first node. Each further one has one less.
	firstPriority = 50
)

// vrrpSubnet is the one that Neutron gives its HA networks.
var vrrpSubnet = netip.MustParsePrefix("169.254.192.0/18")

func (r *Router) vrid() uint8 {
	if r.HA.VRID != 0 {
		return r.HA.VRID
	}
	return 1 + digest(r.Name)[0]%255
}

// vrrp returns nil for a node that has no part in the router's VRRP.
func (f *File) vrrp(r *Router, node string) *model.VRRP {
	if r.HA == nil || !slices.Contains(r.HA.Nodes, node) {
		return nil
	}
	rank := uint8(slices.Index(r.HA.Nodes, node))
	address := vrrpSubnet.Addr().As4()
	address[2], address[3] = address[2]+rank, r.vrid()
	port := f.routerPort(leg{names: []string{r.Name, r.HA.Network, "ha", node}, network: r.HA.Network})
	port.Addresses = []netip.Prefix{netip.PrefixFrom(netip.AddrFrom4(address), vrrpSubnet.Bits())}
	port.Subnets = []model.Subnet{{Prefix: vrrpSubnet}}
	return &model.VRRP{Port: port, Wired: true, ID: r.vrid(), Priority: firstPriority - rank}
}

func (r *routerChecker) ha(ha *HA, at path) {
	if len(ha.Nodes) == 0 || len(ha.Nodes) > maxHANodes {
		r.add(at.key("nodes"), "needs from 1 to %d entries", maxHANodes)
	}
	for i, name := range ha.Nodes {
		r.centralNode(name, at.key("nodes").index(i))
	}
	network := r.join(ha.Network, at.key("network"))
	switch {
	case network == nil:
		return
	case len(network.Subnets) > 0:
		r.add(at.key("network"), "%s has subnets; give VRRP a network of its own, which needs none", network.Name)
	case network.Type == model.NetworkLocal:
		r.add(at.key("network"), "%s is local, so the nodes would not hear each other, and all become primary", network.Name)
	}
	vrid := claim{"VRID on " + network.Name, fmt.Sprint(r.router.vrid())}
	_, given := r.lines[at.key("vrid")]
	switch first, taken := r.claims[vrid]; {
	case given && ha.VRID == 0:
		r.add(at.key("vrid"), "must be from 1 to 255")
	case taken:
		r.add(at.key("vrid"), "the router on line %d has %d too; give one that is free on network %s", r.line(first), r.router.vrid(), network.Name)
	default:
		r.claims[vrid] = r.at
	}
}
