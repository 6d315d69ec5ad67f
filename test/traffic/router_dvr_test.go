//go:build e2e

package traffic_test

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"shunt/agent/source/topology"
	"shunt/lab"
)

const distributedRouting = "[agent]\nenable_distributed_routing = true\n"

// addFloatingGateways gives nodeN the address 203.0.113.10N.
func addFloatingGateways(file *topology.File) {
	for i := range file.Nodes {
		address := netip.AddrFrom4([4]byte{203, 0, 113, byte(101 + i)})
		file.Nodes[i].FloatingGateways = []topology.FloatingGateway{{Network: "public", Addresses: []netip.Addr{address}}}
	}
}

// newDistributedLab has the central part on node1.
func newDistributedLab(t *testing.T) *routerLab {
	t.Helper()
	options := lab.Options{Accelerate: true, NIC: lab.Tap, L2Population: true, Config: distributedRouting}
	r := newRouterLabWith(t, options, func(file *topology.File) {
		addFloatingGateways(file)
		file.Router("r1").Distributed = true
	})
	r.Must(r.AwaitFastPath(r.Deadline(), true))
	return r
}

func TestRouterDistributed(t *testing.T) {
	r := newDistributedLab(t)
	r.step("every path", (*routerLab).distributedPaths)
	r.step("a segment far outside the window resets nothing", (*routerLab).strayThroughSNAT)
	r.step("flows go around the namespaces", (*routerLab).distributedFlowsGoAround)
	r.step("metering", (*routerLab).metering)
	r.step("a node routes without the central part", (*routerLab).withoutCentralPart)
	r.step("a floating IP moves to another node and is removed", (*routerLab).distributedFloatingIPChanges)
}

func (r *routerLab) distributedPaths() {
	r.reaches("near", "tcp", "10.2.0.10", "green1", "10.1.0.10")
	r.reaches("near", "tcp", "10.2.0.11", "green2", "10.1.0.10")
	r.reaches("far", "udp", "10.2.0.10", "green1", "10.1.0.11")
	r.reaches("far", "tcp", "fd00:2::10", "green1", "fd00:1::11")
	r.reaches("green1", "tcp", "198.18.0.1", "outside", "203.0.113.2")
	r.reaches("green2", "tcp", "198.18.0.1", "outside", "203.0.113.2")
	r.reaches("green2", "tcp", "2001:db8:ffff::1", "outside", "fd00:2::11")
	r.reaches("outside", "tcp", "fd00:1::11", "far", "2001:db8::1")
	r.reaches("outside", "tcp", "203.0.113.10", "near", "203.0.113.1")
	r.reaches("outside", "udp", "203.0.113.11", "far", "203.0.113.1")
	r.reaches("far", "tcp", "198.18.0.1", "outside", "203.0.113.11")
	r.reaches("near", "tcp", "203.0.113.11", "far", "203.0.113.10")
	r.reaches("green2", "tcp", "203.0.113.10", "near", "203.0.113.2")
}

func (r *routerLab) distributedFlowsGoAround() {
	for _, path := range [][4]string{
		{"near", "10.2.0.10", "green1", "10.1.0.10"},
		{"near", "10.2.0.11", "green2", "10.1.0.10"},
		{"far", "10.2.0.10", "green1", "10.1.0.11"},
		{"outside", "203.0.113.10", "near", "203.0.113.1"},
		{"near", "203.0.113.1", "outside", "203.0.113.10"},
	} {
		r.accelerated(r.reaches(path[0], "udp", path[1], path[2], path[3]))
		r.Must(r.accelerated(r.reaches(path[0], "tcp", path[1], path[2], path[3])).Echo(256 << 10))
	}
	snat, err := r.on("node1").Here.OpenNamespace("snat-r1")
	r.Must(err)
	defer snat.Close()
	for _, network := range []string{"udp", "tcp"} {
		conn := r.reaches("green2", network, "203.0.113.1", "outside", "203.0.113.2")
		for _, ns := range []*lab.Namespace{r.on("node2").namespace(), snat} {
			r.awaitBypassOf(ns, network+" through SNAT", 4*routedBatch, func() {
				for range routedBatch {
					r.alive(conn)
				}
			})
		}
	}
	// This crosses two of the router's namespaces on one node, and must not be taken for a flow that leaves by its own gateway.
	r.Must(r.reaches("green1", "tcp", "198.18.0.1", "outside", "203.0.113.2").Echo(256 << 10))
	r.Must(r.reaches("green2", "tcp", "198.18.0.1", "outside", "203.0.113.2").Echo(256 << 10))
}

func (r *routerLab) expectNamespaces(want ...string) {
	r.Helper()
	if got := strings.Fields(r.Exec("ls", "/run/netns")); !slices.Equal(got, want) {
		r.Fatalf("%s has the namespaces %q, want %q", r.Here.Name, got, want)
	}
}

func (r *routerLab) withoutCentralPart() {
	r.expectNamespaces("fip-public", "qrouter-r1", "snat-r1")
	r.on("node2").expectNamespaces("fip-public", "qrouter-r1")
	if here, there := r.RouterStatus("r1"), r.on("node2").RouterStatus("r1"); !here.Distributed || !here.Central || there.Central {
		r.Errorf("status is %+v on node1 and %+v on node2", here, there)
	}
	r.Must(r.Here.CutOff())
	r.reaches("far", "tcp", "10.2.0.11", "green2", "10.1.0.11")
	r.reaches("far", "tcp", "198.18.0.1", "outside", "203.0.113.11")
	r.blocked("green2", "198.18.0.1")
	r.Must(r.Here.Reconnect())
	r.reaches("green2", "tcp", "198.18.0.1", "outside", "203.0.113.2")
}

func (r *routerLab) awaitFloatingIPOn(node, address string) {
	r.Helper()
	r.awaitNeighbor(netip.MustParseAddr(address), r.Topology.DesiredOn(r.router(), node).AgentGateway.MAC.String())
}

func (r *routerLab) distributedFloatingIPChanges() {
	inbound := r.accelerated(r.reaches("outside", "udp", "203.0.113.10", "near", "203.0.113.1"))
	bystander := r.reaches("far", "tcp", "198.18.0.1", "outside", "203.0.113.11")
	r.awaitFloatingIPOn("node1", "203.0.113.10")
	r.expectText("conntrack", r.inside("cat", "/proc/net/nf_conntrack"), true, "=203.0.113.10 ")
	r.router().FloatingIPs[0].FixedIP = r.VM("green2").IPv4()
	r.Reapply()
	r.expectText("conntrack", r.inside("cat", "/proc/net/nf_conntrack"), false, "=203.0.113.10 ")
	// The outside sends nothing meanwhile, so only an announcement can teach it.
	r.awaitFloatingIPOn("node2", "203.0.113.10")
	if r.alive(inbound); inbound.Server != "green2:7000" {
		r.Fatalf("an open flow still reaches %s", inbound.Server)
	}
	r.reaches("near", "tcp", "198.18.0.1", "outside", "203.0.113.2")

	r.router().FloatingIPs = r.router().FloatingIPs[1:]
	r.Reapply()
	r.broken(inbound)
	r.alive(bystander)
	node2 := r.on("node2")
	r.expectText("node2", node2.inside("ip", "rule")+node2.in("fip-public", "ip", "route")+node2.Exec("cat", lab.StateDir+"/fip-priorities"),
		false, "10.2.0.11", "203.0.113.10 ", "203.0.113.10,")
}
