//go:build e2e && stock

package neutron

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/netip"

	"github.com/gophercloud/gophercloud/v2/openstack/networking/v2/ports"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

// dice make every choice of the parity test, so that a seed gives the same cloud and the same probes each time.
type dice struct{ *rand.Rand }

func (d dice) oneIn(n int) bool { return d.IntN(n) == 0 }

func pick[T any](d dice, choices ...T) T { return choices[d.IntN(len(choices))] }

var ipFamilies = []model.Family{model.IPv4, model.IPv6}

// A tenant is a dual-stack network with its guests.
type tenant struct {
	*network
	subnets map[model.Family]netip.Prefix
	guests  []*guest
}

// block returns the addresses of a subnet whose last byte is host, but for its lowest bits.
func (t *tenant) block(family model.Family, host, freeBits int) netip.Prefix {
	bytes := t.subnets[family].Addr().AsSlice()
	bytes[len(bytes)-1] = byte(host)
	address, _ := netip.AddrFromSlice(bytes)
	return netip.PrefixFrom(address, address.BitLen()-freeBits).Masked()
}

// filtering is what stands between a guest and its network.
type filtering string

const (
	statefulGroups  filtering = "stateful"
	statelessGroups filtering = "stateless"
	noGroups        filtering = "without groups"
	noPortSecurity  filtering = "without port security"
	// trusted is one of Neutron's own ports.
	trusted filtering = "trusted"
	// The guests of these two groups may use any address. The first group admits itself, and the second everyone.
	clusterGroup filtering = "in the cluster"
	openGroup    filtering = "beside the cluster"
)

func (f filtering) secured() bool { return f != noPortSecurity && f != trusted }

// addressing says how a guest's port comes by its addresses.
type addressing string

const (
	dualStack    addressing = "dual-stack"
	twoAddresses addressing = "two addresses"
	ipv4Only     addressing = "IPv4 only"
	// These have, as address pairs, the addresses that they lack.
	ipv6Only    addressing = "IPv6 only"
	noAddresses addressing = "no fixed address"
)

// A guest is a VM without a network stack: it sends and receives only what the test crafts.
type guest struct {
	*vm
	tenant     *tenant
	node       *node
	filtering  filtering
	addressing addressing
	mac        model.MAC
	// host is the last byte of its addresses.
	host  int
	pairs map[model.Family]model.AddressPair
	port  *ports.Port
}

func (g *guest) String() string {
	return fmt.Sprintf("%s (%s, %s, on %s)", g.id, g.filtering, g.addressing, g.node.Name)
}

// The rules choose among these, and the probes aim at them and just beside them.
var (
	parityPortRanges = []model.PortRange{
		{Min: 22, Max: 22}, {Min: 443, Max: 443}, {Min: 1, Max: 1023}, {Min: 1000, Max: 1999}, {Min: 1500, Max: 2501},
		{Min: 8000, Max: 8191}, {Min: 60001, Max: 65535},
	}
	parityICMPTypes = map[model.Family][]uint8{model.IPv4: {8, 8, 13, 0, 3}, model.IPv6: {128, 128, 129, 1}}
	// parityProtocols are GRE, ESP, VRRP, IP in IP and one for experiments.
	parityProtocols = []uint8{47, 50, 112, 4, 253}
)

// The last bytes of addresses. Each guest has a block of 16 for its address pairs.
const (
	firstHost   = 10
	secondHosts = 40
	unusedHost  = 99
	firstPair   = 128
)

// A parityCloud is what the seed has made through the API.
type parityCloud struct {
	site
	dice
	firewall      model.Firewall
	nodes         []*node
	tenants       []*tenant
	groups        map[filtering][]string
	addressGroups []string
	conversations int
}

func (c *parityCloud) generate() {
	c.Helper()
	// Two tenants have the same addresses.
	for _, t := range []struct {
		provider fields
		number   int
	}{
		{fields{"provider:network_type": "vxlan"}, 1},
		{fields{"provider:network_type": "vxlan"}, 1},
		{fields{"provider:network_type": "vlan", "provider:physical_network": "external"}, 2},
		{fields{"provider:network_type": "vxlan"}, 3},
		{fields{"provider:network_type": "vxlan"}, 4},
	} {
		c.addTenant(t.provider, t.number)
	}
	c.addAddressGroups()
	c.addGroups()
	c.addClusterGroups()
	for _, n := range c.nodes {
		c.awaitAlive(n, stockL2)
	}
	// Neighbours in these lists are on different nodes.
	for i, filterings := range [][]filtering{
		{statefulGroups, statefulGroups, statefulGroups, statefulGroups, statelessGroups, statelessGroups, noPortSecurity, noGroups},
		{statefulGroups, statefulGroups, statefulGroups, noPortSecurity, statelessGroups},
		{statefulGroups, statefulGroups, noPortSecurity, statefulGroups, statelessGroups},
	} {
		for _, f := range filterings {
			c.addGuest(i, f, dualStack)
		}
	}
	for _, f := range []filtering{clusterGroup, clusterGroup, clusterGroup, openGroup, openGroup} {
		c.addGuest(3, f, dualStack)
	}
	for _, a := range []addressing{twoAddresses, ipv4Only, ipv6Only, noAddresses} {
		c.addGuest(4, statefulGroups, a)
	}
	c.addGuest(4, trusted, dualStack)
	for _, g := range c.guests() {
		g.vm = c.plug(g.node, g.tenant.network, g.port, func(spec *lab.VMSpec) { spec.Addresses, spec.Gateways = nil, nil })
		c.Must(g.Sysctl("net/ipv6/conf/all/disable_ipv6", "1"))
		// l2population can miss a peer if a network's first ports come up on two nodes together.
		if firstOnItsNode := g.host < firstHost+len(c.nodes); firstOnItsNode {
			c.awaitPortStatus(g.vm, "ACTIVE")
		}
	}
	for _, g := range c.guests() {
		c.awaitPortStatus(g.vm, "ACTIVE")
	}
}

