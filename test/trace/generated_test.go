//go:build e2e

package trace

import (
	"cmp"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

var firstSeed = flag.Uint64("trace.seed", 1, "the seed of the first generated cloud")

// cloud is a generated topology: two networks behind a router, on two nodes.
type cloud struct {
	*rand.Rand
	guests     []guest
	routerNode string
	text       string
}

type guest struct {
	name, node string
	network    int
	// paired is zero unless an address pair covers it. The guest also has spoofed, which its port does not.
	ipv4, ipv6, paired, spoofed netip.Addr
}

func address(format string, args ...any) netip.Addr {
	return netip.MustParseAddr(fmt.Sprintf(format, args...))
}

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

var (
	outsider               = guest{name: "outside", ipv4: lab.OutsideAddress.Addr()}
	forwarder, gateway     = address("203.0.113.20"), address("203.0.113.2")
	floatingOf             = map[int]netip.Addr{0: address("203.0.113.10"), 1: address("203.0.113.11")}
	generatedPorts         = []int{80, 81, 95}
	generatedRuleProtocols = []string{"", "protocol: tcp, ", "protocol: tcp, ports: 80, ", "protocol: udp, ports: 81-99, ", "protocol: udp, ", "protocol: icmp, ", "protocol: 112, "}
)

func generate(seed uint64) *cloud {
	c := &cloud{Rand: rand.New(rand.NewPCG(seed, 0))}
	add := func(format string, args ...any) { c.text += fmt.Sprintf(format, args...) + "\n" }
	add("nodes: [{name: node1, tunnel_address: 10.91.0.1}, {name: node2, tunnel_address: 10.91.0.2}]\nnetworks:")
	for n := 1; n <= 2; n++ {
		add(`  - {name: net%d, type: vxlan, vni: 10%[1]d, subnets: [10.%[1]d.0.0/24, "fd00:%[1]d::/64"]}`, n)
	}
	add("  - {name: public, type: flat, physical_network: external, subnets: [203.0.113.0/24]}\nsecurity_groups:")
	for g := range 4 {
		add("  - name: g%d\n    stateless: %t\n    rules:", g, g == 3)
		for _, direction := range []string{"egress", "egress", "ingress", "ingress"} {
			for _, family := range []string{"ipv4", "ipv6"} {
				prefix := map[string]string{"ipv4": "10.%d.0.0/24", "ipv6": `"fd00:%d::/64"`}[family]
				remote := pick(c.Rand, "", "", "", fmt.Sprintf("remote_group: g%d, ", c.IntN(4)), "remote_prefix: "+fmt.Sprintf(prefix, 1+c.IntN(2))+", ")
				add("      - {%s%sdirection: %s, family: %s}", pick(c.Rand, "", pick(c.Rand, generatedRuleProtocols...), pick(c.Rand, generatedRuleProtocols...)), remote, direction, family)
			}
		}
	}
	add("ports:")
	for i := range 8 {
		// Each network has ports on both nodes.
		n := 1 + i%2
		g := guest{
			name: fmt.Sprint("vm", i), node: fmt.Sprint("node", 1+i/2%2), network: n,
			ipv4: address("10.%d.0.%d", n, 10+i), ipv6: address("fd00:%d::%d", n, 10+i), spoofed: address("10.%d.0.%d", n, 100+i),
		}
		security := "security_groups: " + pick(c.Rand, "[g0]", "[g1]", "[g2]", "[g0, g1]", "[g1, g2]", "[g3]")
		switch c.IntN(8) {
		case 0:
			security = "port_security: false"
		case 1, 2, 3:
			g.paired = address("10.%d.0.%d", n, 129+8*i)
			security += fmt.Sprintf(", address_pairs: [{address: %s}]", netip.PrefixFrom(g.paired, pick(c.Rand, 29, 32)).Masked())
		}
		add(`  - {name: %s, node: %s, network: net%d, mac: "fa:16:3e:00:00:1%d", addresses: [%s, "%s"], %s}`, g.name, g.node, n, i, g.ipv4, g.ipv6, security)
		c.guests = append(c.guests, g)
	}
	c.routerNode = pick(c.Rand, "node1", "node2")
	add(`routers:
  - name: edge
    node: %s
    interfaces: [{network: net1, addresses: [10.1.0.1, "fd00:1::1"]}, {network: net2, addresses: [10.2.0.1, "fd00:2::1"]}]
    gateway: {network: public, addresses: [%s]}
    floating_ips:
      - {address: %s, fixed_ip: %s}
      - {address: %s, fixed_ip: %s}
      - {address: %s, port_forwardings: [{protocol: tcp, external_ports: 81, fixed_ip: %s, internal_ports: 80}, {protocol: udp, external_ports: 95, fixed_ip: %s}]}`,
		c.routerNode, gateway, floatingOf[0], c.guests[0].ipv4, floatingOf[1], c.guests[1].ipv4, forwarder, c.guests[2].ipv4, c.guests[3].ipv4)
	return c
}

// probe returns a packet that meets no other's conntrack entry.
func (c *cloud) probe(number int) (from guest, p packet) {
	i := c.IntN(len(c.guests))
	j := (i + 1 + c.IntN(len(c.guests)-1)) % len(c.guests)
	from, to := c.guests[i], c.guests[j]
	p = packet{Protocol: pick(c.Rand, "tcp", "udp", "icmp"), Source: from.ipv4}
	switch c.IntN(12) {
	case 0, 1:
		p.Source, p.Destination = from.ipv6, to.ipv6
	case 2, 3:
		from, p.Source, p.Destination = outsider, outsider.ipv4, pick(c.Rand, floatingOf[0], floatingOf[1], forwarder, forwarder, gateway)
		from.node = c.routerNode
	case 4:
		p.Destination = pick(c.Rand, outsider.ipv4, forwarder, floatingOf[(i+1)%2])
		if p.Destination == forwarder && (i == 2 || i == 3) {
			p.Destination = outsider.ipv4 // The guest could not tell its own packet from the answer.
		}
	case 5:
		p.Destination = address("10.%d.0.%d", to.network, 50+c.IntN(10))
	case 6:
		p.Protocol, p.Destination = pick(c.Rand, "udp", "vrrp"), pick(c.Rand, address("224.0.0.1"), address("255.255.255.255"))
	case 7, 8:
		// Without ports, conntrack would take a packet in the other direction for a reply.
		from, to = c.guests[min(i, j)], c.guests[max(i, j)]
		p = packet{Protocol: pick(c.Rand, "vrrp", "253"), Source: from.ipv4, Destination: to.ipv4}
	default:
		p.Source = cmp.Or(pick(c.Rand, from.paired, from.paired, from.paired, from.spoofed), from.ipv4)
		p.Destination = cmp.Or(pick(c.Rand, to.paired, to.ipv4), to.ipv4)
	}
	if p.Protocol == "tcp" || p.Protocol == "udp" {
		p.SourcePort, p.DestinationPort = uint16(20000+number), uint16(pick(c.Rand, generatedPorts...))
	}
	return from, p
}

// predict follows a packet from node to node by the commands that trace prints, and returns who should get it.
func (c *tracer) predict(t *testing.T, from guest, p packet) (receivers []string, told []result) {
	args := []string{"--from", p.Source.String(), "--to", p.Destination.String(), "--proto", p.Protocol}
	if p.Source == from.spoofed {
		args = append(args, "--from", from.name, "--source", p.Source.String())
	}
	if p.SourcePort != 0 {
		args = append(args, "--source-port", fmt.Sprint(p.SourcePort), "--port", fmt.Sprint(p.DestinationPort))
	}
	for node := c.Member(from.node); node != nil && len(told) < 4; {
		r := traceOn(t, node, args...)
		told, node = append(told, r), nil
		for _, step := range r.Steps {
			switch {
			case strings.HasPrefix(step.Detail, "delivered to port"):
				receivers = append(receivers, step.Port)
			case strings.HasPrefix(step.Detail, "delivered to router") && p.Protocol != "icmp":
				receivers = append(receivers, "the router, where nothing listens")
			case step.Stage == "physical":
				receivers = append(receivers, outsider.name)
			}
		}
		if r.Verdict == "unknown" || r.Verdict == "forwarded" && r.Next.Command == "" {
			t.Errorf("%+v: the trace ends in the open: %+v", p, r)
		}
		for _, peer := range c.Members {
			if slices.Contains(r.Next.Peers, peer.LocalIP) {
				node, args = peer, strings.Fields(r.Next.Command)[2:]
			}
		}
	}
	// No later trace may have to find out that an address is nobody's.
	if last := told[len(told)-1]; strings.Contains(last.Steps[len(last.Steps)-1].Detail, "is the packet's next hop") {
		t.Errorf("%+v is said to be forwarded to nobody: %+v", p, told)
	}
	return receivers, told
}

func TestVerdictsInAGeneratedCloud(t *testing.T) { testGeneratedCloud(t, *firstSeed, 60) }

// testGeneratedCloud compares who gets each packet with what the traces have said before it was sent. The seed's lowest
// bits choose acceleration, l2population and the firewall.
func testGeneratedCloud(t *testing.T, seed uint64, probes int) {
	generated := generate(seed)
	options := lab.Options{Accelerate: seed&1 != 0, L2Population: seed&2 != 0}
	if seed&4 != 0 {
		options.Firewall = model.HybridFirewall
	}
	cluster := labtest.NewCluster(t, generated.text, options)
	c := &tracer{cluster.Cluster, nil, map[string]*lab.Namespace{outsider.name: cluster.Outside}, map[string]*inbox{}}
	for _, g := range generated.guests {
		ns := cluster.At(g.name)
		c.hosts[g.name] = ns
		// A spoofed packet must not spoil the guest's ARP cache for the others.
		cluster.Must(ns.Sysctl("net/ipv4/conf/all/arp_announce", "2"))
		for _, extra := range []netip.Addr{g.spoofed, g.paired} {
			if extra.IsValid() {
				cluster.Must(ns.AddAddress(lab.GuestNIC, netip.PrefixFrom(extra, 24)))
			}
		}
	}
	for name, ns := range c.hosts {
		c.inboxes[name] = newInbox(t, ns)
	}

	type sent struct {
		packet
		from      string
		marks     []token
		receivers []string
		told      []result
	}
	var all []*sent
	delivered := 0
	for number := range probes {
		from, p := generated.probe(number)
		s := &sent{packet: p, from: from.name}
		s.receivers, s.told = c.predict(t, from, p)
		s.marks, all, delivered = append(s.marks, send(t, c.hosts[s.from], p)), append(all, s), delivered+min(len(s.receivers), 1)
	}
	t.Logf("%d of %d packets are to be delivered", delivered, probes)
	if delivered < probes/6 || delivered > probes*5/6 {
		t.Errorf("that tests too little of one kind:\n%s", generated.text)
	}
	// By now all neighbours are known, and the packets that are awaited follow the others on the same ways.
	for _, s := range all {
		s.marks = append(s.marks, send(t, c.hosts[s.from], s.packet))
	}
	for _, s := range all {
		for _, receiver := range s.receivers {
			if c.inboxes[receiver] == nil || !t.Run(fmt.Sprint(s.packet, " to ", receiver), func(t *testing.T) { c.inboxes[receiver].deliver(t, c.hosts[s.from], s.packet) }) {
				t.Fatalf("%+v does not reach %s, but trace says %+v\n%s", s.packet, receiver, s.told, generated.text)
			}
		}
	}
	for _, s := range all {
		for name, in := range c.inboxes {
			arrived := slices.ContainsFunc(s.marks, func(mark token) bool { _, found := in.find(s.Protocol, mark); return found })
			if arrived && name != s.from && !slices.Contains(s.receivers, name) {
				t.Errorf("%+v reaches %s, but trace says %+v\n%s", s.packet, name, s.told, generated.text)
			}
		}
	}
}
