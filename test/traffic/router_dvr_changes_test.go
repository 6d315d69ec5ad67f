//go:build e2e && !guest

// These changes concern the namespaces and not the datapath, and would take minutes under emulation.

package traffic_test

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"shunt/agent/source/topology"
	"shunt/lab"
)

func TestRouterDistributedChanges(t *testing.T) {
	r := newDistributedLab(t)
	r.step("addresses are announced once their port is wired", (*routerLab).lateFloatingGateway)
	r.step("a removed floating IP takes its fast flows and connections along", (*routerLab).removedWhileFast)
	r.step("the central part serves forwardings, and a node without a way out", (*routerLab).centralFloatingIPs)
	r.step("address scopes", (*routerLab).distributedScopes)
	r.step("extra routes and the MTU reach every namespace", (*routerLab).distributedRoutesAndMTU)
	r.step("routers share a floating namespace", (*routerLab).sharedFloatingNamespace)
	r.step("restarts change nothing, whatever has been allotted", (*routerLab).distributedRestarts)
	r.step("a lost floating namespace is rebuilt", (*routerLab).distributedRepair)
	r.step("the central part moves, and then the router goes", (*routerLab).distributedEnd)
}

func (r *routerLab) removedWhileFast() {
	inbound := r.accelerated(r.reaches("outside", "udp", "203.0.113.10", "near", "203.0.113.1"))
	outbound := r.accelerated(r.reaches("near", "tcp", "203.0.113.1", "outside", "203.0.113.10"))
	r.expectText("conntrack", r.inside("cat", "/proc/net/nf_conntrack"), true, "=203.0.113.10 ")
	r.router().FloatingIPs = r.router().FloatingIPs[1:]
	r.Reapply()
	r.expectText("conntrack", r.inside("cat", "/proc/net/nf_conntrack"), false, "=203.0.113.10 ")
	r.broken(inbound)
	r.broken(outbound)
}

func (r *routerLab) centralFloatingIPs() {
	r.forwardPorts()
	r.Topology.Node("node2").FloatingGateways = nil
	r.Reapply()
	r.on("node2").expectNamespaces("qrouter-r1")
	r.expectText("node2's ports", r.on("node2").Exec("ovs-vsctl", "list-ports", lab.IntegrationBridge), false, "fg-")
	r.reaches("outside", "tcp", "203.0.113.20:22", "green1", "203.0.113.1")
	r.reaches("outside", "tcp", "203.0.113.20:1000", "green2", "203.0.113.1")
	r.reaches("outside", "tcp", "203.0.113.11", "far", "203.0.113.1")
	r.reaches("far", "tcp", "198.18.0.1", "outside", "203.0.113.11")
}

func (r *routerLab) distributedScopes() {
	r.reaches("spare", "tcp", "10.2.0.11", "green2", "10.1.0.12")
	r.Topology.Network("blue").AddressScope = "private"
	r.Topology.Network("green").AddressScope = "routable"
	r.Topology.Network("public").AddressScope = "routable"
	green := r.router().Interface("green")
	green.Addresses = green.Addresses[:1]
	r.Reapply()
	r.blocked("spare", "10.2.0.11")
	r.reaches("outside", "tcp", "203.0.113.11", "far", "203.0.113.1")
	r.reaches("far", "tcp", "198.18.0.1", "outside", "203.0.113.11")
	r.reaches("spare", "tcp", "198.18.0.1", "outside", "203.0.113.2")

	// This is the route that BGP would give the outside.
	r.Command(r.Outside, "ip", "route", "add", "10.2.0.11", "via", "203.0.113.102")
	r.Must(r.Here.CutOff())
	r.reaches("green2", "tcp", "198.18.0.1", "outside", "10.2.0.11")
	r.reaches("outside", "tcp", "10.2.0.11", "green2", "203.0.113.1")
	r.Must(r.Here.Reconnect())
	r.Command(r.Outside, "ip", "route", "del", "10.2.0.11")
}

