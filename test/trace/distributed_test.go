//go:build e2e

package trace

import (
	_ "embed"
	"fmt"
	"strings"
	"testing"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

//go:embed testdata/distributed.yaml
var distributedTopology string

const routedOnce = "router router "

var distributedJourneys = []journey{
	{"remote group", "client", "near", "--from client --to 10.1.0.12 --port 3306", tcpOut + groupIn, "port near", true},
	{"port range", "client", "near", "--from client --to 10.1.0.12 --proto udp --port 4050", udpOut + udpIn, "port near", true},
	{"to a trunk", "client", "parent", "--from client --to 10.1.0.13 --proto udp --port 4000", udpOut + "ingress destination", "port parent", true},
	{"from a trunk", "parent", "near", "--from parent --to 10.1.0.12 --proto udp --port 4001", "egress " + udpIn, "port near", true},
	{"GRE", "gre1", "gre2", "--from gre1 --to 10.4.0.12 --proto udp --port 4000", anyOut + "tunnel|" + udpIn, "port gre2", false},
	{"Geneve", "geneve1", "geneve2", "--from geneve1 --to 10.5.0.12 --proto udp --port 4000", anyOut + "tunnel|" + udpIn, "port geneve2", true},
	{"east-west", "client", "routed", "--from client --to 10.2.0.11 --proto udp --port 4002", udpOut + routedOnce + udpIn, "port routed", true},
	{"east-west across nodes", "client", "far", "--from client --to 10.2.0.12 --proto udp --port 4003", udpOut + routedOnce + "tunnel|" + udpIn, "port far", true},
	{"to a floating IP", "outside", "near", "--from 203.0.113.1 --to 203.0.113.12 --proto udp --port 4004", routedOnce + "router nat router " + udpIn, "port near", true},
	{"from a floating IP", "near", "outside", "--from near --to 203.0.113.1 --proto udp --port 53", anyOut + routedOnce + "nat " + routedOnce + "physical", "physical network external", true},
	{"central SNAT", "client", "outside", "--from client --to 203.0.113.1 --proto udp --port 53", udpOut + routedOnce + "tunnel|" + routedOnce + "nat physical", "physical network external", true},
}

func TestTraceThroughLinuxBridgesTrunksAndDistributedRouters(t *testing.T) {
	cluster := labtest.Deploy(t, distributedTopology, lab.Options{
		Accelerate: true, L2Population: true, Firewall: model.HybridFirewall,
		TunnelTypes: []model.NetworkType{model.NetworkVXLAN, model.NetworkGRE, model.NetworkGeneve},
		Config:      "[DEFAULT]\nagent_mode = dvr_snat\nha_vrrp_advert_int = 1\n[agent]\nenable_distributed_routing = true",
	})
	c := &tracer{cluster, cluster.Member("node1"), map[string]*lab.Namespace{"outside": cluster.Outside}, map[string]*inbox{}}
	for _, port := range c.Topology.Ports {
		if vm := c.VM(port.Name); vm != nil {
			c.hosts[port.Name] = vm.Namespace
		}
	}
	for name, ns := range c.hosts {
		c.inboxes[name] = newInbox(t, ns)
	}
	labtest.For(t).Await(func() error { return c.AwaitFastPath(t.Context(), true) })
	for _, j := range distributedJourneys {
		t.Run(j.name, func(t *testing.T) { c.testAllowed(t, j) })
	}
	t.Run("subport", func(t *testing.T) {
		c.expect(t, "delivered", "port child", "--from routed --to 10.2.0.13 --port 443")
		c.expect(t, "dropped", "port child: no ingress rule", "--from routed --to 10.2.0.13 --port 444")
	})
	t.Run("top", c.testTop)
	t.Run("HA router", c.testStandby)
	t.Run("a bundle has what the trace reads", func(t *testing.T) {
		const archive = lab.StateDir + "/bundle.tar.gz"
		_, err := c.node.Shunt(t.Context(), "bundle", "--config-file", lab.ConfigPath, "--output", archive)
		labtest.Must(t, err)
		text, err := c.node.Run(t.Context(), "tar", "-xzOf", archive, "shunt-bundle/firewall.txt")
		if err != nil || !strings.Contains(text, "-A neutron-openvswi-inear") || !strings.Contains(text, "ipset NIPv4clients [10.1.0.11/32]") {
			t.Errorf("got %v:\n%s", err, text)
		}
	})
	t.Run("hybrid firewall", c.testHybridRefusals)
}

// Whichever node has won the election, a trace from the other one must lead there.
func (c *tracer) testStandby(t *testing.T) {
	labtest.For(t).Await(func() error {
		router, err := c.node.OpenNamespace("qrouter-pair")
		labtest.Must(t, err)
		defer router.Close()
		addresses, err := router.Run(t.Context(), "ip", "address")
		labtest.Must(t, err)
		want := "forwarded"
		if strings.Contains(addresses, "10.3.0.1/") {
			want = "delivered"
		}
		if r := traceOn(t, c.node, "--from", "guarded", "--to", "10.3.0.1", "--proto", "icmp"); r.Verdict != want {
			return fmt.Errorf("want %s; got %+v", want, r)
		}
		return nil
	})
}

func (c *tracer) testHybridRefusals(t *testing.T) {
	c.expect(t, "dropped", "no egress rule of its security groups (clients)", "--from client --to 10.1.0.12 --port 5000")
	c.expect(t, "dropped", "no ingress rule of its security groups (servers)", "--from routed --to 10.1.0.12 --port 3306")
	c.expect(t, "dropped", "spoofed source: 10.1.0.98", "--from client --source 10.1.0.98 --to 10.1.0.12 --port 443")
	c.expect(t, "dropped", "DHCP server", "--from client --to 10.1.0.12 --proto udp --source-port 67 --port 68")

	labtest.For(t).Shell(c.node.Namespace, "iptables -I FORWARD -p udp -m physdev --physdev-out tapnear --physdev-is-bridged -m udp --dport 4090 -j DROP")
	c.expect(t, "dropped", "its groups allow it, but iptables drops it by -A FORWARD -p udp -m physdev", "--from client --to 10.1.0.12 --proto udp --port 4090")
	labtest.For(t).Shell(c.node.Namespace, "iptables -I FORWARD -p udp -m length --length 100 -j DROP")
	c.expect(t, "unknown", "length", "--from client --to 10.1.0.12 --proto udp --port 4091")
	labtest.For(t).Shell(c.hosts["near"], "ip link set eth0 down")
	c.expect(t, "dropped", "tapnear of port near is missing or down", "--from client --to 10.1.0.12 --port 443")
}
