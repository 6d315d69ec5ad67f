//go:build e2e

package traffic_test

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"time"

	"shunt/agent/model"
	"shunt/lab"
)

// A site is a generated topology. Its nodes, networks and VMs last; every round has another policy.
//
// The router joins the tunnel network blue, the VLAN network green and the flat network public. The tunnel network twin
// repeats blue's MACs and addresses.
type site struct {
	random *rand.Rand

	ipv6Underlay, l2Population bool
	tunnel                     model.NetworkType
	routerNode                 int
	blueVNI, twinVNI, vlan     int
	blueMTU, greenMTU          int
	vms                        []siteVM

	// limited gives some ports and addresses rate limits that are never reached. Only the kernel datapath keeps those fast.
	limited bool

	round int
	// These VMs have the floating IP and the forwarded port, and one has neither.
	floating, forwarded, masqueraded string
}

type siteVM struct {
	name, network      string
	node, subnet, host int
}

var (
	siteFloatingIP  = netip.MustParseAddr("203.0.113.10")
	siteForwardedIP = netip.MustParseAddr("203.0.113.11")
	siteOutsideIPv6 = netip.MustParsePrefix("2001:db8::1/64")
)

const siteForwardedPort = 2222

func newSite(seed uint64) *site {
	random := rand.New(rand.NewPCG(seed, 0))
	s := &site{
		random: random, ipv6Underlay: seed%2 == 0, l2Population: random.IntN(2) == 0, routerNode: 1 + random.IntN(2),
		blueVNI: 1 + random.IntN(1<<23), twinVNI: 1<<23 + 1 + random.IntN(1<<22), vlan: 1 + random.IntN(4094),
		limited: lab.OfferedDatapath() == model.KernelDatapath,
		blueMTU: 1450, greenMTU: 1500 - random.IntN(2)*random.IntN(200),
		vms: []siteVM{
			{"blue1", "blue", 1, 1, 1}, {"blue2", "blue", 2, 1, 2}, {"blue3", "blue", 1 + random.IntN(2), 1, 3},
			{"twin1", "twin", 1, 1, 1}, {"twin2", "twin", 2, 1, 2},
			{"green1", "green", 1, 2, 1}, {"green2", "green", 2, 2, 2},
		},
	}
	// Even seeds have IPv6, over which GRE is not accelerated.
	s.tunnel = []model.NetworkType{model.NetworkGeneve, model.NetworkVXLAN, model.NetworkVXLAN, model.NetworkGeneve, model.NetworkVXLAN, model.NetworkGRE}[seed%6]
	if s.ipv6Underlay {
		s.blueMTU -= 20
	}
	return s
}

func (s *site) options() lab.Options {
	// With the longest lease, one that a change has failed to end is still there to be seen.
	return lab.Options{
		Accelerate: true, L2Population: s.l2Population, NIC: lab.Tap, Lease: 8 * time.Second, TunnelTypes: []model.NetworkType{s.tunnel},
		Config: "[ovs]\novsdb_timeout = 60",
	}
}

// servicePort is the one that this round's connections are opened to.
func (s *site) servicePort() uint16 { return uint16(5000 + s.round) }

// twinIsUp is false in every other round.
func (s *site) twinIsUp() bool { return s.round%2 == 1 }

// nextRound draws a policy, and returns the topology with it.
func (s *site) nextRound() string {
	s.round++
	routed := []string{"blue1", "blue2", "blue3", "green1", "green2"}
	for previous := s.floating; s.floating == previous; {
		s.random.Shuffle(len(routed), func(i, j int) { routed[i], routed[j] = routed[j], routed[i] })
		s.floating, s.forwarded, s.masqueraded = routed[0], routed[1], routed[2]
	}
	underlay := "10.91.0."
	if s.ipv6Underlay {
		underlay = "fd91::"
	}
	idKey := "vni"
	if s.tunnel == model.NetworkGRE {
		idKey = "gre_key"
	}
	var groups, ports strings.Builder
	for _, vm := range s.vms {
		fmt.Fprintf(&groups, "  - {name: %s, rules: [%s]}\n", vm.name, strings.Join(slices.Concat(s.rules("ingress"), s.rules("egress")), ", "))
		fmt.Fprintf(&ports, "  - {name: %s, network: %s, node: node%d, mac: 'fa:16:3e:00:0%d:0%d', addresses: [10.%[4]d.0.%[5]d, 'fd00:%[4]d::%[5]d'], %[6]s}\n",
			vm.name, vm.network, vm.node, vm.subnet, vm.host, s.portPolicy(vm))
	}
	target := func(name string) string {
		vm := s.vm(name)
		return fmt.Sprintf("fixed_ip: 10.%d.0.%d", vm.subnet, vm.host)
	}
	addressLimits := "{}"
	if s.limited {
		addressLimits = "{ingress: {kbps: 1000000}, egress: {kbps: 1000000}}"
	}
	forwarding := fmt.Sprintf("external_ports: %d, internal_ports: %d, %s", siteForwardedPort, s.servicePort(), target(s.forwarded))
	return fmt.Sprintf(`
nodes: [{name: node1, tunnel_address: '%[1]s1'}, {name: node2, tunnel_address: '%[1]s2'}]
networks:
  - {name: blue, type: %[14]s, %[15]s: %[2]d, mtu: %[3]d, subnets: [10.1.0.0/24, 'fd00:1::/64']}
  - {name: twin, type: %[14]s, %[15]s: %[4]d, mtu: %[3]d}
  - {name: green, type: vlan, physical_network: external, vlan: %[5]d, mtu: %[6]d, subnets: [10.2.0.0/24, 'fd00:2::/64']}
  - {name: public, type: flat, physical_network: external, subnets: [203.0.113.0/24, '2001:db8::/64']}
security_groups:
%[7]sports:
%[8]srouters:
  - name: r1
    node: node%[9]d
    interfaces:
      - {network: blue, addresses: [10.1.0.254, 'fd00:1::fe']}
      - {network: green, addresses: [10.2.0.254, 'fd00:2::fe']}
    gateway: {network: public, addresses: [203.0.113.2, '2001:db8::2'], next_hops: [203.0.113.1, '2001:db8::1'], rate_limits: %[16]s}
    floating_ips:
      - {address: %[10]s, %[11]s, rate_limits: %[16]s}
      - {address: %[12]s, port_forwardings: [{protocol: tcp, %[13]s}, {protocol: udp, %[13]s}]}
`, underlay, s.blueVNI, s.blueMTU, s.twinVNI, s.vlan, s.greenMTU, &groups, &ports, s.routerNode,
		siteFloatingIP, target(s.floating), siteForwardedIP, forwarding, s.tunnel, idKey, addressLimits)
}

