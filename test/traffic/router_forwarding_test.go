//go:build e2e

package traffic_test

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"shunt/agent/source/topology"
	"shunt/lab"
)

// TestRouter keeps to one cluster, because making one is most of a test's cost under emulation.
func TestRouter(t *testing.T) {
	r := newRouterLab(t, lab.Options{L2Population: true, Config: "[agent]\ncheck_child_processes_interval = 1\nkill_scripts_path = " + routerKillScripts})
	r.step("east-west", (*routerLab).eastWest)
	r.step("SNAT on and off", (*routerLab).snat)
	r.step("a segment far outside the window resets nothing", (*routerLab).strayThroughSNAT)
	r.step("floating IPs and hairpin", (*routerLab).floatingIPs)
	r.step("a floating IP is moved and removed", (*routerLab).floatingIPChanges)
	r.step("port forwarding", (*routerLab).portForwarding)
	r.step("extra and ECMP routes", (*routerLab).extraRoutes)
	r.step("address scopes", (*routerLab).addressScopes)
	r.step("a VLAN external network", (*routerLab).vlanGateway)
	r.step("the gateway gets another address, and another subnet", (*routerLab).gatewayChanges)
	r.step("the MTU changes", (*routerLab).mtuChange)
	r.step("administratively down", (*routerLab).adminDown)
	r.step("the router moves to another node", (*routerLab).reschedule)
	r.step("IPv6 is routed", (*routerLab).routedIPv6)
	r.step("radvd advertises each mode", (*routerLab).advertisements)
	r.step("the metadata proxy", (*routerLab).metadataProxy)
	r.step("daemons are respawned", (*routerLab).respawn)
	r.step("a limit on metadata requests", (*routerLab).metadataRateLimit)
	r.step("kill scripts", (*routerLab).killScripts)
	r.step("other owners' rules and routes stay", (*routerLab).foreignState)
	r.step("restarts change nothing and lose no packet", (*routerLab).restarts)
	r.step("what went stale while the agent was away is removed", (*routerLab).staleState)
	r.step("damage is repaired", (*routerLab).repair)
	r.step("ovs_use_veth", (*routerLab).veth)
	r.step("check_child_processes_action and cleanup_on_shutdown", (*routerLab).endings)
}

func (r *routerLab) eastWest() {
	for _, network := range []string{"tcp", "udp"} {
		r.reaches("near", network, "10.2.0.10", "green1", "10.1.0.10")
		r.reaches("far", network, "10.2.0.11", "green2", "10.1.0.11")
		r.reaches("green2", network, "10.1.0.12", "spare", "10.2.0.11")
	}
}

func (r *routerLab) snat() {
	open := r.reaches("green1", "tcp", "198.18.0.1", "outside", "203.0.113.2")
	r.reaches("green2", "udp", "203.0.113.1", "outside", "203.0.113.2")
	r.router().Gateway.SNAT = new(false)
	r.Reapply()
	r.broken(open)
	r.reaches("green1", "tcp", "198.18.0.1", "outside", "10.2.0.10")
	r.reaches("near", "tcp", "198.18.0.1", "outside", "203.0.113.10")
	r.reaches("spare", "tcp", "203.0.113.10", "near", "203.0.113.2")
}

func (r *routerLab) floatingIPs() {
	for _, network := range []string{"tcp", "udp"} {
		r.reaches("outside", network, "203.0.113.10", "near", "203.0.113.1")
		r.reaches("outside", network, "203.0.113.11", "far", "203.0.113.1")
		r.reaches("far", network, "203.0.113.1", "outside", "203.0.113.11")
	}
	r.reaches("near", "tcp", "203.0.113.10", "near", "203.0.113.10")
	r.reaches("near", "tcp", "203.0.113.11", "far", "203.0.113.10")
	r.reaches("spare", "tcp", "203.0.113.10", "near", "203.0.113.2")

	// The outside has a wrong neighbour entry, which only a gratuitous ARP can put right: nothing is sent to it.
	address := netip.MustParseAddr("198.51.100.10")
	uplink, err := r.Outside.Link(lab.GuestNIC)
	r.Must(err)
	r.Must(r.Outside.Netlink.NeighSet(&netlink.Neigh{
		LinkIndex: uplink.Attrs().Index, IP: address.AsSlice(), HardwareAddr: []byte{2, 0, 0, 0, 0, 1}, State: netlink.NUD_STALE,
	}))
	r.router().FloatingIPs = append(r.router().FloatingIPs, topology.FloatingIP{Address: address, FixedIP: r.VM("green2").IPv4()})
	r.Reapply()
	r.awaitNeighbor(address, r.desired().Gateway.MAC.String())
	r.reaches("outside", "tcp", address.String(), "green2", "198.51.100.1")
	r.expectText("routes", r.inside("ip", "route"), true, "198.51.100.0/24 dev "+r.desired().Gateway.Device()+" proto static scope link")
}

