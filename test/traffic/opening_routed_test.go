//go:build e2e && guest

package traffic_test

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
)

// A legacy router joins blue and green, and a distributed one red and yellow. Every reply depends on a connection.
const routedOpeningTopology = `
nodes:
  - {name: node1, tunnel_address: 10.91.0.1}
  - {name: node2, tunnel_address: 10.91.0.2, floating_gateways: [{network: public, addresses: [203.0.113.4]}]}
networks:
  - {name: blue, type: vxlan, vni: 101, subnets: [10.1.0.0/24]}
  - {name: green, type: vxlan, vni: 102, subnets: [10.2.0.0/24]}
  - {name: red, type: vxlan, vni: 103, subnets: [10.3.0.0/24]}
  - {name: yellow, type: vxlan, vni: 104, subnets: [10.4.0.0/24]}
  - {name: public, type: flat, physical_network: external, subnets: [203.0.113.0/24]}
security_groups:
  - name: services
    rules:
      - {direction: ingress, protocol: tcp, ports: 5000-5999}
      - {direction: ingress, protocol: udp, ports: 5000-5999}
      - {direction: egress, protocol: tcp, ports: 5000-5999}
      - {direction: egress, protocol: udp, ports: 5000-5999}
ports:
  - {name: near, node: node1, network: blue, mac: "fa:16:3e:00:01:11", addresses: [10.1.0.11], security_groups: [services]}
  - {name: far, node: node2, network: blue, mac: "fa:16:3e:00:01:12", addresses: [10.1.0.12], security_groups: [services]}
  - {name: green, node: node1, network: green, mac: "fa:16:3e:00:02:11", addresses: [10.2.0.11], security_groups: [services]}
  - {name: green-far, node: node2, network: green, mac: "fa:16:3e:00:02:12", addresses: [10.2.0.12], security_groups: [services]}
  - {name: red, node: node1, network: red, mac: "fa:16:3e:00:03:11", addresses: [10.3.0.11], security_groups: [services]}
  - {name: yellow, node: node2, network: yellow, mac: "fa:16:3e:00:04:11", addresses: [10.4.0.11], security_groups: [services]}
routers:
  - name: legacy
    node: node1
    interfaces: [{network: blue, addresses: [10.1.0.1]}, {network: green, addresses: [10.2.0.1]}]
    gateway: {network: public, addresses: [203.0.113.2], next_hops: [203.0.113.1]}
    floating_ips:
      - {address: 203.0.113.11, fixed_ip: 10.1.0.11}
      - {address: 203.0.113.12, fixed_ip: 10.1.0.12}
      - address: 203.0.113.13
        port_forwardings:
          - {protocol: tcp, external_ports: 1001-1002, internal_ports: 5000-5001, fixed_ip: 10.2.0.11}
          - {protocol: tcp, external_ports: 2001-2002, internal_ports: 5000-5001, fixed_ip: 10.2.0.12}
  - name: distributed
    node: node1
    distributed: true
    interfaces: [{network: red, addresses: [10.3.0.1]}, {network: yellow, addresses: [10.4.0.1]}]
    gateway: {network: public, addresses: [203.0.113.3], next_hops: [203.0.113.1]}
    floating_ips: [{address: 203.0.113.14, fixed_ip: 10.4.0.11}]
`

