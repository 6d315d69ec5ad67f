//go:build e2e

package traffic_test

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

// The servers' group denies port 5900, which their security groups allow, and allows 6000, which those do not.
const portFirewallGroups = `
firewall_groups:
  - name: outbound
    ingress: [&barrier {action: allow, protocol: udp, destination_ports: 7}]
    egress: [*barrier, {action: allow}, {action: allow, family: ipv6}]
  - name: guard
    ingress:
      - *barrier
      - {action: allow, protocol: udp, destination_ports: 5900, enabled: false}
      - {action: deny, protocol: udp, destination_ports: 5900}
      - {action: reject, protocol: udp, destination_ports: 5900, family: ipv6}
      - {action: deny, source: 10.0.0.101}
      - {action: allow, source: 10.0.0.0/24}
      - {action: allow, source: "fd00::/64"}
    egress: [*barrier]
`

func newPortFirewallCloud(t *testing.T) cloud {
	t.Helper()
	text := strings.NewReplacer(
		"[clients, barrier]\n", "[clients, barrier]\n    firewall_group: outbound\n",
		"[servers, barrier]\n", "[servers, barrier]\n    firewall_group: guard\n",
	).Replace(cloudTopology) + portFirewallGroups
	return deployCloud(t, text, lab.Options{Lease: longLease, Config: "[ovs]\novsdb_timeout = 60"})
}

func (c cloud) portFirewalls() {
	c.step("both kinds of group must allow", cloud.bothGroupsDecide)
	c.step("connections are accelerated", func(c cloud) {
		for _, network := range []string{"tcp", "udp"} {
			opens := c.Datapath == model.KernelDatapath
			c.wantFast(c.used(c.open, network, "far", opens), c.used(c.open6, network, "near", opens))
		}
	})
	c.step("a deny rule stops open connections", func(c cloud) {
		c.revocation(func(f *topology.File) {
			group := f.FirewallGroup("guard")
			group.Ingress = slices.Insert(group.Ingress, 1, topology.FirewallRule{Action: model.FirewallDeny})
		})
	})
	c.step("a group that is down lets nothing through", cloud.groupGoesDown)
	c.step("stateless groups still need rules for replies", func(c cloud) {
		c.stateless()
		if port := c.On("node2").AwaitPort("far", admin.PortUp); c.Datapath == model.KernelDatapath {
			c.Must(labtest.Contains(port.Firewall.NotOpening, "stateless"))
		}
	})
}

func TestPortFirewall(t *testing.T) {
	c := newPortFirewallCloud(t)
	c.portFirewalls()
	c.step("the group alone filters a port without port security", func(c cloud) {
		c.Edit(func(f *topology.File) {
			near := f.Port("near")
			near.PortSecurity, near.SecurityGroups, near.AddressPairs = new(false), nil, nil
		})
		w := c.wire("client", "near")
		w.wantPassed(frames{"an allowed datagram": c.udpFrame(identity4(w.from), identity4(w.to), c.FreshPort(), 6000)})
		w.wantDropped(frames{"a denied one": c.udpFrame(identity4(w.from), identity4(w.to), c.FreshPort(), 5900)})
		c.wantFast(c.open("tcp", "near"))
	})
	c.step("the tools name the rule", cloud.firewallRuleIsNamed)
	c.step("a stopped agent shields its ports from a stock agent's first flows", func(c cloud) {
		w := c.wire("client", "near")
		c.Must(c.Here.L2.Stop(c.Deadline()))
		c.Exec("ovs-ofctl", "add-flow", lab.IntegrationBridge, "table=60,priority=105,in_port="+w.from.Device+",actions=resubmit(,64)")
		c.Exec("ovs-appctl", "revalidator/purge")
		w.wantPassed(frames{"an allowed datagram": c.udpFrame(identity4(w.from), identity4(w.to), c.FreshPort(), 5901)})
		w.wantDropped(frames{"a denied one": c.udpFrame(identity4(w.from), identity4(w.to), c.FreshPort(), 5900)})
	})
}

