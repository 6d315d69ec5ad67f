//go:build e2e

package traffic_test

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"shunt/agent/source/topology"
	"shunt/lab"
)

// configure adds options to node1's configuration, for agents that start before the step ends.
func (r *routerLab) configure(text string) {
	r.Helper()
	old, err := os.ReadFile(r.Here.Path(lab.ConfigPath))
	r.Must(err)
	r.Must(r.Here.WriteFile(lab.ConfigPath, string(old)+text+"\n"))
	r.Cleanup(func() { r.Must(r.Here.WriteFile(lab.ConfigPath, string(old))) })
}

func (r *routerLab) foreignState() {
	// This is what the metering agent adds, and an operator.
	const rules = "*filter\n:neutron-meter-FORWARD - [0:0]\n-I FORWARD 2 -j neutron-meter-FORWARD\n" +
		"-A neutron-meter-FORWARD -s 10.1.0.0/24\n-A neutron-filter-top -s 10.1.0.12/32 -j DROP\nCOMMIT\n"
	r.reaches("spare", "tcp", "10.2.0.10", "green1", "10.1.0.12")
	r.inside("sh", "-ec", `printf %s "$0" | iptables-restore --noflush; ip route add 172.30.0.0/16 via 10.1.0.12`, rules)
	r.forwardPorts()
	r.Topology.Network("green").AddressScope, r.Topology.Network("blue").AddressScope = "one", "one"
	r.Reapply()
	r.expectText("the namespace", r.inside("sh", "-c", "iptables-save; ip route"), true,
		"-A FORWARD -j neutron-filter-top\n-A FORWARD -j neutron-meter-FORWARD\n-A FORWARD -j neutron-l3-agent-FORWARD\n",
		"-A neutron-meter-FORWARD -s 10.1.0.0/24\n", "172.30.0.0/16 via 10.1.0.12")
	r.reaches("near", "tcp", "10.2.0.10", "green1", "10.1.0.10")
	r.blocked("spare", "10.2.0.10")
	r.inside("iptables", "-D", "neutron-filter-top", "-s", "10.1.0.12", "-j", "DROP")
}

// withoutLoss runs disturb while a TCP transfer and a UDP exchange go through each floating IP. The transfers must
// come back intact, and every datagram must be answered.
func (r *routerLab) withoutLoss(disturb func()) {
	r.Helper()
	ctx, stop := context.WithTimeout(r.Context(), 5*time.Minute)
	defer stop()
	var group errgroup.Group
	var rounds []*atomic.Int64
	repeat := func(round func() error) {
		count := new(atomic.Int64)
		rounds = append(rounds, count)
		group.Go(func() error {
			defer count.Store(1 << 40) // So that nobody waits for a loop that has failed.
			for pace := time.Tick(10 * time.Millisecond); ctx.Err() == nil; <-pace {
				if err := round(); err != nil {
					return err
				}
				count.Add(1)
			}
			return nil
		})
	}
	for vm, address := range map[string]string{"near": "203.0.113.10", "far": "203.0.113.11"} {
		datagrams, stream := r.reaches("outside", "udp", address, vm, "203.0.113.1"), r.reaches("outside", "tcp", address, vm, "203.0.113.1")
		repeat(func() error { return datagrams.ExchangeWithin(30 * time.Second) })
		repeat(func() error { return stream.Echo(4 << 10) })
	}
	disturb()
	for _, count := range rounds {
		from := count.Load()
		r.Await(func() error {
			if now := count.Load(); now < from+5 && now < 1<<40 {
				return fmt.Errorf("traffic has stalled after %d rounds", now)
			}
			return nil
		})
	}
	stop()
	r.Must(group.Wait())
}

// expectNoChange restarts the L3 agent, and checks that it finds nothing to write.
func (r *routerLab) expectNoChange() {
	r.Helper()
	identity := func() string {
		links, err := r.namespace().Netlink.LinkList()
		r.Must(err)
		text := "haproxy " + r.pid("haproxy") + " radvd " + r.pid("radvd")
		for _, link := range links {
			text += fmt.Sprint(" ", link.Attrs().Name, " ", link.Attrs().Index)
		}
		return text
	}
	before := identity()
	r.restart(func() {})
	if after := identity(); after != before {
		r.Errorf("the router had %s, and now has %s", before, after)
	}
	r.expectText("the agent's log", r.Here.L3.Process.Log(), false, "the router is updated", "repaired", "ERROR")
}

func (r *routerLab) restarts() {
	// With every kind of rule and route, so that each is shown to be read back as it was written.
	r.forwardPorts()
	r.addRoute("172.16.0.0/24", "10.1.0.12")
	r.addRoute("172.16.0.0/24", "10.2.0.11")
	r.addRoute("fd00:99::/64", "fd00:1::12")
	r.addRoute("fd00:99::/64", "fd00:2::11")
	r.Topology.Network("green").AddressScope, r.Topology.Network("public").AddressScope = "routable", "routable"
	r.Topology.Network("blue").AddressScope = "private"
	r.Reapply()
	r.expectText("the agent's log", r.Here.L3.Process.Log(), true, "the router is updated")
	r.withoutLoss(func() {
		r.expectNoChange()
		r.Here.L3.Kill()
		r.restart(func() {})
		r.Here.L2.Kill()
		r.Must(r.Here.L2.Start(r.Deadline()))
		r.Must(r.Sync(r.Deadline()))
	})
}