func (r *routerLab) distributedRoutesAndMTU() {
	r.Must(r.VM("spare").AddAddress("lo", netip.MustParsePrefix("172.16.0.1/32")))
	r.addRoute("172.16.0.0/24", "10.1.0.12")
	r.addRoute("172.17.0.0/24", "198.51.100.1")
	r.Topology.Network("green").MTU = 1300
	r.Topology.Network("public").MTU = 1400
	r.Reapply()
	r.reaches("green2", "tcp", "172.16.0.1", "spare", "10.2.0.11")
	r.expectText("the central routes", r.in("snat-r1", "ip", "route"), true, "172.16.0.0/24 via 10.1.0.12 dev sg-", "172.17.0.0/24 via 198.51.100.1 dev qg-")
	r.expectText("the floating routes", r.in("fip-public", "ip", "route", "show", "table", "all"), true, "172.17.0.0/24 via 198.51.100.1 dev fg-")
	if status := r.RouterStatus("r1"); len(status.Warnings) > 0 {
		r.Errorf("warnings: %q", status.Warnings)
	}
	for namespace, want := range map[string]string{"qrouter-r1": "1300 1400 1450", "snat-r1": "1300 1400 1450", "fip-public": "1400 1400"} {
		if got := strings.Fields(r.in(namespace, "sh", "-c", "cat /sys/class/net/*-*/mtu | sort")); strings.Join(got, " ") != want {
			r.Errorf("%s has the MTUs %s, want %s", namespace, got, want)
		}
	}
}

func (r *routerLab) sharedFloatingNamespace() {
	open := r.reaches("far", "tcp", "198.18.0.1", "outside", "203.0.113.11")
	node2 := r.on("node2")
	floating := func() string { return node2.in("fip-public", "sh", "-c", "ip rule; ip -4 route show table all") }
	alone := floating()

	first := r.router()
	// The VMs know their gateway by this MAC.
	first.Interfaces[1].MAC = &r.desired().Interfaces[1].MAC
	gateway := *first.Gateway
	gateway.Addresses = []netip.Addr{netip.MustParseAddr("203.0.113.3"), netip.MustParseAddr("2001:db8::3")}
	second := topology.Router{
		Name: "r2", Node: "node1", Distributed: true, Interfaces: first.Interfaces[1:], Gateway: &gateway,
		FloatingIPs: []topology.FloatingIP{{Address: netip.MustParseAddr("203.0.113.12"), FixedIP: r.VM("green2").IPv4()}},
	}
	first.Interfaces = first.Interfaces[:1]
	r.Topology.Routers = append(r.Topology.Routers, second)
	r.Reapply()
	r.reaches("outside", "tcp", "203.0.113.12", "green2", "203.0.113.1")
	r.alive(open)

	r.Topology.Routers = r.Topology.Routers[:1]
	r.Reapply()
	if now := floating(); now != alone {
		r.Errorf("the floating namespace had\n%s\nand now has\n%s", alone, now)
	}
	r.alive(open)
}

func (r *routerLab) distributedRestarts() {
	// These numbers are such as the stock agent picks.
	r.restart(func() {
		r.Must(r.Here.WriteFile(lab.StateDir+"/fip-linklocal-networks", "r1,169.254.88.134/31\n"))
		r.Must(r.Here.WriteFile(lab.StateDir+"/fip-priorities", "not a line\n203.0.113.10,38070\n"))
	})
	r.expectText("rules", r.inside("ip", "rule"), true, "38070:\tfrom 10.1.0.10 lookup 16", "167837697:\tfrom 10.1.0.1/24 lookup 167837697")
	if got, want := r.in("fip-public", "sh", "-c", "ip rule | grep fpr"), "2852018311:\tfrom all iif fpr-r1 lookup 2852018311"; got != want {
		r.Errorf("the floating namespace has the rules %q, want %q", got, want)
	}
	r.forwardPorts()
	r.addRoute("172.17.0.0/24", "198.51.100.1")
	r.Reapply()
	r.withoutLoss(func() {
		r.expectNoChange()
		r.on("node2").expectNoChange()
	})
}

func (r *routerLab) distributedRepair() {
	node2 := r.on("node2")
	node2.restart(func() { node2.Exec("ip", "netns", "delete", "fip-public") })
	r.reaches("outside", "tcp", "203.0.113.11", "far", "203.0.113.1")
}

func (r *routerLab) distributedEnd() {
	r.router().Node = "node2"
	r.Reapply()
	r.expectNamespaces("fip-public", "qrouter-r1")
	r.reaches("green1", "tcp", "198.18.0.1", "outside", "203.0.113.2")

	r.Topology.Routers = nil
	r.Reapply()
	for _, member := range r.Members {
		node := r.on(member.Name)
		node.expectNamespaces()
		r.expectText("ports", node.Exec("ovs-vsctl", "list-ports", lab.IntegrationBridge), false, "qr-", "qg-", "sg-", "fg-")
		for _, file := range []string{"fip-priorities", "fip-linklocal-networks"} {
			if text, err := os.ReadFile(member.Path(fmt.Sprint(lab.StateDir, "/", file))); len(text) > 0 || err != nil {
				r.Errorf("%s of %s holds %q (%v)", file, member.Name, text, err)
			}
		}
	}
}