func (c cloud) bothGroupsDecide() {
	for _, server := range servers {
		w := c.wire("client", server)
		paired := identity{w.from.MAC, c.pairAddress(w.from)}
		denied := frames{"a denied source": c.udpFrame(paired, identity4(w.to), c.FreshPort(), 5901)}
		for _, identify := range []func(*lab.VM) identity{identity4, identity6} {
			from, to := identify(w.from), identify(w.to)
			w.wantPassed(frames{"an allowed datagram": c.udpFrame(from, to, c.FreshPort(), 5901), "a SYN": c.synFrame(from, to, 5900)})
			denied[fmt.Sprint("a denied port of ", to.ip)] = c.udpFrame(from, to, c.FreshPort(), 5900)
			denied[fmt.Sprint("a port without a security group's rule, of ", to.ip)] = c.udpFrame(from, to, c.FreshPort(), 6000)
		}
		w.wantDropped(denied)
	}

	// Fragments show no ports, and the rule after the denied port allows all.
	c.Edit(func(f *topology.File) {
		f.SecurityGroup("servers").Rules = []topology.Rule{{Direction: model.Ingress}}
	})
	denied := c.connect("udp", c.endpoint("client", c.FreshPort()), c.endpoint("near", 5900))
	allowed, large := c.open("udp", "near"), make([]byte, 4000)
	for _, conn := range []net.Conn{denied.client, allowed.client} {
		labtest.Value(conn.Write(large))(c)
	}
	c.Must(allowed.receive(allowed.server, large))
	labtest.Value(allowed.server.Write(large))(c)
	c.Must(allowed.receive(allowed.client, large))
	if c.pending(denied.server) != nil {
		c.Error("a fragmented datagram has reached a denied port")
	}
}

func (c cloud) groupGoesDown() {
	f := c.open("udp", "far")
	c.wantFast(f)
	restore := c.Edit(func(f *topology.File) { f.FirewallGroup("outbound").AdminUp = new(false) })
	c.Must(labtest.Equal(c.AwaitPort("client", admin.PortUp).Firewall.Status, model.FirewallDown))
	before := c.dropsOf("client")[model.DropNoRule]
	labtest.Value(f.send(f.client))(c)
	labtest.Value(f.send(f.server))(c)
	c.AwaitThat("the request and the reply are dropped", func() error { return labtest.Equal(c.dropsOf("client")[model.DropNoRule] >= before+2, true) })
	restore()
	c.wantFast(f) // It fails if either has arrived.
}

func (c cloud) firewallRuleIsNamed() {
	trace := func(port string) string {
		output, _ := c.Here.Shunt(c.Deadline(), "trace", "--from", "client", "--to", "10.0.0.2", "--proto", "udp", "--port", port) // A drop is a failure.
		return output
	}
	c.Must(labtest.Contains(trace("5901"),
		"rule outbound-egress-1 of firewall group outbound", "rule guard-ingress-5 of firewall group guard", "allowed by rule servers-1", "delivered"))
	c.Must(labtest.Contains(trace("5900"), "denied by rule guard-ingress-2 of firewall group guard"))
	c.Must(labtest.Contains(trace("6000"), "no ingress rule of its security groups"))
	c.Must(labtest.Matches(c.Exec(labtest.Binary(c), "status"), `near +\S+ +guard +ACTIVE`))
	c.Must(labtest.Contains(c.Exec(labtest.Binary(c), "check", "--diff", "--accelerate", "--config-file", lab.ConfigPath, "--topology", lab.TopologyPath),
		"firewall groups would filter 2 of the ports", "0 to add, 0 to remove, 0 to alter"))

	watch, w := c.Watch(c.Here.Host, "--port", "near"), c.wire("client", "near")
	for port, want := range map[uint16]string{5901: "allowed guard-ingress-5", 5900: "dropped guard-ingress-2", 6000: "dropped "} {
		w.send(c.udpFrame(identity4(w.from), identity4(w.to), c.FreshPort(), port))
		event := watch.Await("a datagram", func(e admin.Event) bool { return e.DestinationPort == port })
		c.Must(labtest.Equal(fmt.Sprintf("%s %s", event.Verdict, event.FirewallRule), want))
	}
}