// awaitNeighbor waits until the outside has learnt an address's MAC.
func (r *routerLab) awaitNeighbor(address netip.Addr, mac string) {
	r.Helper()
	r.Await(func() error {
		neighbors, err := r.Outside.Netlink.NeighList(0, netlink.FAMILY_ALL)
		for _, neighbor := range neighbors {
			if neighbor.IP.Equal(address.AsSlice()) && neighbor.HardwareAddr.String() == mac {
				return nil
			}
		}
		return fmt.Errorf("the outside does not have %s at %s: %v (%w)", address, mac, neighbors, err)
	})
}

func (r *routerLab) floatingIPChanges() {
	inbound := r.reaches("outside", "udp", "203.0.113.10", "near", "203.0.113.1")
	outbound := r.reaches("near", "tcp", "198.18.0.1", "outside", "203.0.113.10")
	bystander := r.reaches("far", "tcp", "198.18.0.1", "outside", "203.0.113.11")
	r.router().FloatingIPs[0].FixedIP = r.VM("spare").IPv4()
	r.Reapply()
	if r.alive(inbound); inbound.Server != "spare:7000" {
		r.Fatalf("an open flow still reaches %s", inbound.Server)
	}
	r.broken(outbound)

	outbound = r.reaches("spare", "tcp", "198.18.0.1", "outside", "203.0.113.10")
	r.router().FloatingIPs = r.router().FloatingIPs[1:]
	r.Reapply()
	flows, err := r.namespace().Netlink.ConntrackTableList(netlink.ConntrackTable, netlink.FAMILY_V4)
	r.Must(err)
	r.expectText("conntrack", fmt.Sprint(flows), true, "=203.0.113.11 ")
	r.expectText("conntrack", fmt.Sprint(flows), false, "=203.0.113.10 ")
	r.expectText("addresses", r.inside("ip", "address"), false, "203.0.113.10")
	r.broken(inbound)
	r.broken(outbound)
	r.alive(bystander)
}

func (r *routerLab) forwardPorts() {
	forward := func(protocol topology.Protocol, external, internal topology.PortRange, vm string) topology.PortForwarding {
		return topology.PortForwarding{Protocol: protocol, ExternalPorts: external, InternalPorts: internal, FixedIP: r.VM(vm).IPv4()}
	}
	probe := topology.PortRange{Min: routerProbePort, Max: routerProbePort}
	r.router().FloatingIPs = append(r.router().FloatingIPs, topology.FloatingIP{
		Address: netip.MustParseAddr("203.0.113.20"),
		PortForwardings: []topology.PortForwarding{
			forward(topology.TCP, topology.PortRange{Min: 22, Max: 22}, probe, "green1"),
			forward(topology.TCP, topology.PortRange{Min: 1000, Max: 1009}, topology.PortRange{Min: 7000, Max: 7009}, "green2"),
			forward(topology.UDP, topology.PortRange{Min: 1000, Max: 1009}, probe, "spare"),
		},
	})
}

func (r *routerLab) portForwarding() {
	r.serve("green2", 7004)
	r.serve("green2", 7009)
	r.forwardPorts()
	r.Reapply()
	single := r.reaches("outside", "tcp", "203.0.113.20:22", "green1", "203.0.113.1")
	shifted := r.reaches("outside", "tcp", "203.0.113.20:1004", "green2:7004", "203.0.113.1")
	r.reaches("outside", "tcp", "203.0.113.20:1000", "green2:7000", "203.0.113.1")
	r.reaches("outside", "tcp", "203.0.113.20:1009", "green2:7009", "203.0.113.1")
	r.reaches("outside", "udp", "203.0.113.20:1005", "spare", "203.0.113.1")
	r.reaches("green2", "tcp", "203.0.113.20:22", "green1", "203.0.113.2")
	r.blocked("outside", "203.0.113.20:7000")

	floating := &r.router().FloatingIPs[2]
	floating.PortForwardings = floating.PortForwardings[1:]
	r.Reapply()
	r.broken(single)
	r.blocked("outside", "203.0.113.20:22")
	r.alive(shifted)
}

