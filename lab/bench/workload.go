package bench

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/load"
)

// outside stands for the machine on the external network where a workload names a port.
const outside = ""

// headline is the workload that a report shows first.
const headline = "mix"

type workload struct {
	name    string
	site    *site
	pattern load.Pattern
	// client and server name ports of the topology. From outside, the server is reached by its floating IP.
	client, server string
	// flows is the size of a crowd, or of the one in a mix.
	flows int
	// unconfirmed has OVS do something to the packets that the fast path does not predict.
	unconfirmed bool
	// limited says that its ports have rate limits, which keep them on OVS on the userspace datapath.
	limited bool
	// metered gives the router metering labels.
	metered bool
	// firewalled gives the router a firewall group.
	firewalled bool
	// logged has its ports' connections logged.
	logged bool
	// native says that the server's node has native XDP on its uplink.
	native bool
}

var workloads = []workload{
	{name: "vxlan-udp", site: basic, pattern: load.Datagrams, client: "client", server: "remote"},
	{name: "vxlan-rr", site: basic, pattern: load.Requests, client: "client", server: "remote"},
	{name: "vxlan-bulk", site: basic, pattern: load.Bulk, client: "client", server: "remote"},
	{name: "vxlan-crr", site: basic, pattern: load.Connections, client: "client", server: "remote"},
	{name: "vxlan-dns", site: basic, pattern: load.Queries, client: "client", server: "remote"},
	{name: "local-udp", site: basic, pattern: load.Datagrams, client: "client", server: "local"},
	{name: "fip-udp", site: basic, pattern: load.Datagrams, client: outside, server: "local"},
	{name: "fip-metered-udp", site: basic, pattern: load.Datagrams, client: outside, server: "local", metered: true},
	{name: "fip-rr", site: basic, pattern: load.Requests, client: outside, server: "local"},
	{name: "fip-crr", site: basic, pattern: load.Connections, client: outside, server: "local"},
	{name: "fip-firewalled-udp", site: basic, pattern: load.Datagrams, client: outside, server: "local", firewalled: true},
	{name: "fip-firewalled-crr", site: basic, pattern: load.Connections, client: outside, server: "local", firewalled: true},
	{name: "fip-vxlan-udp", site: basic, pattern: load.Datagrams, client: outside, server: "remote"},
	{name: "routed-udp", site: basic, pattern: load.Datagrams, client: "client", server: "routed"},
	{name: "vlan-udp", site: basic, pattern: load.Datagrams, client: "vlan1", server: "vlan2"},
	{name: "snat-udp", site: basic, pattern: load.Datagrams, client: "client", server: outside},
	{name: "snat-crr", site: basic, pattern: load.Connections, client: "client", server: outside},
	{name: "miss-udp", site: basic, pattern: load.Datagrams, client: "client", server: "remote", unconfirmed: true},
	// The crowds come last, because their leases outlast them and would leave the others no room.
	{name: "vxlan-udp-4k", site: basic, pattern: load.Crowd, client: "client", server: "remote", flows: 1 << 12},
	{name: "vxlan-udp-64k", site: basic, pattern: load.Crowd, client: "client", server: "remote", flows: 1 << 16},
	// It follows the crowd of its size, whose flows it takes over.
	{name: headline, site: basic, pattern: load.Mix, client: "client", server: "remote", flows: 1 << 16},
	{name: "mix-logged", site: basic, pattern: load.Mix, client: "client", server: "remote", flows: 1 << 16, logged: true},
	{name: "vxlan6-udp", site: ipv6, pattern: load.Datagrams, client: "client", server: "remote"},
	{name: "dvr-udp", site: distributed, pattern: load.Datagrams, client: "client", server: "routed"},
	{name: "dvr-crr", site: distributed, pattern: load.Connections, client: "client", server: "routed"},
	{name: "dvr-fip-udp", site: distributed, pattern: load.Datagrams, client: outside, server: "routed"},
	{name: "dvr-snat-udp", site: distributed, pattern: load.Datagrams, client: "masqueraded", server: outside},
	{name: "limited-udp", site: kinds, pattern: load.Datagrams, client: "limited1", server: "limited2", limited: true},
	{name: "trunk-udp", site: kinds, pattern: load.Datagrams, client: "trunk1", server: "trunk2"},
	{name: "geneve-udp", site: kinds, pattern: load.Datagrams, client: "geneve1", server: "geneve2"},
	{name: "gre-udp", site: kinds, pattern: load.Datagrams, client: "gre1", server: "gre2"},
	{name: "vxlan-icmp", site: kinds, pattern: load.Pings, client: "client", server: "remote"},
	{name: "xdp-udp", site: direct, pattern: load.Datagrams, client: "behind-tc", server: "behind-xdp", native: true},
	{name: "tc-udp", site: direct, pattern: load.Datagrams, client: "behind-xdp", server: "behind-tc"},
	{name: "hybrid-udp", site: hybrid, pattern: load.Datagrams, client: "client", server: "remote"},
	{name: "hybrid-rr", site: hybrid, pattern: load.Requests, client: "client", server: "remote"},
	{name: "hybrid-crr", site: hybrid, pattern: load.Connections, client: "client", server: "remote"},
}