func (c *parityCloud) guests() (all []*guest) {
	for _, t := range c.tenants {
		all = append(all, t.guests...)
	}
	return all
}

// made is the part of the API's reply to a POST that the test needs.
type made struct {
	ID    string
	Rules []struct{ ID string } `json:"security_group_rules"`
}

func (c *parityCloud) post(path, resource string, attributes fields) made {
	c.Helper()
	var reply map[string]made
	c.request(http.MethodPost, path, fields{resource: attributes}, &reply)
	return reply[resource]
}

func (c *parityCloud) addTenant(provider fields, number int) {
	c.Helper()
	t := &tenant{subnets: map[model.Family]netip.Prefix{
		model.IPv4: netip.MustParsePrefix(fmt.Sprintf("10.%d.0.0/24", number)),
		model.IPv6: netip.MustParsePrefix(fmt.Sprintf("fd00:%d::/64", number)),
	}}
	t.network = &network{id: c.post("networks", "network", provider).ID, prefix: t.subnets[model.IPv4]}
	for _, family := range ipFamilies {
		c.post("subnets", "subnet", fields{"network_id": t.id, "cidr": t.subnets[family], "ip_version": int(family), "enable_dhcp": false})
	}
	c.tenants = append(c.tenants, t)
}

// somePrefix holds some guests, or some of their address pairs.
func (c *parityCloud) somePrefix(family model.Family) netip.Prefix {
	t := pick(c.dice, c.tenants...)
	if c.oneIn(5) {
		return t.block(family, firstPair, pick(c.dice, 5, 6, 7))
	}
	return t.block(family, firstHost+c.IntN(6), pick(c.dice, 0, 1, 2, 3, 8))
}

func (c *parityCloud) addAddressGroups() {
	c.Helper()
	for range 2 {
		var addresses []netip.Prefix
		for _, family := range ipFamilies {
			addresses = append(addresses, c.somePrefix(family), c.somePrefix(family))
		}
		// The stock hybrid firewall takes any address group for every address. Only such a group can be compared.
		if c.firewall == model.HybridFirewall {
			addresses = []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")}
		}
		c.addressGroups = append(c.addressGroups, c.post("address-groups", "address_group", fields{"addresses": addresses}).ID)
	}
}

func (c *parityCloud) addGroups() {
	c.Helper()
	const stateful, stateless, rulesEach = 6, 3, 14
	c.groups = map[filtering][]string{}
	var all []string
	for i := range stateful + stateless {
		kind := statefulGroups
		if i >= stateful {
			kind = statelessGroups
		}
		group := c.post("security-groups", "security_group", fields{"name": "parity", "stateful": kind == statefulGroups})
		// A new group lets everything out.
		if i%2 == 1 {
			for _, rule := range group.Rules {
				c.request(http.MethodDelete, "security-group-rules/"+rule.ID, nil, nil)
			}
		}
		c.groups[kind], all = append(c.groups[kind], group.ID), append(all, group.ID)
	}
	for i, group := range all {
		var rules []fields
		for seen := map[string]bool{}; len(rules) < rulesEach; {
			direction := "ingress"
			if i%2 == 1 && c.oneIn(2) {
				direction = "egress"
			}
			rule := c.someRule(all)
			rule["direction"], rule["security_group_id"] = direction, group
			if key := fmt.Sprint(rule); !seen[key] {
				seen[key], rules = true, append(rules, rule)
			}
		}
		c.request(http.MethodPost, "security-group-rules", fields{"security_group_rules": rules}, nil)
	}
}

// addClusterGroups makes groups that no other rule names: an egress rule for a member with any address means something
// else to the stock agent.
func (c *parityCloud) addClusterGroups() {
	c.Helper()
	for _, kind := range []filtering{clusterGroup, openGroup} {
		id := c.post("security-groups", "security_group", fields{"name": "parity"}).ID
		c.groups[kind] = []string{id}
		var rules []fields
		for _, family := range ipFamilies {
			for _, rule := range []fields{{"protocol": "udp", "port_range_min": 1000, "port_range_max": 8191}, {"protocol": "6"}, {"protocol": "icmp"}} {
				rule["security_group_id"], rule["direction"], rule["ethertype"] = id, "ingress", fmt.Sprintf("IPv%d", family)
				if kind == clusterGroup {
					rule["remote_group_id"] = id
				}
				rules = append(rules, rule)
			}
		}
		c.request(http.MethodPost, "security-group-rules", fields{"security_group_rules": rules}, nil)
	}
}