func (r *routerLab) addRoute(destination, via string) {
	r.router().Routes = append(r.router().Routes, topology.Route{
		Destination: topology.Prefix{Prefix: netip.MustParsePrefix(destination)}, NextHop: netip.MustParseAddr(via),
	})
}

func (r *routerLab) extraRoutes() {
	// Each of these two holds all the addresses behind the routes.
	for _, vm := range []string{"spare", "green2"} {
		r.Must(r.VM(vm).AddAddress("lo", netip.MustParsePrefix("172.16.0.1/24"), netip.MustParsePrefix("fd00:99::1/128")))
	}
	r.addRoute("172.16.0.0/24", "10.1.0.12")
	r.addRoute("fd00:99::/64", "fd00:1::12")
	r.Reapply()
	r.reaches("green1", "tcp", "172.16.0.1", "spare", "10.2.0.10")
	r.reaches("green1", "tcp", "fd00:99::1", "spare", "fd00:2::10")

	r.addRoute("172.16.0.0/24", "10.2.0.11")
	r.addRoute("fd00:99::/64", "fd00:2::11")
	r.Reapply()
	r.expectText("routes", r.inside("ip", "-6", "route"), true, "nexthop via fd00:1::12", "nexthop via fd00:2::11")
	served := map[string]bool{}
	for host := 1; host < 255 && len(served) < 2; host++ {
		if conn, err := r.dial("green1", "tcp", fmt.Sprint("172.16.0.", host), 10*time.Second); err == nil {
			served[conn.Server] = true
		}
	}
	if len(served) != 2 {
		r.Fatalf("only %v get traffic", served)
	}

	r.router().Routes = r.router().Routes[2:]
	r.Reapply()
	r.reaches("near", "tcp", "172.16.0.1", "green2", "10.1.0.10")
	r.reaches("near", "tcp", "fd00:99::1", "green2", "fd00:1::10")
	r.router().Routes = nil
	r.Reapply()
	r.expectText("routes", r.inside("sh", "-c", "ip route; ip -6 route"), false, "172.16.", "fd00:99:")
}

func (r *routerLab) addressScopes() {
	r.reaches("spare", "tcp", "10.2.0.10", "green1", "10.1.0.12")
	r.reaches("near", "tcp", "fd00:2::10", "green1", "fd00:1::10")
	r.Topology.Network("blue").AddressScope = "private"
	r.Topology.Network("green").AddressScope = "routable"
	r.Topology.Network("public").AddressScope = "routable"
	r.Reapply()
	r.blocked("spare", "10.2.0.10")
	r.blocked("green1", "10.1.0.10")
	r.blocked("near", "fd00:2::10")
	r.blocked("outside", "10.1.0.12")
	r.reaches("green1", "tcp", "198.18.0.1", "outside", "10.2.0.10")
	r.reaches("outside", "tcp", "10.2.0.10", "green1", "203.0.113.1")
	r.reaches("outside", "tcp", "203.0.113.10", "near", "203.0.113.1")
	r.reaches("green1", "tcp", "203.0.113.10", "near", "203.0.113.2")
	open := r.reaches("spare", "tcp", "198.18.0.1", "outside", "203.0.113.2")

	r.Topology.Network("green").AddressScope = "private"
	r.Reapply()
	r.reaches("spare", "tcp", "10.2.0.10", "green1", "10.1.0.12")
	r.alive(open)
}

// useVLANGateway moves the gateway to the VLAN network, where the VM "tagged" plays the outside.
func (r *routerLab) useVLANGateway() {
	address := netip.MustParseAddr
	r.router().Gateway = &topology.Gateway{Network: "tagged", Addresses: []netip.Addr{address("192.0.2.2")}, NextHops: []netip.Addr{address("192.0.2.1")}}
	r.router().FloatingIPs = []topology.FloatingIP{
		{Address: address("192.0.2.10"), FixedIP: r.VM("near").IPv4()}, {Address: address("192.0.2.11"), FixedIP: r.VM("far").IPv4()},
	}
	r.Reapply()
}