// leastHits is how many packets of so many operations the fast path must forward for a measurement to be one of it.
func (w workload) leastHits(operations uint64) uint64 {
	switch {
	case w.unconfirmed, w.pattern == load.Queries, w.pattern == load.Crowd && w.flows >= model.DefaultMaxFlows:
		// These flows are never leased, or their leases end before their next packet.
		return 0
	case w.pattern == load.Connections:
		// Most of a short connection is its handshakes, which take OVS.
		return 1
	}
	return operations * 9 / 10
}

// Names returns the names of all workloads, in the order in which they run.
func Names() []string {
	names := make([]string, len(workloads))
	for i, w := range workloads {
		names[i] = w.name
	}
	return names
}

// choose returns the named workloads, or all if there are no names.
func choose(names []string) ([]workload, error) {
	for _, name := range names {
		if !slices.Contains(Names(), name) {
			return nil, fmt.Errorf("there is no workload %q; choose from: %s", name, strings.Join(Names(), ", "))
		}
	}
	return slices.DeleteFunc(slices.Clone(workloads), func(w workload) bool {
		return len(names) > 0 && !slices.Contains(names, w.name)
	}), nil
}

// end is the client or the server of a workload, with the place where its packets enter the switches.
type end struct {
	*lab.Namespace
	address netip.Addr
	node    *lab.Node
	device  string
	// guestNIC is the device that has the address.
	guestNIC string
}

// route is a workload's way through a cluster.
type route struct {
	client, server end
	target         netip.Addr
	// nic joins the two ends' nodes, if they differ.
	nic    string
	polled []*lab.VM
	native bool
}

func (w workload) route(c *lab.Cluster) route {
	r := route{nic: lab.UnderlayNIC, native: w.native && c.Datapath == model.KernelDatapath}
	locate := func(port string) end {
		vm := c.VM(port)
		if vm.NIC == lab.PolledTap {
			r.polled = append(r.polled, vm)
		}
		if subports := c.Topology.Port(port).Subports; len(subports) > 0 && hasVLANDevices(c) {
			return end{vm.Namespace, c.Topology.Port(subports[0].Port).Addresses[0], vm.Node, vm.Device, lab.SubportNIC(subports[0].VLAN)}
		}
		return end{vm.Namespace, vm.Addresses[0].Addr(), vm.Node, vm.Device, lab.GuestNIC}
	}
	locateOutside := func() end {
		return end{c.Outside, lab.OutsideAddress.Addr(), c.Member(c.Topology.Routers[0].Node).Node, lab.ExternalNIC, lab.GuestNIC}
	}
	if w.server == outside {
		r.client, r.server = locate(w.client), locateOutside()
		r.target = r.server.address
		return r
	}
	r.server = locate(w.server)
	r.target = r.server.address
	if c.Topology.Network(c.Topology.Port(w.server).Network).Type == model.NetworkVLAN {
		r.nic = lab.ExternalNIC
	}
	if w.client != outside {
		r.client = locate(w.client)
		return r
	}

	router := c.Topology.Routers[0]
	r.client = locateOutside()
	if router.Distributed {
		r.client.node = r.server.node
	}
	for _, floating := range router.FloatingIPs {
		if floating.FixedIP == r.server.address {
			r.target = floating.Address
		}
	}
	return r
}

func (r route) path(port uint16) load.Path {
	return load.Path{
		Client: r.client.Namespace, Server: r.server.Namespace,
		Target: netip.AddrPortFrom(r.target, port), Polled: r.polled,
	}
}
