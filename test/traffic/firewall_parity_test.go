//go:build e2e

package traffic_test

import (
	"bytes"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
)

// sendLarge sends a datagram that takes three fragments.
func (c cloud) sendLarge(from net.Conn) []byte {
	c.Helper()
	datagram := bytes.Repeat([]byte(fmt.Sprintf("%10d", c.FreshPort())), 300)
	_, err := from.Write(datagram)
	c.Must(err)
	return datagram
}

func (c cloud) fragmentedAnswers() {
	var flows []*flow
	for _, server := range servers {
		flows = append(flows, c.open("udp", server), c.open6("udp", server))
	}
	for _, f := range flows {
		c.Must(f.exchange(1))
		c.Must(f.receive(f.client, c.sendLarge(f.server)))
	}
	// The port that the rule still names is the client's.
	c.Edit(func(f *topology.File) {
		first := uint16(flows[0].client.LocalAddr().(*net.UDPAddr).Port)
		for i := range f.SecurityGroup("servers").Rules {
			f.SecurityGroup("servers").Rules[i].Ports = topology.PortRange{Min: first, Max: first}
		}
	})
	for _, f := range flows {
		c.sendLarge(f.server)
	}
	for _, server := range servers {
		c.barrier(c.VM("client"), c.VM(server))
	}
	for _, f := range flows {
		if c.pending(f.client) != nil {
			c.Errorf("%s still carries fragments", f.name)
		}
	}
}

// statelessFragments wants the fragments of a datagram to meet the rule for its port. Only the userspace datapath's
// own conntrack cannot put them together for that.
func (c cloud) statelessFragments() {
	c.Edit(func(f *topology.File) {
		rules := slices.Concat(f.SecurityGroup("barrier").Rules, f.SecurityGroup("servers").Rules,
			[]topology.Rule{{Direction: model.Egress, Protocol: topology.UDP, Ports: topology.PortRange{Min: 5000, Max: 5999}}})
		f.SecurityGroups = append(f.SecurityGroups, topology.SecurityGroup{Name: "stateless", Stateless: true, Rules: rules})
		f.Port("far").SecurityGroups = []string{"stateless"}
	})
	allowed, refused := c.open("udp", "far"), c.connect("udp", c.endpoint("client", c.FreshPort()), c.endpoint("far", 6000))
	c.Must(allowed.exchange(1))
	request := c.sendLarge(allowed.client)
	c.sendLarge(refused.client)
	c.barrier(c.VM("client"), c.VM("far"))
	if far := c.VM("far"); far.Hybrid || far.Node.Datapath == model.KernelDatapath {
		c.Must(allowed.receive(allowed.server, request))
		c.Must(allowed.receive(allowed.client, c.sendLarge(allowed.server)))
	}
	if c.pending(allowed.server) != nil || c.pending(refused.server) != nil {
		c.Error("fragments have passed a rule that cannot have matched them")
	}
}

func pod(vm *lab.VM, address string) identity { return identity{vm.MAC, netip.MustParseAddr(address)} }

func anyAddress() []topology.AddressPair {
	return []topology.AddressPair{{Address: remotePrefix("0.0.0.0/0")}, {Address: remotePrefix("::/0")}}
}

// membersByMAC makes a Kubernetes cluster of the client and the servers: they may use any address, and their group
// lets them talk only to each other. The bystander may use any address too, but is no member.
func (c cloud) membersByMAC() {
	c.Edit(func(f *topology.File) {
		group := topology.SecurityGroup{Name: "nodes"}
		for _, family := range []topology.Family{topology.IPv4, topology.IPv6} {
			for _, direction := range []model.Direction{model.Ingress, model.Egress} {
				group.Rules = append(group.Rules, topology.Rule{
					Direction: direction, Family: family, Protocol: topology.UDP, Ports: topology.PortRange{Min: 9000, Max: 9000}, RemoteGroup: "nodes",
				})
			}
		}
		f.SecurityGroups = append(f.SecurityGroups, group)
		for _, name := range []string{"client", "near", "far"} {
			f.Port(name).SecurityGroups, f.Port(name).AddressPairs = []string{"nodes", "barrier"}, anyAddress()
		}
		f.Port("other").AddressPairs = anyAddress()
	})
	client, other := c.VM("client"), c.VM("other")
	requests, replies := map[string]frames{}, map[string]frames{}
	for _, name := range servers {
		server, strangers, refused := c.VM(name), frames{}, frames{}
		requests[name], replies[name] = frames{}, frames{}
		for _, ends := range [][2]string{{"10.244.1.1", "10.244.2.1"}, {"fd44:1::1", "fd44:2::1"}} {
			from, to, port := pod(client, ends[0]), pod(server, ends[1]), c.FreshPort()
			requests[name]["a request from "+ends[0]] = c.udpFrame(from, to, port, 9000)
			replies[name]["a reply to "+ends[0]] = c.udpFrame(to, from, 9000, port)
			refused["a request to another port from "+ends[0]] = c.udpFrame(from, to, c.FreshPort(), 9001)
			strangers["a stranger's request from "+ends[0]] = c.udpFrame(pod(other, ends[0]), to, c.FreshPort(), 9000)
		}
		c.wire("client", name).wantPassed(requests[name])
		c.wire(name, "client").wantPassed(replies[name])
		c.wire("client", name).wantDropped(refused)
		c.wire("other", name).wantDropped(strangers)
	}
	c.wire("client", "bare").wantDropped(frames{"a request to a stranger": c.udpFrame(identity4(client), identity4(c.VM("bare")), c.FreshPort(), 9000)})

	// A port that has no route to the pod answers by way of a router.
	near, router, port := c.VM("near"), c.VM("bare"), c.FreshPort()
	c.wire("client", "near").wantPassed(frames{"a request": c.udpFrame(pod(client, "10.244.1.1"), identity4(near), port, 9000)})
	c.wire("near", "bare").wantPassed(frames{"a routed reply": c.udpFrame(identity4(near), pod(router, "10.244.1.1"), 9000, port)})

	// Another member's leaving ends no connection. The client's own does, though it may still call out and be answered.
	c.Edit(func(f *topology.File) { f.Port("near").SecurityGroups = []string{"barrier"} })
	c.wire("far", "client").wantPassed(replies["far"])
	c.wire("client", "far").wantPassed(requests["far"])
	rejoin := c.Edit(func(f *topology.File) { f.Port("client").SecurityGroups = []string{"clients", "barrier"} })
	c.wire("far", "client").wantDropped(replies["far"])
	c.wire("client", "far").wantDropped(requests["far"])
	rejoin()
	c.wire("far", "client").wantPassed(replies["far"])
}

