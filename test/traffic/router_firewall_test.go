//go:build e2e

package traffic_test

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
	"shunt/lab/labtest"
)

// guardBlue lets everything out of the network blue, and into it only the probes' port. The next port is rejected.
func guardBlue(file *topology.File) {
	ports := func(port uint16) topology.PortRange { return topology.PortRange{Min: port, Max: port} }
	group := topology.FirewallGroup{Name: "edge"}
	for _, family := range []topology.Family{topology.IPv4, topology.IPv6} {
		group.Egress = append(group.Egress, topology.FirewallRule{Action: model.FirewallAllow, Family: family})
		for _, protocol := range []topology.Protocol{topology.TCP, topology.UDP} {
			group.Ingress = append(group.Ingress,
				topology.FirewallRule{Action: model.FirewallAllow, Family: family, Protocol: protocol, DestinationPorts: ports(routerProbePort)},
				topology.FirewallRule{Action: model.FirewallReject, Family: family, Protocol: protocol, DestinationPorts: ports(routerProbePort + 1)})
		}
		group.Ingress = append(group.Ingress,
			topology.FirewallRule{Action: model.FirewallAllow, Family: family, Protocol: topology.ICMP},
			topology.FirewallRule{Action: model.FirewallAllow, Family: family, Enabled: new(false)})
	}
	file.FirewallGroups = append(file.FirewallGroups, group)
	file.Router("r1").Interface("blue").FirewallGroup = "edge"
}

func TestRouterFirewallGroups(t *testing.T) {
	options := lab.Options{Accelerate: true, NIC: lab.Tap, L2Population: true, Config: distributedRouting + "[DEFAULT]\nha_vrrp_advert_int = 1\n"}
	r := newRouterLabWith(t, options, addFloatingGateways)
	r.Must(r.AwaitFastPath(r.Deadline(), true))
	for _, port := range []int{routerProbePort + 1, routerProbePort + 2} {
		r.serve("near", port)
	}
	for _, kind := range []string{"legacy", "HA", "distributed"} {
		r.step(kind, func(r *routerLab) {
			r.router().Distributed = kind == "distributed"
			if kind == "HA" {
				r.Topology.Networks = append(r.Topology.Networks, topology.Network{Name: "election", Type: model.NetworkVXLAN, VNI: 9})
				r.router().Node, r.router().HA = "", &topology.HA{Nodes: []string{"node1"}, Network: "election", VRID: 1}
			}
			r.Reapply()
			r.firstRulesDecide()
			r.deniedWhileFast()
			r.firewallGroupDown()
		})
	}
}

func (r *routerLab) firstRulesDecide() {
	paths := [][3]string{{"outside", "203.0.113.10", "203.0.113.1"}, {"outside", "[fd00:1::10]", "2001:db8::1"}, {"green1", "10.1.0.10", "10.2.0.10"}}
	var earlier []*labtest.Probe
	for _, path := range paths {
		earlier = append(earlier, r.reaches(path[0], "tcp", path[1]+":7002", "near:7002", path[2]))
	}
	guardBlue(r.Topology)
	r.Reapply()
	for i, path := range paths {
		if path[0] == "green1" && r.router().Distributed {
			r.alive(earlier[i])
			r.Must(labtest.Contains(r.RouterStatus("r1").Warnings[0], "do not filter the traffic between the networks"))
			continue
		}
		r.reaches(path[0], "tcp", path[1]+":7000", "near", path[2])
		r.Await(func() error {
			_, err := r.dial(path[0], "udp", path[1]+":7001", routerSilence)
			// A distributed router's own namespace has no route by which to answer the outside.
			return labtest.Equal(errors.Is(err, syscall.ECONNREFUSED), i > 0 || !r.router().Distributed)
		})
		r.blocked(path[0], path[1]+":7001")
		r.broken(earlier[i])
		r.blocked(path[0], path[1]+":7002")
	}
	// A rule that iptables spelt otherwise would be written again and again.
	r.expectText("the dry run", labtest.Value(r.Here.Shunt(r.Deadline(), "check", "--diff", "--agent", "l3-agent", "--topology", lab.TopologyPath,
		"--config-file", lab.ConfigPath))(r), false, "edge", "iv4", "iv6", "l3-agent-dropped")
	groups := r.RouterStatus("r1").FirewallGroups
	r.Must(labtest.Equal(len(groups) == 1 && groups[0].Status == model.FirewallActive && groups[0].IngressRules == 10, true))
}