// newRoutedOpeningCloud returns a route by TCP and one by UDP for each way through a router. Those through SNAT
// and port forwarding come last, and have only TCP.
func newRoutedOpeningCloud(t *testing.T) (c cloud, routes []route) {
	t.Helper()
	c = startCloud(t, routedOpeningTopology, lab.Options{L2Population: true, Config: "[ovs]\novsdb_timeout = 60"})
	// The outside counts as being on the node that translates for it.
	outside := func(node *lab.Node) *lab.VM {
		return &lab.VM{Namespace: c.Outside, Node: node, VMSpec: lab.VMSpec{Port: "outside", Addresses: []netip.Prefix{lab.OutsideAddress}}}
	}
	near, far, green, red, yellow := c.VM("near"), c.VM("far"), c.VM("green"), c.VM("red"), c.VM("yellow")
	greenFar := c.VM("green-far")
	for _, server := range []*lab.VM{near, far, green, greenFar, yellow, outside(nil)} {
		c.answerAt(server)
		c.Must(server.Sysctl("net/ipv4/icmp_ratelimit", "0"))
	}
	addOne := func(network string, client, server *lab.VM, address string, port uint16) {
		r := route{network, client, server, netip.AddrPortFrom(netip.MustParseAddr(address), port)}
		c.Await(func() error { return r.ask(question{Size: shortAnswer}) })
		routes = append(routes, r)
	}
	add := func(client, server *lab.VM, address string) {
		addOne("tcp", client, server, address, answeringPort)
		addOne("udp", client, server, address, answeringPort)
	}
	add(outside(near.Node), near, "203.0.113.11")
	add(outside(near.Node), far, "203.0.113.12")
	add(outside(yellow.Node), yellow, "203.0.113.14")
	add(near, outside(near.Node), "203.0.113.1")
	add(yellow, outside(yellow.Node), "203.0.113.1")
	add(near, green, "10.2.0.11")
	add(red, yellow, "10.4.0.11")
	addOne("tcp", green, outside(near.Node), "203.0.113.1", answeringPort)
	addOne("tcp", greenFar, outside(near.Node), "203.0.113.1", answeringPort)
	addOne("tcp", outside(near.Node), green, "203.0.113.13", 1001)
	addOne("tcp", outside(near.Node), greenFar, "203.0.113.13", 2001)
	return c, routes
}

// bothAgentsKilled leaves the node's last connections to the hints and to the routers' hooks.
var bothAgentsKilled = disturbance{"kill -9 of both agents", func(c cloud) func() {
	c.Here.L3.Kill()
	c.Here.L2.Kill()
	return func() {
		c.Must(c.Here.L3.Start(c.Deadline()))
		c.startAgents()
	}
}}

func TestKernelRoutedOpening(t *testing.T) {
	c, routes := newRoutedOpeningCloud(t)
	c.openingStep("short connections open", func(c cloud) {
		for _, r := range routes {
			c.whenOpened(r, func() { c.Must(r.ask(question{Size: shortAnswer})) })
		}
	})
	c.openingStep("fragments, ICMP errors and RSTs arrive", func(c cloud) { c.oddPacketsArrive(routes) })
	c.openingStep("firewall groups", func(c cloud) { c.openedBehindFirewalls(routes) })
	c.openingStep("none notices a detach or the agents' death", func(c cloud) {
		c.endure(1, routes, switchedTo("detach"), bothAgentsKilled)
	})
	c.openingStep("they end with their floating IP", func(c cloud) {
		c.openedUntil(slices.Concat(routes[:4], routes[len(routes)-2:]), func(f *topology.File) { f.Routers[0].FloatingIPs = nil })
	})
}

func (c cloud) oddPacketsArrive(routes []route) {
	for _, r := range routes {
		closed := r
		closed.to = netip.AddrPortFrom(r.to.Addr(), c.FreshPort())
		if forwarded := r.to.Port() != answeringPort; forwarded {
			closed.to = netip.AddrPortFrom(r.to.Addr(), r.to.Port()+1)
		}
		c.whenOpened(r, func() {
			if err := closed.ask(question{Size: shortAnswer}); !errors.Is(err, syscall.ECONNREFUSED) {
				c.Fatalf("%s is not refused: %v", closed, err)
			}
		})
		if r.network == "udp" && r.server.Port != "outside" {
			c.whenOpened(r, func() { c.Must(r.ask(question{Size: 4000})) })
		}
	}
}

// openedUntil checks that connections which have opened in the fast path end with a change.
func (c cloud) openedUntil(routes []route, change func(*topology.File)) {
	conns := make([]net.Conn, len(routes))
	for i, r := range routes {
		c.whenOpened(r, func() {
			conn, err := r.dial()
			c.Must(err)
			c.Cleanup(func() { conn.Close() })
			c.Must(r.askOn(conn, question{Size: shortAnswer}))
			conns[i] = conn
		})
	}
	c.Edit(change)
	for _, conn := range conns {
		c.Must(conn.SetDeadline(time.Time{}))
		_, err := conn.Write([]byte{0, shortAnswer, 0, 0})
		c.Must(err)
	}
	time.Sleep(model.DefaultLease)
	for i, conn := range conns {
		c.Must(conn.SetDeadline(time.Now().Add(100 * time.Millisecond)))
		if n, _ := conn.Read(make([]byte, shortAnswer)); n > 0 {
			c.Errorf("%s goes on", routes[i])
		}
	}
}
