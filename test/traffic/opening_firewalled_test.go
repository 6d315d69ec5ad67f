//go:build e2e && guest

package traffic_test

import (
	"net"
	"net/netip"
	"slices"
	"time"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab/labtest"
)

// deniedPort is one that the security groups allow, and the firewall group does not.
const deniedPort = 5999

// firewallEveryInterface lets only the clients of the routes open connections, so every answer depends on one.
func firewallEveryInterface(f *topology.File) {
	services := topology.PortRange{Min: answeringPort, Max: deniedPort}
	rules := []topology.FirewallRule{
		{Action: model.FirewallDeny, Protocol: topology.UDP, DestinationPorts: topology.PortRange{Min: deniedPort, Max: deniedPort}},
		{Action: model.FirewallAllow, Protocol: topology.TCP, DestinationPorts: services},
		{Action: model.FirewallAllow, Protocol: topology.UDP, DestinationPorts: services},
	}
	f.FirewallGroups = []topology.FirewallGroup{{Name: "edge", Ingress: rules, Egress: rules}}
	for _, router := range f.Routers {
		for i := range router.Interfaces {
			router.Interfaces[i].FirewallGroup = "edge"
		}
	}
}

func (c cloud) openedBehindFirewalls(routes []route) {
	c.Edit(firewallEveryInterface)
	toNear, toDistributed, fromNear, betweenSubnets := routes[:2], routes[4:6], routes[6:8], routes[10:12]
	c.step("connections open, and their odd packets arrive", func(c cloud) { c.oddPacketsArrive(routes) })
	c.step("an answer that finds no path takes the router", func(c cloud) {
		late := question{Size: shortAnswer, DelayMillis: uint16((model.DefaultLease + time.Second/2).Milliseconds())}
		for _, r := range []route{toNear[1], toDistributed[1], fromNear[1]} {
			c.whenOpened(r, func() { c.Must(r.ask(late)) })
		}
	})
	c.step("trace and watch agree", func(c cloud) { c.deniedByRouter(toNear[1]) })
	c.step("a deny rule ends them", func(c cloud) {
		c.openedUntil(slices.Concat(toNear, toDistributed, betweenSubnets, routes[len(routes)-1:]), func(f *topology.File) {
			group := f.FirewallGroup("edge")
			deny := []topology.FirewallRule{{Action: model.FirewallDeny}}
			group.Ingress, group.Egress = slices.Concat(deny, group.Ingress), slices.Concat(deny, group.Egress)
		})
	})
}

// deniedByRouter sends a datagram to deniedPort while connections open on its path, which is that of UDP to "near".
func (c cloud) deniedByRouter(r route) {
	watch := c.Watch(c.Here.Host, "--port", "near")
	socket := labtest.Value(r.client.ListenPacket("udp", ":0"))(c)
	defer socket.Close()
	c.whenOpened(r, func() {
		labtest.Value(socket.WriteTo([]byte("?"), net.UDPAddrFromAddrPort(netip.AddrPortFrom(r.to.Addr(), deniedPort))))(c)
		c.Must(r.ask(question{Size: shortAnswer}))
	})
	watch.Await("the allowed connection", func(e admin.Event) bool { return e.Fast && e.DestinationPort == answeringPort })
	if events := watch.Events(func(e admin.Event) bool { return e.DestinationPort == deniedPort }); len(events) > 0 {
		c.Errorf("the port has heard of what its router denies: %+v", events)
	}
	for port, want := range map[string]string{
		"5000": "router legacy: allowed by rule edge-ingress-2 of firewall group edge",
		"5999": "router legacy: denied by rule edge-ingress-0 of firewall group edge",
		"6000": "router legacy: no ingress rule of firewall group edge matches",
	} {
		// The command fails for a packet that is dropped.
		output, _ := c.Here.Shunt(c.Deadline(), "trace", "--from", "203.0.113.1", "--to", r.to.Addr().String(), "--proto", "udp", "--port", port)
		c.Must(labtest.Contains(output, want))
	}
}