func (r *routerLab) vlanGateway() {
	old := r.desired().Gateway.Device()
	r.useVLANGateway()
	r.reaches("tagged", "tcp", "192.0.2.11", "far", "192.0.2.1")
	r.reaches("green1", "tcp", "192.0.2.1", "tagged", "192.0.2.2")
	r.expectText("devices and ports", r.inside("ip", "link")+r.Exec("ovs-vsctl", "list-ports", lab.IntegrationBridge), false, old)
}

func (r *routerLab) mtuChange() {
	open := r.reaches("near", "tcp", "10.2.0.10", "green1", "10.1.0.10")
	r.Topology.Network("green").MTU = 1300
	r.Topology.Network("public").MTU = 1400
	r.Reapply()
	router, ns := r.desired(), r.namespace()
	for device, want := range map[string]int{
		router.Interfaces[0].InterfaceDevice(): 1450, router.Interfaces[1].InterfaceDevice(): 1300, router.Gateway.Device(): 1400,
	} {
		link, err := ns.Link(device)
		r.Must(err)
		if link.Attrs().MTU != want {
			r.Errorf("%s has the MTU %d, want %d", device, link.Attrs().MTU, want)
		}
	}
	r.alive(open)
}

func (r *routerLab) gatewayChanges() {
	gateway := r.router().Gateway
	for _, next := range [][2]string{{"203.0.113.3", "203.0.113.1"}, {"198.51.100.3", "198.51.100.1"}} {
		old := gateway.Addresses[0].String()
		r.reaches("green1", "tcp", "198.18.0.1", "outside", old)
		gateway.Addresses[0], gateway.NextHops[0] = netip.MustParseAddr(next[0]), netip.MustParseAddr(next[1])
		r.Reapply()
		r.reaches("green1", "tcp", "198.18.0.1", "outside", next[0])
		r.reaches("outside", "tcp", "203.0.113.11", "far", "203.0.113.1")
		r.expectText("addresses and rules", r.inside("ip", "address")+r.inside("iptables-save"), false, old+"/", old+" ")
		r.expectText("routes", r.inside("ip", "route"), true, "default via "+next[1])
	}
}

func (r *routerLab) adminDown() {
	r.everyPathWorks()
	r.router().Interface("green").AdminUp = new(false)
	r.Reapply()
	r.blocked("near", "10.2.0.11")
	r.expectText("devices", r.inside("ip", "link"), false, r.desired().Interfaces[1].InterfaceDevice())
	r.reaches("outside", "tcp", "203.0.113.11", "far", "203.0.113.1")

	r.router().Interface("green").AdminUp, r.router().Gateway.AdminUp = nil, new(false)
	r.Reapply()
	r.reaches("near", "tcp", "10.2.0.11", "green2", "10.1.0.10")
	r.blocked("outside", "203.0.113.11")

	r.router().Gateway.AdminUp, r.router().AdminUp = nil, new(false)
	r.Reapply()
	r.blocked("near", "10.2.0.11")
	r.expectNoRouter()

	r.router().AdminUp = nil
	r.Reapply()
	r.everyPathWorks()
}

// expectNoRouter checks that nothing of any router is left on node1.
func (r *routerLab) expectNoRouter() {
	r.Helper()
	left := r.Exec("sh", "-c", "ip netns; ovs-vsctl list-ports br-int; ip link; find "+lab.StateDir+"; cat /proc/[0-9]*/comm; true")
	r.expectText("node1", left, false, "qrouter-", "qr-", "qg-", "r1.", "haproxy\n")
}

func (r *routerLab) reschedule() {
	r.everyPathWorks()
	r.reaches("outside", "tcp", "fd00:1::10", "near", "2001:db8::1")
	mac := r.desired().Gateway.MAC
	mac[5]++
	r.router().Node, r.router().Gateway.MAC = "node2", &mac
	r.Reapply()
	r.awaitNeighbor(netip.MustParseAddr("203.0.113.11"), mac.String())
	r.awaitNeighbor(netip.MustParseAddr("2001:db8::2"), mac.String())
	r.everyPathWorks()
	r.expectNoRouter()
}

func (r *routerLab) routedIPv6() {
	r.reaches("far", "tcp", "fd00:2::10", "green1", "fd00:1::11")
	r.reaches("green2", "tcp", "2001:db8:ffff::1", "outside", "fd00:2::11")
	r.reaches("outside", "udp", "fd00:1::10", "near", "2001:db8::1")
}