// transit has a server forward for addresses that are not its own, so that the addresses do not tell who has opened a
// connection.
func (c cloud) transit() {
	c.Edit(func(f *topology.File) {
		f.Port("near").SecurityGroups, f.Port("near").AddressPairs = []string{"servers", "clients", "barrier"}, anyAddress()
	})
	in, out := c.wire("bare", "near"), c.wire("near", "bare")
	inner, outer := pod(out.from, "10.244.1.1"), pod(in.from, "192.0.2.1")
	a, b, x, y := c.FreshPort(), c.FreshPort(), c.FreshPort(), c.FreshPort()
	inbound, inboundReply := frames{"an inbound request": c.udpFrame(outer, inner, a, b)}, frames{"its reply": c.udpFrame(inner, outer, b, a)}
	outbound, outboundReply := frames{"an outbound request": c.udpFrame(inner, outer, x, y)}, frames{"its reply": c.udpFrame(outer, inner, y, x)}
	in.wantPassed(inbound)
	out.wantPassed(inboundReply)
	out.wantPassed(outbound)
	in.wantPassed(outboundReply)
	c.Edit(func(f *topology.File) { f.SecurityGroup("servers").Rules = nil })
	out.wantDropped(inboundReply)
	in.wantDropped(inbound)
	in.wantPassed(outboundReply)
	out.wantPassed(outbound)
}

// directPlug takes a hybrid-plugged server's tap out of its Linux bridge, and puts it into the integration bridge.
func (c cloud) directPlug() {
	near := c.VM("near")
	move := func(master, from, to string) {
		c.Command(near.Node.Namespace, "sh", "-ec", fmt.Sprintf(`ovs-vsctl del-port %[3]s; ip link set %[1]s %[2]s
			ovs-vsctl add-port br-int %[4]s -- set Interface %[4]s external_ids:iface-id=near`, near.Device, master, from, to))
		c.openTunnel("client", "near")
		c.Must(c.Sync(c.Deadline()))
	}
	move("nomaster", near.SwitchPort(), near.Device)
	defer move("master "+near.LinuxBridge(), near.Device, near.SwitchPort())

	f, in, out := c.open("udp", "near"), c.wire("bare", "near"), c.wire("near", "bare")
	c.Must(f.exchange(batch))
	in.wantPassed(frames{"a request with a rule": c.udpFrame(identity4(in.from), identity4(near), c.FreshPort(), c.FreshPort())})
	in.wantDropped(frames{"a request without one": c.udpFrame(identity4(in.from), identity4(near), c.FreshPort(), 6000)})
	out.wantDropped(frames{"a false source": c.udpFrame(pod(near, "10.0.0.99"), identity4(out.to), c.FreshPort(), 7)})
	c.Edit(func(f *topology.File) { f.SecurityGroup("servers").Rules = nil })
	c.wantSilent(f)
}

// wantSilent checks that the client's flows to the servers carry nothing either way. The server speaks first.
func (c cloud) wantSilent(flows ...*flow) {
	c.Helper()
	for _, f := range flows {
		for _, end := range []net.Conn{f.server, f.client} {
			_, err := f.send(end)
			c.Must(err)
		}
	}
	for _, server := range servers {
		c.barrier(c.VM("client"), c.VM(server))
	}
	for _, f := range flows {
		if request, reply := c.pending(f.server), c.pending(f.client); request != nil || reply != nil {
			c.Errorf("%s still carries the request %q and the reply %q", f.name, request, reply)
		}
	}
}

// hybridRollback leaves the chains as the stock agent writes them: without any rule that looks at a mark.
func (c cloud) hybridRollback() {
	flows := c.openAll()
	for _, f := range flows {
		c.Must(f.exchange(1))
	}
	c.Edit(func(f *topology.File) { f.SecurityGroup("servers").Rules = nil })
	c.killAgents()
	defer c.startAgents()
	for _, member := range c.Members {
		c.Command(member.Namespace, "sh", "-ec", `iptables-save | grep -v '^-A neutron-openvswi-.*connmark' | iptables-restore`)
	}
	c.wantSilent(flows...)
}
