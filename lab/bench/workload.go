package bench

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"shunt/lab"
	"shunt/lab/load"
)

// outside stands for the machine on the external network where a workload names a port.
const outside = ""

type workload struct {
	name    string
	pattern load.Pattern
	// client and server name ports of the topology. From outside, the server is reached by its floating IP.
	client, server string
}

var workloads = []workload{
	{name: "vxlan-udp", pattern: load.Datagrams, client: "udp-client", server: "udp-remote"},
	{name: "vxlan-rr", pattern: load.Requests, client: "tcp-local", server: "tcp-remote"},
	{name: "vxlan-bulk", pattern: load.Bulk, client: "tcp-local", server: "tcp-remote"},
	{name: "vxlan-crr", pattern: load.Connections, client: "tcp-local", server: "tcp-remote"},
	{name: "local-udp", pattern: load.Datagrams, client: "udp-client", server: "udp-local"},
	{name: "fip-udp", pattern: load.Datagrams, client: outside, server: "udp-local"},
	{name: "fip-rr", pattern: load.Requests, client: outside, server: "tcp-local"},
	{name: "fip-vxlan-udp", pattern: load.Datagrams, client: outside, server: "udp-remote"},
	{name: "routed-udp", pattern: load.Datagrams, client: "udp-client", server: "udp-routed"},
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
	polled         []*lab.VM
}

func (w workload) route(c *lab.Cluster) route {
	var r route
	router := c.Topology.Routers[0]
	locate := func(port string) end {
		if port == outside {
			return end{c.Outside, lab.OutsideAddress.Addr(), c.Member(router.Node).Node, lab.ExternalNIC}
		}
		vm := c.VM(port)
		if vm.NIC == lab.PolledTap {
			r.polled = append(r.polled, vm)
		}
		return end{vm.Namespace, vm.IPv4(), vm.Node, vm.Device}
	}
	r.client = locate(w.client)
	r.server = locate(w.server)
	r.target = r.server.address
	for _, floating := range router.FloatingIPs {
		if w.client == outside && floating.FixedIP == r.server.address {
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
