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

type workload struct {
	name    string
	site    *site
	pattern load.Pattern
	// client and server name ports of the topology. From outside, the server is reached by its floating IP.
	client, server string
}

var workloads = []workload{
	{"vxlan-udp", basic, load.Datagrams, "udp-client", "udp-remote"},
	{"vxlan-rr", basic, load.Requests, "tcp-local", "tcp-remote"},
	{"vxlan-bulk", basic, load.Bulk, "tcp-local", "tcp-remote"},
	{"vxlan-crr", basic, load.Connections, "tcp-local", "tcp-remote"},
	{"local-udp", basic, load.Datagrams, "udp-client", "udp-local"},
	{"fip-udp", basic, load.Datagrams, outside, "udp-local"},
	{"fip-rr", basic, load.Requests, outside, "tcp-local"},
	{"fip-vxlan-udp", basic, load.Datagrams, outside, "udp-remote"},
	{"routed-udp", basic, load.Datagrams, "udp-client", "udp-routed"},
	{"vlan-udp", basic, load.Datagrams, "udp-vlan1", "udp-vlan2"},
	{"vxlan6-udp", ipv6, load.Datagrams, "udp-client", "udp-remote"},
	{"dvr-udp", distributed, load.Datagrams, "udp-client", "udp-routed"},
	{"dvr-fip-udp", distributed, load.Datagrams, outside, "udp-routed"},
	{"hybrid-udp", hybrid, load.Datagrams, "udp-client", "udp-remote"},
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
}

// route is a workload's way through a cluster.
type route struct {
	client, server end
	target         netip.Addr
	// nic joins the two ends' nodes, if they differ.
	nic    string
	polled []*lab.VM
}

func (w workload) route(c *lab.Cluster) route {
	r := route{nic: lab.UnderlayNIC}
	locate := func(port string) end {
		vm := c.VM(port)
		if vm.NIC == lab.PolledTap {
			r.polled = append(r.polled, vm)
		}
		return end{vm.Namespace, vm.Addresses[0].Addr(), vm.Node, vm.Device}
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
	r.client = end{c.Outside, lab.OutsideAddress.Addr(), c.Member(router.Node).Node, lab.ExternalNIC}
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
