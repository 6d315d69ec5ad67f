//go:build e2e

package traffic_test

import (
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

// otherOwnersRules are on each node before its agent starts. The policy drops whatever the agent does not accept.
var otherOwnersRules = []string{
	"-N OTHERS",
	"-A OTHERS -p tcp -m tcp --dport 1 -j DROP",
	"-A FORWARD -j OTHERS",
	"-P FORWARD DROP",
}

func TestHybridFirewall(t *testing.T) {
	// The servers are one on each node, so every step tries both ways of matching a remote group.
	c := newCloud(t, bystanderPorts, lab.Options{
		Firewall: model.HybridFirewall, L2Population: true, Lease: longLease,
		NodeConfig: map[string]string{"node2": "[securitygroup]\nenable_ipset = false"},
		BeforeAgents: func(cluster *lab.Cluster) error {
			c := cloud{labtest.Adopt(t, cluster)}
			for _, member := range c.Members {
				c.Must(member.Sysctl("net/bridge/bridge-nf-call-iptables", "0"))
				c.Must(member.Sysctl("net/bridge/bridge-nf-call-ip6tables", "0"))
				// An entry that waits for a bypassed ACK dies in seconds, unless the agent sees to it.
				c.Must(member.Sysctl("net/netfilter/nf_conntrack_tcp_timeout_unacknowledged", "12"))
				c.Must(member.Sysctl("net/netfilter/nf_conntrack_tcp_timeout_max_retrans", "12"))
				for _, rule := range otherOwnersRules {
					c.Command(member.Namespace, strings.Fields("iptables "+rule)...)
				}
			}
			return nil
		},
	})
	c.step("rules", cloud.rules)
	c.step("any protocol", cloud.anyProtocol)
	c.step("the node's own NAT rules catch no guest", cloud.nodeNAT)
	c.step("only replies pass without a rule", cloud.stateful)
	c.step("stateless groups need a rule for replies", cloud.stateless)
	c.step("spoofing", cloud.spoofing)
	c.step("a lease serves only its own port", cloud.borrowedLease)
	c.step("deleting a rule stops open connections", func(c cloud) {
		c.revocation(func(f *topology.File) { f.SecurityGroup("servers").Rules = nil })
	})
	c.step("deleting an egress rule stops them too", func(c cloud) {
		c.revocation(func(f *topology.File) { f.SecurityGroup("clients").Rules = nil })
	})
	c.step("so does leaving a remote group", cloud.memberLeaves)
	c.step("fragmented answers", cloud.fragmentedAnswers)
	c.step("fragments under stateless rules", cloud.statelessFragments)
	c.step("members that may use any address", cloud.membersByMAC)
	c.step("connections in transit are revoked by direction", cloud.transit)
	c.step("a directly plugged port is filtered", cloud.directPlug)
	c.step("the stock agent's chains revive no connection", cloud.hybridRollback)
	c.step("a server that may call out cannot revive a revoked connection", func(c cloud) {
		c.Edit(func(f *topology.File) {
			f.Port("near").SecurityGroups = []string{"servers", "clients", "barrier"}
			f.Port("far").SecurityGroups = []string{"servers", "clients", "barrier"}
		})
		c.revocation(func(f *topology.File) { f.SecurityGroup("servers").Rules = nil })
	})
	c.step("idle and reused connections resume from either end", cloud.idleConnections)
	c.step("a new tap is accelerated too", func(c cloud) {
		c.Must(c.VM("near").Reboot())
		c.wantFast(c.open("tcp", "near"), c.open("udp", "near"))
	})
	c.step("a port comes and goes alone", cloud.hybridPortComesAndGoes)
	c.step("a restart loses nothing, and sweeps what another agent has left", cloud.hybridRestart)
	c.step("drift is repaired", cloud.hybridDrift)
	c.step("other owners' rules are as they were", func(c cloud) {
		for _, member := range c.Members {
			rules := c.Command(member.Namespace, "iptables", "-S")
			for _, rule := range otherOwnersRules {
				if strings.Count(rules, rule+"\n") != 1 {
					c.Errorf("%s does not have %q once:\n%s", member.Name, rule, rules)
				}
			}
		}
	})
}

// anyProtocol also has the agent read back a rule for every protocol, each of which iptables-save may spell by name.
func (c cloud) anyProtocol() {
	const allowed, refused = 253, 254
	w := c.wire("client", "near")
	probe := func(protocol layers.IPProtocol) frames {
		payload := gopacket.Payload(fmt.Sprintf("%32d", c.FreshPort()))
		return frames{
			fmt.Sprint("IPv4 protocol ", int(protocol)): c.ipFrame(identity4(w.from), identity4(w.to), protocol, payload),
			fmt.Sprint("IPv6 protocol ", int(protocol)): c.ipFrame(identity6(w.from), identity6(w.to), protocol, payload),
		}
	}
	allow := func(first, last int) {
		c.Edit(func(f *topology.File) {
			group := f.SecurityGroup("servers")
			group.Rules = nil
			for number := first; number <= last; number++ {
				if model.Protocol(number) == model.ICMPv6 {
					continue
				}
				for _, family := range []topology.Family{topology.IPv4, topology.IPv6} {
					group.Rules = append(group.Rules, topology.Rule{Direction: model.Ingress, Family: family, Protocol: topology.Protocol(number)})
				}
			}
		})
	}
	allow(refused, refused)
	w.wantPassed(probe(refused))
	allow(2, allowed)
	w.wantPassed(probe(allowed))
	w.wantDropped(probe(refused))
	c.wantFirewallSettled()
}

func (c cloud) nodeNAT() {
	rule := strings.Fields("PREROUTING -t nat -p udp --dport 5000:5999 -j DNAT --to-destination :9")
	for _, member := range c.Members {
		c.Command(member.Namespace, append([]string{"iptables", "-A"}, rule...)...)
		defer c.Command(member.Namespace, append([]string{"iptables", "-D"}, rule...)...)
	}
	for _, server := range servers {
		c.Must(c.open("udp", server).exchange(1))
	}
}

// wantFirewallSettled checks that a new agent would change no rule and no ipset.
func (c cloud) wantFirewallSettled() {
	c.Helper()
	for _, member := range c.Members {
		output, err := member.Shunt(c.Deadline(), "check", "--diff", "--config-file", lab.ConfigPath, "--topology", lab.TopologyPath)
		c.Must(err)
		if !strings.Contains(output, " to add, ") || regexp.MustCompile(`(?m)^(ipset|ip6?tables)$`).MatchString(output) {
			c.Errorf("the firewall of %s is not as the agent wants it:\n%s", member.Name, output)
		}
	}
}

// firewallOf returns a node's rules without counters, and its ipsets' members.
func (c cloud) firewallOf(member *lab.Member) string {
	c.Helper()
	return c.Command(member.Namespace, "sh", "-ec",
		"for p in iptables ip6tables; do $p -t raw -S; $p -t nat -S; $p -S; done; ipset save | grep -v ^create | sort")
}

func (c cloud) trustClients() {
	c.Edit(func(f *topology.File) {
		f.SecurityGroup("servers").Rules = []topology.Rule{
			{Direction: model.Ingress, RemoteGroup: "clients"},
			{Direction: model.Ingress, RemoteGroup: "clients", Family: topology.IPv6},
		}
	})
}

func (c cloud) hybridPortComesAndGoes() {
	node := c.Member("node1")
	// A rule that is written again starts to count from zero.
	counted := func() string {
		return c.Command(node.Namespace, "sh", "-ec", `iptables-save -c | grep -v '^\[0:0\]' | grep -o ' -A .*near.*'`)
	}
	c.Must(c.open("udp", "near").exchange(1))
	rules, counting := c.firewallOf(node), counted()

	remove := c.Edit(func(f *topology.File) {
		guest := *f.Port("other")
		guest.Name, guest.MAC, guest.Addresses = "guest", model.MAC{0xfa, 0x16, 0x3e, 0, 0, 6}, []netip.Addr{netip.MustParseAddr("10.0.0.6")}
		f.Ports = append(f.Ports, guest)
	})
	c.Must(c.connect("udp", c.endpoint("guest", c.FreshPort()), c.endpoint("far", c.FreshPort())).exchange(1))
	zone := regexp.MustCompile(`tapguest -j CT --zone (\d+)`).FindStringSubmatch(c.firewallOf(node))
	if zone == nil {
		c.Fatalf("the port has no zone:\n%s", c.firewallOf(node))
	}
	connections := func() string { return c.Command(node.Namespace, "conntrack", "-L", "--zone", zone[1]) }
	if connections() == "" {
		c.Fatal("the port's zone is empty")
	}

	c.Must(c.Unplug(c.Deadline(), "guest"))
	remove()
	c.Await(func() error {
		if now := c.firewallOf(node); now != rules {
			return fmt.Errorf("the firewall was\n%s\nand is\n%s", rules, now)
		}
		if left := connections(); left != "" {
			return fmt.Errorf("the port's connections are left:\n%s", left)
		}
		return nil
	})
	now := counted()
	for rule := range strings.Lines(counting) {
		if !strings.Contains(now, rule) {
			c.Errorf("another port's rule was written again: %s", rule)
		}
	}
}

func (c cloud) hybridRestart() {
	c.trustClients()
	node := c.Member("node1")
	before := c.firewallOf(node)
	c.during(c.openAll(), func() {
		c.killAgents()
		// The stock agent comments its rules, and leaves behind those of ports that went while it was stopped.
		c.Command(node.Namespace, "sh", "-ec", `
			iptables-save | sed -E '/^-A neutron-openvswi-/s/ -j / -m comment --comment "Of the last agent." -j /' | iptables-restore
			iptables -N neutron-openvswi-igone
			ipset create NIPv4gone hash:net
			ipset add NIPv4gone 10.0.0.9
			iptables -A neutron-openvswi-igone -m set --match-set NIPv4gone src -j RETURN
			iptables -I neutron-openvswi-sg-chain -m physdev --physdev-out tapgone --physdev-is-bridged -j neutron-openvswi-igone
			iptables -t raw -A neutron-openvswi-PREROUTING -m physdev --physdev-in tapgone -j CT --zone 5000
			ipset create -exist NIPv4clients hash:net family inet`)
		c.startAgents()
	})
	if after := c.firewallOf(node); after != before {
		c.Errorf("the firewall was\n%s\nand is\n%s", before, after)
	}
}

func (c cloud) hybridDrift() {
	c.trustClients()
	node, w := c.Member("node1"), c.wire("bare", "near")
	probe := func() frames {
		return frames{"a stranger's datagram": c.udpFrame(identity4(w.from), identity4(w.to), c.FreshPort(), c.FreshPort())}
	}
	before, opened := c.firewallOf(node), probe()
	// A stopped agent cannot repair anything before the probe has been through.
	c.Must(node.L2.Process.Signal(syscall.SIGSTOP))
	c.Command(node.Namespace, "sh", "-ec", `
		ipset add NIPv4clients 10.0.0.5
		seq 0 2047 | awk '{print "add NIPv4clients 10.9." int($1/256) "." $1%256}' | ipset restore
		ipset flush NIPv6clients
		iptables -I neutron-openvswi-iother -j RETURN
		ip6tables -F
		ip6tables -X`)
	w.wantPassed(opened)
	c.Must(node.Sysctl("net/bridge/bridge-nf-call-iptables", "0"))
	c.Must(node.L2.Process.Signal(syscall.SIGCONT))
	c.Await(func() error {
		if now := c.firewallOf(node); now != before {
			return fmt.Errorf("the firewall was\n%s\nand is\n%s", before, now)
		}
		return nil
	})
	c.Must(c.Sync(c.Deadline()))
	w.wantDropped(opened)
	w.wantDropped(probe())
}