func (c *parityCloud) someRule(groups []string) fields {
	family := pick(c.dice, ipFamilies...)
	rule := fields{"ethertype": fmt.Sprintf("IPv%d", family)}
	const anyProtocol, otherProtocol = "any", "other"
	protocol := pick(c.dice, "tcp", "tcp", "tcp", "udp", "udp", "udp", "sctp", "icmp", "icmp", otherProtocol, anyProtocol)
	switch protocol {
	case anyProtocol:
	case otherProtocol:
		rule["protocol"] = fmt.Sprint(pick(c.dice, parityProtocols...))
	case "icmp":
		rule["protocol"] = protocol
		if !c.oneIn(3) {
			rule["port_range_min"] = pick(c.dice, parityICMPTypes[family]...)
			if c.oneIn(2) {
				rule["port_range_max"] = c.IntN(2)
			}
		}
	default:
		rule["protocol"] = protocol
		if !c.oneIn(3) {
			ports := pick(c.dice, parityPortRanges...)
			rule["port_range_min"], rule["port_range_max"] = ports.Min, ports.Max
		}
	}
	switch remote := c.IntN(6); {
	case remote < 2:
		rule["remote_group_id"] = pick(c.dice, groups...)
	case remote == 2:
		rule["remote_address_group_id"] = pick(c.dice, c.addressGroups...)
	case remote == 3 || protocol == anyProtocol:
		rule["remote_ip_prefix"] = c.somePrefix(family)
	}
	return rule
}

// standInForAnyIPv6 becomes ::/0 in the database. From 2026.2 on the API refuses that pair, which upgraded clouds still have.
const standInForAnyIPv6 = "::/1"

func (c *parityCloud) addGuest(tenant int, f filtering, a addressing) {
	c.Helper()
	t := c.tenants[tenant]
	i := len(t.guests)
	// The lab's external switch remembers the MACs of earlier clouds, so each cloud needs its own.
	cloud := c.nodes[0].ManagementIP.As4()[3]
	g := &guest{
		tenant: t, node: c.nodes[i%len(c.nodes)], filtering: f, addressing: a, host: firstHost + i,
		mac: model.MAC{0xfa, 0x16, cloud, 0, byte(tenant), byte(i)}, pairs: map[model.Family]model.AddressPair{},
	}
	groups := []string{}
	if choices := c.groups[f]; len(choices) > 0 {
		for _, index := range c.Perm(len(choices))[:min(2, len(choices))] {
			groups = append(groups, choices[index])
		}
	}
	addresses, pairs := []fields{}, []fields{}
	for _, family := range ipFamilies {
		switch own := t.block(family, g.host, 0); {
		case a == ipv4Only && family == model.IPv6:
			continue
		case a == noAddresses, a == ipv6Only && family == model.IPv4:
			pairs = append(pairs, fields{"ip_address": own})
		case a == twoAddresses:
			addresses = append(addresses, fields{"ip_address": own.Addr()}, fields{"ip_address": t.block(family, g.host+secondHosts, 0).Addr()})
		default:
			addresses = append(addresses, fields{"ip_address": own.Addr()})
		}
		anyAddress := f == clusterGroup || f == openGroup
		if !f.secured() || !anyAddress && c.oneIn(3) {
			continue
		}
		pair := model.AddressPair{MAC: g.mac, Prefix: t.block(family, firstPair+16*i, pick(c.dice, 0, 4))}
		if c.oneIn(2) {
			pair.MAC[3] = 1
		}
		if anyAddress {
			pair.Prefix = netip.PrefixFrom(pair.Prefix.Addr(), 0).Masked()
		}
		g.pairs[family] = pair
		if anyAddress && family == model.IPv6 {
			pair.Prefix = netip.MustParsePrefix(standInForAnyIPv6)
		}
		pairs = append(pairs, fields{"mac_address": pair.MAC.String(), "ip_address": pair.Prefix})
	}
	owner := "compute:nova"
	if f == trusted {
		owner = "network:probe"
	}
	var reply struct{ Port *ports.Port }
	c.request(http.MethodPost, "ports", fields{"port": fields{
		"network_id": t.id, "device_owner": owner, "device_id": "vm", "binding:host_id": g.node.Name,
		"mac_address": g.mac.String(), "fixed_ips": addresses, "allowed_address_pairs": pairs,
		"security_groups": groups, "port_security_enabled": f.secured(),
	}}, &reply)
	labtest.Value(c.controller.SQL(c.Context(), "update allowedaddresspairs set ip_address = '::/0' where ip_address = '"+standInForAnyIPv6+"'"))(c)
	g.port, t.guests = reply.Port, append(t.guests, g)
}