// rules allow this round's connections, and mostly those of earlier rounds too. Replies depend on conntrack.
func (s *site) rules(direction string) (rules []string) {
	for _, family := range []string{"ipv4", "ipv6"} {
		for _, protocol := range []string{"tcp", "udp"} {
			first := uint16(5000)
			if s.random.IntN(4) == 0 {
				first = s.servicePort()
			}
			rules = append(rules, fmt.Sprintf("{direction: %s, family: %s, protocol: %s, ports: %d-9999}", direction, family, protocol, first))
		}
	}
	return rules
}

func (s *site) portPolicy(vm siteVM) string {
	policy := "security_groups: [" + vm.name + "]"
	if s.random.IntN(3) == 0 {
		policy = "port_security: false"
	}
	var qos []string
	if s.limited && vm.host == 1 {
		qos = append(qos, "egress: {kbps: 1000000}", "ingress: {kpps: 1000}")
	}
	// An agent has the QoS extension only if its first topology needs it.
	if s.random.IntN(4) == 0 || s.round == 1 && vm.network == "twin" {
		qos = append(qos, fmt.Sprint("dscp: ", s.random.IntN(64)))
	}
	policy += ", qos: {" + strings.Join(qos, ", ") + "}"
	if vm.name == "twin2" && !s.twinIsUp() {
		policy += ", admin_up: false"
	}
	return policy
}

// vm knows the outside too, which is on no node.
func (s *site) vm(name string) siteVM {
	if i := slices.IndexFunc(s.vms, func(vm siteVM) bool { return vm.name == name }); i >= 0 {
		return s.vms[i]
	}
	return siteVM{name: name, network: "public"}
}

// An itinerary says who opens a connection to whom.
type itinerary struct {
	kind, client, server string
	ipv6, tcp            bool
	clientPort           uint16
	// via, if set, is dialled in the place of the server's own address and port.
	via netip.AddrPort
}

func (i itinerary) isTranslated() bool { return i.kind == "SNAT" || i.kind == "port forwarding" }

// itineraries returns this round's connections: one over each kind of path, in each version of IP that it has.
func (s *site) itineraries() (all []itinerary) {
	tcp := false
	add := func(kind, client, server string, ipv6 bool, via netip.AddrPort) {
		// Of two that follow each other, one is TCP.
		if tcp = !tcp; len(all)%2 == 0 {
			tcp = s.random.IntN(2) == 0
		}
		all = append(all, itinerary{kind, client, server, ipv6, tcp, uint16(20000 + 1000*len(all) + s.round), via})
	}
	between := func(kind string, ends ...string) {
		for _, ipv6 := range []bool{false, true} {
			first := s.random.IntN(2)
			add(kind, ends[first], ends[1-first], ipv6, netip.AddrPort{})
		}
	}
	between(string(s.tunnel), "blue1", "blue2")
	between("switched", "blue3", fmt.Sprint("blue", s.vm("blue3").node))
	between("VLAN", "green1", "green2")
	between("routed", fmt.Sprint("blue", 1+s.random.IntN(3)), fmt.Sprint("green", 1+s.random.IntN(2)))
	add("floating IP", "outside", s.floating, false, netip.AddrPortFrom(siteFloatingIP, s.servicePort()))
	add("floating IP", s.floating, "outside", false, netip.AddrPort{})
	add("SNAT", s.masqueraded, "outside", false, netip.AddrPort{})
	add("port forwarding", "outside", s.forwarded, false, netip.AddrPortFrom(siteForwardedIP, siteForwardedPort))
	add("gateway", s.masqueraded, "outside", true, netip.AddrPort{})
	if s.twinIsUp() {
		twin := all[s.random.IntN(2)]
		twin.client, twin.server = strings.Replace(twin.client, "blue", "twin", 1), strings.Replace(twin.server, "blue", "twin", 1)
		all = append(all, twin)
	}
	return all
}
