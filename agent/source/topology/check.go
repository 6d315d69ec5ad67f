package topology

import (
	"net/netip"
	"regexp"
	"slices"
	"strconv"

	"shunt/agent/model"
)

// A name reaches OVSDB, logs, file names and command lines, and must mean nothing special in any of them.
var validName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$`)

const (
	minMTU     = 68
	minIPv6MTU = 1280
	maxMTU     = 65535
	// maxSubnets is for one network, whose subnets are compared pair by pair.
	maxSubnets = 256
)

// A checker holds what the entries checked so far have claimed.
type checker struct {
	*report
	release  model.Release
	nodes    map[string]*Node
	networks map[string]*Network
	groups   map[string]*SecurityGroup
	ports    map[string]*Port
	// underlay is the latest tunnel address.
	underlay netip.Addr
	// claims gives the first user of each value that must be unique.
	claims map[claim]path
	// comparisons adds up those of the routers.
	comparisons int
}

// A claim is a value that may be used once within its scope.
type claim struct{ scope, value string }

func (f *File) check(report *report) {
	c := checker{
		report: report, nodes: map[string]*Node{}, networks: map[string]*Network{}, groups: map[string]*SecurityGroup{},
		ports: map[string]*Port{}, claims: map[claim]path{}, release: f.Release,
	}
	if _, given := c.lines["version"]; given && f.Version != Version {
		c.add("version", "this build of Shunt reads version %d, not %d", Version, f.Version)
	}
	if len(f.Nodes) == 0 {
		c.add("nodes", "needs at least one entry")
	}
	for i := range f.Nodes {
		c.node(&f.Nodes[i], path("nodes").index(i))
	}
	for i := range f.Networks {
		c.network(&f.Networks[i], path("networks").index(i))
	}
	for i := range f.SecurityGroups {
		c.declare("security group", f.SecurityGroups[i].Name, path("security_groups").index(i))
		c.groups[f.SecurityGroups[i].Name] = &f.SecurityGroups[i]
	}
	for i, group := range f.SecurityGroups {
		for j, rule := range group.Rules {
			c.rule(rule, path("security_groups").index(i).key("rules").index(j))
		}
	}
	for i := range f.Ports {
		c.port(&f.Ports[i], path("ports").index(i))
	}
	for i := range f.Ports {
		c.subports(&f.Ports[i], path("ports").index(i).key("subports"))
	}
	for i := range f.Routers {
		c.router(&f.Routers[i], path("routers").index(i))
	}
	c.firewallGroups(f)
	c.logs(f)
	c.distributedRouting(f)
	c.meteringLabels(f)
}

// claim reports a value that has been used in scope before.
func (c *checker) claim(scope, value string, at path) {
	if first, taken := c.claims[claim{scope, value}]; taken {
		c.add(at, "%s is already used on line %d", value, c.line(first))
		return
	}
	c.claims[claim{scope, value}] = at
}

// declare checks the name of the entry at, which is unique among those of its kind.
func (c *checker) declare(kind, name string, at path) {
	if c.name(name, at.key("name")) {
		c.claim(kind, name, at.key("name"))
	}
}

func (c *checker) name(name string, at path) bool {
	switch {
	case c.full():
	case name == "":
		c.add(at, "is missing")
	case !validName.MatchString(name):
		c.add(at, "%q is not a name: use up to 128 letters, digits, '.', '_' and '-', starting with a letter or digit", name)
	default:
		return true
	}
	return false
}

// refer returns the entry that name refers to. If there is none it reports that, and returns nil.
func refer[T any](c *checker, entries map[string]*T, section, name string, at path) *T {
	entry := entries[name]
	if c.name(name, at) && entry == nil {
		c.add(at, "%s has no entry called %q", section, name)
	}
	return entry
}

func (c *checker) node(node *Node, at path) {
	c.declare("node", node.Name, at)
	c.nodes[node.Name] = node
	switch address, at := node.TunnelAddress, at.key("tunnel_address"); {
	case !address.IsValid():
	case c.underlay.IsValid() && c.underlay.Is4() != address.Is4():
		c.add(at, "no tunnel leads from %s to %s; give every node an address of one IP version", address, c.underlay)
	case c.unicast(address, at):
		c.underlay = address
		c.claim("tunnel address", address.String(), at)
	}
}

func (c *checker) unicast(address netip.Addr, at path) bool {
	ok := address.IsGlobalUnicast() || address.IsLinkLocalUnicast()
	if !ok {
		c.add(at, "%s is not a unicast address that an interface can have", address)
	}
	return ok
}

func (c *checker) network(network *Network, at path) {
	c.declare("network", network.Name, at)
	c.networks[network.Name] = network
	c.segment(network, at)
	if len(network.Subnets) > maxSubnets {
		c.add(at.key("subnets"), "has more than %d entries", maxSubnets)
		network.Subnets = nil
	}
	lowestMTU := minMTU
	for i, subnet := range network.Subnets {
		if j := slices.IndexFunc(network.Subnets[:i], subnet.Overlaps); j >= 0 {
			c.add(at.key("subnets").index(i), "%s overlaps %s", subnet, network.Subnets[j])
		}
		if subnet.Addr().Is6() {
			lowestMTU = minIPv6MTU
		}
	}
	c.dhcp(network, at.key("dhcp"))
	if mtu := network.EffectiveMTU(); mtu < lowestMTU || mtu > maxMTU {
		c.add(at.key("mtu"), "must be from %d to %d", lowestMTU, maxMTU)
	}
}

func (c *checker) segment(network *Network, at path) {
	var keys []string
	switch network.Type {
	case model.NetworkLocal:
	case model.NetworkFlat:
		keys = []string{"physical_network"}
		if c.name(network.PhysicalNetwork, at.key("physical_network")) {
			c.claim("segment", "the untagged segment of "+network.PhysicalNetwork, at.key("physical_network"))
		}
	case model.NetworkVLAN:
		keys = []string{"physical_network", "vlan"}
		c.name(network.PhysicalNetwork, at.key("physical_network"))
		c.segmentID("VLAN on "+network.PhysicalNetwork, network.Type, network.VLAN, at.key("vlan"))
	case model.NetworkVXLAN, model.NetworkGeneve:
		keys = []string{"vni"}
		c.segmentID(string(network.Type), network.Type, network.VNI, at.key("vni"))
	case model.NetworkGRE:
		keys = []string{"gre_key"}
		c.segmentID(string(network.Type), network.Type, network.GREKey, at.key("gre_key"))
	default:
		c.add(at.key("type"), "must be vxlan, gre, geneve, vlan, flat or local")
		return
	}
	for _, key := range []string{"vni", "gre_key", "physical_network", "vlan"} {
		if _, given := c.lines[at.key(key)]; given && !slices.Contains(keys, key) {
			c.add(at.key(key), "does not apply to a %s network", network.Type)
		}
	}
}

func (c *checker) segmentID(scope string, kind model.NetworkType, id model.SegmentID, at path) {
	if _, highest := kind.IDRange(); id < 1 || id > highest {
		c.add(at, "must be given, from 1 to %d", highest)
		return
	}
	c.claim(scope, strconv.Itoa(int(id)), at)
}

func (c *checker) rule(rule Rule, at path) {
	if rule.Direction != model.Ingress && rule.Direction != model.Egress {
		c.add(at.key("direction"), "must be ingress or egress")
	}
	if rule.Protocol == ICMPv6 && rule.family() != model.IPv6 {
		c.add(at.key("protocol"), "icmpv6 does not fit an IPv4 rule")
	}
	if rule.Ports != (PortRange{}) && rule.Protocol != TCP && rule.Protocol != UDP && rule.Protocol != SCTP {
		c.add(at.key("ports"), "needs protocol tcp, udp or sctp")
	}
	if rule.ICMPType != nil && rule.Protocol != ICMP && rule.Protocol != ICMPv6 {
		c.add(at.key("icmp_type"), "needs protocol icmp or icmpv6")
	}
	if rule.ICMPCode != nil && rule.ICMPType == nil {
		c.add(at.key("icmp_code"), "needs icmp_type")
	}
	if rule.RemotePrefix.IsValid() && model.FamilyOf(rule.RemotePrefix.Addr()) != rule.family() {
		c.add(at.key("remote_prefix"), "%s does not fit an IPv%d rule", rule.RemotePrefix, rule.family())
	}
	if rule.RemoteGroup != "" {
		refer(c, c.groups, "security_groups", rule.RemoteGroup, at.key("remote_group"))
		if rule.RemotePrefix.IsValid() {
			c.add(at.key("remote_group"), "cannot be combined with remote_prefix; write two rules")
		}
	}
}

func (c *checker) port(port *Port, at path) {
	c.declare("port", port.Name, at)
	c.ports[port.Name] = port
	c.qos(port.QoS, at.key("qos"))
	if network := c.attachment(port.Network, port.Node, at); network != nil {
		c.portMAC(network, port.MAC, at.key("mac"))
		for i, address := range port.Addresses {
			c.portAddress(network, address, at.key("addresses").index(i))
		}
	}
	c.portGroups(port, at.key("security_groups"))
	c.localIPs(port, at.key("local_ips"))
	c.txSteering(port.TxSteering, at.key("tx_steering"))
	for i, pair := range port.AddressPairs {
		at := at.key("address_pairs").index(i)
		if !pair.Address.IsValid() {
			c.add(at.key("address"), "is missing")
		}
		if pair.MAC != nil {
			c.unicastMAC(*pair.MAC, at.key("mac"))
		}
	}
	if !isTrue(port.PortSecurity) && len(port.SecurityGroups)+len(port.AddressPairs) > 0 {
		c.add(at.key("port_security"), "is off, so security_groups and address_pairs would have no effect; remove them")
	}
}

func (c *checker) txSteering(steering model.TxSteering, at path) {
	switch {
	case steering == "":
	case !steering.Valid():
		c.add(at, "must be hash or thread")
	case c.release < model.Release2023_2:
		c.add(at, "needs a release of %s or later", model.Release2023_2)
	}
}

// attachment checks that the entry at can join a network on a node, and returns the network if it exists.
func (c *checker) attachment(networkName, nodeName string, at path) *Network {
	network := refer(c, c.networks, "networks", networkName, at.key("network"))
	node := refer(c, c.nodes, "nodes", nodeName, at.key("node"))
	if network != nil && node != nil && network.Type.Tunnelled() && !node.TunnelAddress.IsValid() {
		c.add(at.key("node"), "%s needs a tunnel_address to join the %s network %s", node.Name, network.Type, network.Name)
	}
	return network
}

func (c *checker) portMAC(network *Network, mac model.MAC, at path) {
	if c.unicastMAC(mac, at) {
		c.claim("MAC on "+network.Name, mac.String(), at)
	}
}

func (c *checker) unicastMAC(mac model.MAC, at path) bool {
	ok := mac != model.MAC{} && !mac.IsMulticast()
	if !ok {
		c.add(at, "must be given, as a unicast address such as fa:16:3e:00:00:01")
	}
	return ok
}

func (c *checker) portAddress(network *Network, address netip.Addr, at path) {
	if !c.unicast(address, at) {
		return
	}
	if _, ok := network.Subnet(address); !ok && len(network.Subnets) > 0 {
		c.add(at, "%s is in no subnet of network %s", address, network.Name)
	}
	c.claim("address on "+network.Name, address.String(), at)
}

func (c *checker) portGroups(port *Port, at path) {
	var first *SecurityGroup
	for i, name := range port.SecurityGroups {
		switch group := refer(c, c.groups, "security_groups", name, at.index(i)); {
		case group == nil:
		case first == nil:
			first = group
		case group.Stateless != first.Stateless:
			c.add(at.index(i), "a port's groups must be all stateful or all stateless, but %s and %s differ", first.Name, name)
		}
	}
}