func (r *routerLab) staleState() {
	second := topology.Router{Name: "r2", Node: "node1", Interfaces: []topology.Interface{
		{Network: "green", Addresses: []netip.Addr{netip.MustParseAddr("10.2.0.2")}},
	}}
	r.Topology.Routers = append(r.Topology.Routers, second)
	r.Reapply()
	open := r.reaches("outside", "udp", "203.0.113.10", "near", "203.0.113.1")
	stale := []string{"qrouter-r2", "r2.", "qr-rebooted", "203.0.113.10",
		r.Topology.Desired(&second).Interfaces[0].InterfaceDevice(), r.desired().Interfaces[1].InterfaceDevice()}
	look := func() string {
		return r.Exec("sh", "-c", "ip netns; ovs-vsctl list-ports br-int; ip -n qrouter-r1 address; find "+lab.StateDir)
	}
	r.restart(func() {
		r.Exec("sh", "-ec", "ip netns add qdhcp-other; ovs-vsctl add-port br-int qr-rebooted -- set Interface qr-rebooted type=internal external_ids:iface-id=rebooted")
		r.expectText("node1", look(), true, stale...)
		r.Topology.Routers = r.Topology.Routers[:1]
		r.router().Interfaces, r.router().FloatingIPs = r.router().Interfaces[:1], r.router().FloatingIPs[1:]
		r.Reapply()
	})
	left := look()
	r.expectText("node1", left, false, stale...)
	r.expectText("node1", left, true, "qdhcp-other")
	r.broken(open)
	r.reaches("outside", "tcp", "203.0.113.11", "far", "203.0.113.1")
}

func (r *routerLab) repair() {
	r.configure("[DEFAULT]\nperiodic_interval = 0")
	r.restart(func() {})
	router := r.desired()
	recovers := func() {
		// While a port is missing, what was meant for it takes the default route.
		r.Await(func() error {
			conn, err := r.dial("near", "tcp", "10.2.0.11", 2*time.Second)
			if err == nil && conn.Source.Addr() != r.VM("near").IPv4() {
				err = fmt.Errorf("the connection came from %s", conn.Source)
			}
			return err
		})
		r.Must(r.Sync(r.Deadline()))
		r.everyPathWorks()
	}
	r.Exec("ovs-vsctl", "del-port", router.Interfaces[1].InterfaceDevice())
	recovers()
	r.Must(r.Here.RestartVSwitchd(r.Deadline()))
	recovers()

	r.configure("[DEFAULT]\nperiodic_interval = 2")
	r.restart(func() {})
	r.inside("sh", "-ec", "ip address del 203.0.113.11/32 dev $0; ip route del default; iptables -t nat -F", router.Gateway.Device())
	r.Await(func() error {
		if rules := r.inside("iptables", "-t", "nat", "-S"); !strings.Contains(rules, "--to-source") {
			return fmt.Errorf("the rules have not come back:\n%s", rules)
		}
		return nil
	})
	r.everyPathWorks()

	r.Exec("ip", "netns", "delete", "qrouter-r1")
	r.Reapply()
	r.everyPathWorks()
	r.expectMetadata()
}

func (r *routerLab) veth() {
	r.configure("[DEFAULT]\novs_use_veth = true")
	r.restart(func() {})
	r.everyPathWorks()
	r.Must(r.reaches("outside", "tcp", "203.0.113.10", "near", "203.0.113.1").Echo(100 << 10))
	r.expectText("ports", r.Exec("ovs-vsctl", "list-ports", lab.IntegrationBridge), false, "qr-", "qg-")
	r.expectNoChange()

	peer := strings.Replace(r.desired().Interfaces[1].InterfaceDevice(), "qr-", "tap", 1)
	r.Topology.Network("green").MTU = 1300
	r.Reapply()
	r.expectText("the bridge's end", r.Exec("ip", "address", "show", peer), true, "mtu 1300")
	r.expectText("the bridge's end", r.Exec("ip", "address", "show", peer), false, "inet")
	r.router().Interfaces = r.router().Interfaces[:1]
	r.Reapply()
	r.expectText("devices and ports", r.Exec("sh", "-c", "ip link; ovs-vsctl list-ports br-int"), false, peer)
}

func (r *routerLab) endings() {
	r.configure("[DEFAULT]\ncleanup_on_shutdown = true\n[agent]\ncheck_child_processes_action = exit")
	r.restart(func() {})
	agent := r.Here.L3
	r.Exec("sh", "-c", `kill -9 "$0"`, r.pid("haproxy"))
	if code, err := agent.Process.Wait(r.Deadline()); code != 1 {
		r.Fatalf("the agent ended with status %d (%v)", code, err)
	}
	r.expectText("the agent's log", agent.Process.Log(), true, "haproxy of router r1 has died")
	r.everyPathWorks()

	agent.Kill()
	r.restart(func() {})
	r.Must(agent.Stop(r.Deadline()))
	r.expectNoRouter()
}