func (r *routerLab) deniedWhileFast() {
	listener := labtest.Value(r.At("near").Listen("tcp", ":7003"))(r)
	defer listener.Close()
	group := r.Topology.FirewallGroup("edge")
	group.Ingress = append(group.Ingress, topology.FirewallRule{Action: model.FirewallAllow})
	r.Reapply()
	client := labtest.Value(r.Outside.Dial(r.Deadline(), "tcp", "203.0.113.10:7003"))(r)
	defer client.Close()
	server := labtest.Value(listener.Accept())(r)
	defer server.Close()
	responder := labtest.Value(r.At("near").ListenPacket("udp4", ":7003"))(r)
	defer responder.Close()
	caller := labtest.Value(r.Outside.Dial(r.Deadline(), "udp", "203.0.113.10:7003"))(r)
	defer caller.Close()
	r.Must(errors.Join(responder.SetDeadline(time.Now().Add(labtest.Patience)), caller.SetDeadline(time.Now().Add(labtest.Patience))))
	labtest.Value(caller.Write([]byte("?")))(r)
	_, peer, err := responder.ReadFrom(make([]byte, 1))
	r.Must(err)
	labtest.Value(responder.WriteTo([]byte("!"), peer))(r)
	labtest.Value(caller.Read(make([]byte, 1)))(r)
	bystander := r.reaches("near", "tcp", "198.18.0.1", "outside", "203.0.113.10")
	var denied []*labtest.Probe
	for _, network := range []string{"tcp", "udp"} {
		denied = append(denied, r.accelerated(r.reaches("outside", network, "203.0.113.10", "near", "203.0.113.1")))
	}

	deny := topology.FirewallRule{Action: model.FirewallDeny, Source: topology.Prefix{Prefix: netip.MustParsePrefix("203.0.113.0/24")}}
	group.Ingress = append([]topology.FirewallRule{deny}, group.Ingress...)
	r.Reapply()
	// The egress rules would let the server open the connection anew, backwards.
	labtest.Value(server.Write([]byte("?")))(r)
	labtest.Value(responder.WriteTo([]byte("?"), peer))(r)
	for _, conn := range []net.Conn{client, caller} {
		r.Must(conn.SetReadDeadline(time.Now().Add(routerSilence)))
		if _, err := conn.Read(make([]byte, 1)); err == nil {
			r.Fatalf("the %s server still reaches its client", conn.LocalAddr().Network())
		}
	}
	for _, conn := range denied {
		r.broken(conn)
	}
	r.accelerated(bystander)

	group.Ingress = group.Ingress[1:]
	r.Reapply()
	r.Must(client.SetReadDeadline(time.Now().Add(labtest.Patience)))
	labtest.Value(client.Read(make([]byte, 1)))(r)
}

func (r *routerLab) firewallGroupDown() {
	open := []*labtest.Probe{
		r.reaches("near", "tcp", "198.18.0.1", "outside", "203.0.113.10"), r.reaches("spare", "udp", "203.0.113.1", "outside", "203.0.113.2"),
	}
	r.Topology.FirewallGroup("edge").AdminUp = new(false)
	r.Reapply()
	for _, conn := range open {
		r.broken(conn)
	}
	r.reaches("green1", "tcp", "198.18.0.1", "outside", "203.0.113.2")
	r.Must(labtest.Equal(r.RouterStatus("r1").FirewallGroups[0].Status, model.FirewallDown))
}
