package topology

import (
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// FloatingGateway is a node's own port on an external network. All its distributed routers share it.
type FloatingGateway struct {
	Network string `yaml:"network"`
	// MAC is derived from the names of node and network when nil.
	MAC       *model.MAC   `yaml:"mac,omitempty"`
	Addresses []netip.Addr `yaml:"addresses,flow"`
}

func (n *Node) floatingLeg(g FloatingGateway) leg {
	return leg{names: []string{n.Name, g.Network, "floating"}, network: g.Network, mac: g.MAC, addresses: g.Addresses}
}

// agentGateway returns nil if the node does not reach the network of the router's gateway.
func (f *File) agentGateway(r *Router, name string) *model.Gateway {
	if !r.Distributed || r.Gateway == nil {
		return nil
	}
	node := f.Node(name)
	written := find(node.FloatingGateways, func(g FloatingGateway) bool { return g.Network == r.Gateway.Network })
	if written == nil {
		return nil
	}
	return f.externalPort(node.floatingLeg(*written), r.Gateway.NextHops)
}

func (r *Router) hasSNATPorts() bool { return r.Distributed && r.Gateway != nil }

func (r *Router) snatLeg(i Interface, network *Network) leg {
	l := leg{names: []string{r.Name, i.Network, "snat"}, network: i.Network, addresses: i.SNATAddresses, adminUp: i.AdminUp}
	if len(l.addresses) > 0 {
		return l
	}
	for _, own := range i.Addresses {
		subnet, ok := network.Subnet(own)
		if !ok || slices.ContainsFunc(l.addresses, subnet.Contains) {
			continue
		}
		address := lastAddress(subnet).Prev()
		for slices.Contains(i.Addresses, address) {
			address = address.Prev()
		}
		l.addresses = append(l.addresses, address)
	}
	return l
}

func lastAddress(subnet netip.Prefix) netip.Addr {
	bytes := subnet.Addr().AsSlice()
	for bit := subnet.Bits(); bit < 8*len(bytes); bit++ {
		bytes[bit/8] |= 0x80 >> (bit % 8)
	}
	address, _ := netip.AddrFromSlice(bytes)
	return address
}

// neighbours returns the addresses that VMs have in the subnets of a router's interface. Where several ports may use
// one, its owner comes first, and then the first port with it as an address pair.
func (f *File) neighbours(own *model.RouterPort) []model.Neighbour {
	var fixed, paired []model.Neighbour
	for _, port := range f.Ports {
		if port.Network != string(own.Network) {
			continue
		}
		for i, source := range port.toModel(model.Segment{}).Sources() {
			switch neighbour := (model.Neighbour{Address: source.Prefix.Addr(), MAC: source.MAC}); {
			case i < len(port.Addresses):
				fixed = append(fixed, neighbour)
			case source.Prefix.IsSingleIP():
				paired = append(paired, neighbour)
			}
		}
	}
	all := slices.DeleteFunc(append(fixed, paired...), func(n model.Neighbour) bool {
		return !slices.ContainsFunc(own.Subnets, func(s model.Subnet) bool { return s.Prefix.Contains(n.Address) })
	})
	slices.SortStableFunc(all, func(a, b model.Neighbour) int { return a.Address.Compare(b.Address) })
	return slices.CompactFunc(all, func(a, b model.Neighbour) bool { return a.Address == b.Address })
}

// placeFloatingIP says how a node serves a floating IP of a distributed router, if it does.
func (f *File) placeFloatingIP(r *Router, fixedIP netip.Addr, node string) (placement model.Placement, served bool) {
	if network := f.networkOf(r, fixedIP); network != nil {
		port := find(f.Ports, func(p Port) bool { return p.Network == network.Name && slices.Contains(p.Addresses, fixedIP) })
		if port != nil && f.agentGateway(r, port.Node) != nil {
			return model.PlacedLocally, port.Node == node
		}
	}
	return model.PlacedCentrally, slices.Contains(r.centralNodes(), node)
}

// snatPort checks the leg that a distributed router's SNAT namespace has beside one of its interfaces.
func (r *routerChecker) snatPort(port Interface, network *Network, at path) {
	if !r.router.hasSNATPorts() {
		if len(port.SNATAddresses) > 0 {
			r.add(at, "apply only to a distributed router with a gateway")
		}
		return
	}
	l := r.router.snatLeg(port, network)
	r.portMAC(network, l.effectiveMAC(), at)
	r.own = append(r.own, l.addresses...)
	for i, address := range l.addresses {
		subnet, ok := network.Subnet(address)
		_, taken := r.claims[claim{"address on " + network.Name, address.String()}]
		switch {
		case len(port.SNATAddresses) == 0 && (taken || !ok || address == subnet.Addr()):
			r.add(at, "must be given, because the default, %s, is not free", address)
		case ok && !slices.ContainsFunc(port.Addresses, subnet.Contains):
			r.add(at.index(i), "%s is in no subnet of the interface's addresses", address)
		default:
			r.subnetAddress(network, address, at.index(i))
		}
	}
	for _, own := range port.Addresses {
		if subnet, ok := network.Subnet(own); ok && len(port.SNATAddresses) > 0 && !slices.ContainsFunc(l.addresses, subnet.Contains) {
			r.add(at, "need an address in %s", subnet)
		}
	}
}

// distributedRouting checks what the distributed routers of a node share.
func (c *checker) distributedRouting(f *File) {
	for i := range f.Nodes {
		node := &f.Nodes[i]
		for j, gateway := range node.FloatingGateways {
			at := path("nodes").index(i).key("floating_gateways").index(j)
			if network := refer(c, c.networks, "networks", gateway.Network, at.key("network")); network != nil {
				c.reaches(node, network, at.key("network"))
				c.claim("floating gateway of "+node.Name, "network "+network.Name, at.key("network"))
				c.legAddresses(node.floatingLeg(gateway), network, at)
			}
		}
	}
	first := map[string]*Router{}
	for i := range f.Routers {
		r, at := &f.Routers[i], path("routers").index(i)
		if !r.hasSNATPorts() || c.full() {
			continue
		}
		c.claim("device", "the device name "+model.RouterID(r.Name).ToFloatingDevice()+", made from the start of this name,", at.key("name"))
		hops := func(r *Router) []netip.Addr {
			return slices.SortedFunc(slices.Values(r.Gateway.NextHops), netip.Addr.Compare)
		}
		if other := first[r.Gateway.Network]; other == nil {
			first[r.Gateway.Network] = r
		} else if !slices.Equal(hops(r), hops(other)) {
			c.add(at.key("gateway").key("next_hops"), "must equal those of %s, because distributed routers share their way out", other.Name)
		}
	}
}
