package plan

import (
	"encoding/binary"
	"hash/crc32"
	"maps"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// Rule sends packets that the main table has no route for to another table.
type Rule struct {
	Priority int
	// From and Device, where set, are the packet's source and the device that it came in on.
	From   netip.Prefix
	Device string
	Table  Table
}

// FloatingTable leads from a router namespace to the floating namespace. Each other table that the agent makes has the
// number of its rule's priority.
const FloatingTable Table = 16

// The priorities of rules. A floating IP goes ahead of its subnet's way out.
const (
	FirstFloatingPriority = 32768
	FloatingPriorities    = 40000
	sameScopePriority     = 80000
)

// LinkRange holds the subnets of all Links.
var LinkRange = netip.MustParsePrefix("169.254.64.0/18")

// Link is the veth pair between a router namespace and the floating namespace.
type Link struct {
	// Subnet is a /31. The router namespace has its first address.
	Subnet netip.Prefix
	// LocalMAC and FloatingMAC are zero if there is no pair yet.
	LocalMAC, FloatingMAC model.MAC
}

// ends returns the router namespace's end of the link, and the floating namespace's.
func (c *compiler) ends() (near, far model.Neighbour) {
	end := func(address netip.Addr, mac model.MAC) model.Neighbour {
		if mac == (model.MAC{}) {
			mac = model.MAC(append([]byte{0x02, 0}, address.AsSlice()...))
		}
		return model.Neighbour{Address: address, MAC: mac}
	}
	first := c.Link.Subnet.Addr()
	return end(first, c.Link.LocalMAC), end(first.Next(), c.Link.FloatingMAC)
}

func (c *compiler) linkDevice(name string, own, peer model.Neighbour) Device {
	return Device{
		Name: name, MAC: own.MAC, MTU: c.router.Gateway.MTU,
		Addresses: []netip.Prefix{netip.PrefixFrom(own.Address, c.Link.Subnet.Bits())}, Neighbours: []model.Neighbour{peer},
	}
}

// tableOf numbers a table after an address, as the stock agent does.
func tableOf(address netip.Prefix) Table {
	if address.Addr().Is4() {
		return Table(binary.BigEndian.Uint32(address.Addr().AsSlice()))
	}
	const mask = 1<<30 - 1
	sum := crc32.ChecksumIEEE([]byte(address.String()))
	if sum = sum>>30 ^ sum&mask; sum < FirstFloatingPriority {
		sum += mask
	}
	return Table(sum)
}

func defaultRoute(table Table, device string, via netip.Addr) Route {
	return Route{everywhere(via), []NextHop{{device, via}}, table}
}

func (c *compiler) floatingIPs(central bool) []model.FloatingIP {
	return slices.DeleteFunc(slices.Clone(c.router.FloatingIPs), func(f model.FloatingIP) bool {
		return (f.Placement == model.PlacedCentrally) != central
	})
}

func (c *compiler) routerNamespace() Namespace {
	r := c.router
	view := &model.Router{ID: r.ID, Interfaces: r.Interfaces, FloatingIPs: c.floatingIPs(false)}
	ns := c.newNamespace(r.ID.Namespace(), Distributed, view)
	// What goes to the SNAT namespace leaves by the device that it came in on, and guests must not be told to go there.
	ns.Sysctls = append(ns.Sysctls, model.Sysctl{Path: sendRedirects("all"), Value: "0"})
	for _, port := range r.Interfaces {
		device := newDevice(port.InterfaceDevice(), &port)
		device.Neighbours = c.neighbours(port)
		device.Sysctls = []model.Sysctl{{Path: sendRedirects(device.Name), Value: "0"}}
		ns.Devices = append(ns.Devices, device)
	}
	ns.Routes = c.routes(ns.Devices, nil, quietly)
	for _, port := range r.Interfaces {
		c.leadOut(&ns, port)
	}
	if r.AgentGateway == nil {
		return ns
	}
	view.Gateway = r.Gateway
	near, far := c.ends()
	link := c.linkDevice(r.ID.ToFloatingDevice(), near, far)
	link.External = true
	ns.Devices = append(ns.Devices, link)
	ns.Routes = append(ns.Routes, defaultRoute(FloatingTable, link.Name, far.Address))
	// The stock agent always has this route. Where there is IPv6, it would keep that from the SNAT namespace.
	if c.hasIPv6(link.MTU) && !slices.ContainsFunc(r.Interfaces, model.RouterPort.HasIPv6) {
		ns.Routes = append(ns.Routes, defaultRoute(0, link.Name, far.MAC.LinkLocal()))
	}
	for _, floating := range view.FloatingIPs {
		ns.Rules = append(ns.Rules, Rule{Priority: c.Priorities[floating.Address], From: hostPrefix(floating.FixedIP), Table: FloatingTable})
	}
	return ns
}

// leadOut gives each of the port's subnets its way to the external network.
func (c *compiler) leadOut(ns *Namespace, port model.RouterPort) {
	for _, address := range port.Addresses {
		if c.router.LeavesLocally(port) {
			ns.Rules = append(ns.Rules, Rule{Priority: sameScopePriority, From: address.Masked(), Table: FloatingTable})
			continue
		}
		for _, snat := range c.snatNeighbours(port) {
			if address.Contains(snat.Address) {
				table := tableOf(address)
				ns.Routes = append(ns.Routes, defaultRoute(table, port.InterfaceDevice(), snat.Address))
				ns.Rules = append(ns.Rules, Rule{Priority: int(table), From: address, Table: table})
				break
			}
		}
	}
}

// snatNeighbours returns the addresses that the SNAT namespace has in the port's subnets.
func (c *compiler) snatNeighbours(port model.RouterPort) []model.Neighbour {
	var neighbours []model.Neighbour
	for _, snat := range c.router.SNATPorts {
		for _, address := range snat.Addresses {
			inSubnet := func(own netip.Prefix) bool { return own.Contains(address.Addr()) }
			if snat.Network == port.Network && slices.ContainsFunc(port.Addresses, inSubnet) {
				neighbours = append(neighbours, model.Neighbour{Address: address.Addr(), MAC: snat.MAC})
			}
		}
	}
	return neighbours
}

// neighbours returns the port's static entries. Tenants choose allowed address pairs freely, so one that no entry can
// be made for is no fault of the router's, and none displaces an address of the router's own.
func (c *compiler) neighbours(port model.RouterPort) []model.Neighbour {
	macs := map[netip.Addr]model.MAC{}
	for _, n := range port.Neighbours {
		if IsUnicast(n.Address) && isUnicastMAC(n.MAC) && !c.taken[n.Address] && (n.Address.Is4() || port.HasIPv6()) {
			macs[n.Address] = n.MAC
		}
	}
	for _, n := range c.snatNeighbours(port) {
		macs[n.Address] = n.MAC
	}
	var neighbours []model.Neighbour
	for _, address := range slices.SortedFunc(maps.Keys(macs), netip.Addr.Compare) {
		neighbours = append(neighbours, model.Neighbour{Address: address, MAC: macs[address]})
	}
	return neighbours
}

// snatNamespace returns nil if the node has no SNAT namespace. An HA router keeps running VRRP while it has no gateway.
func (c *compiler) snatNamespace() *Namespace {
	r := c.router
	if !r.HostsSNAT || (r.Gateway == nil && r.VRRP == nil) {
		return nil
	}
	view := &model.Router{ID: r.ID, SNATPorts: r.SNATPorts, Gateway: r.Gateway, FloatingIPs: c.floatingIPs(true)}
	view.VPNConnections = r.VPNConnections
	ns := c.gatewayNamespace(r.ID.SNATNamespace(), SNAT, view, quietly)
	// A connection whose floating IP has gone must not carry on under the gateway's address.
	ns.Sysctls = append(ns.Sysctls, model.Sysctl{Path: "net/netfilter/nf_conntrack_tcp_loose", Value: "0"})
	return &ns
}

// floatingNamespace returns nil if the node does not reach the external network.
func (c *compiler) floatingNamespace() *Namespace {
	r, gateway := c.router, c.router.AgentGateway
	if gateway == nil {
		return nil
	}
	ns := c.newNamespace(gateway.Network.FloatingNamespace(), Floating, &model.Router{ID: r.ID})
	ns.Sysctls = append(ns.Sysctls, model.Sysctl{Path: "net/ipv4/ip_nonlocal_bind", Value: "1"})
	uplink := newDevice(gateway.AgentDevice(), &gateway.RouterPort)
	// The kernel would otherwise wait up to 800 ms before it answers for a floating IP. A delay of one unit can round
	// to zero ticks, and would then never read back as it was written.
	uplink.Sysctls = []model.Sysctl{{Path: "net/ipv4/conf/" + uplink.Name + "/proxy_arp", Value: "1"}, {Path: "net/ipv4/neigh/" + uplink.Name + "/proxy_delay", Value: "2"}}
	near, far := c.ends()
	link := c.linkDevice(r.ID.ToRouterDevice(), far, near)

	// Each router has its own next hops. What is on the link is the same for all.
	table := tableOf(link.Addresses[0])
	ns.Rules = []Rule{{Priority: int(table), Device: link.Name, Table: table}}
	for _, route := range c.routes([]Device{uplink}, &wayOut{gateway, uplink.Name, c.upstream(gateway)}, quietly) {
		if route.NextHops[0].Via.IsValid() {
			route.Table = table
		}
		ns.Routes = append(ns.Routes, route)
	}

	leadIn := func(destination netip.Prefix) {
		ns.Routes = append(ns.Routes, Route{Destination: destination, NextHops: []NextHop{{link.Name, near.Address}}})
	}
	for _, floating := range c.floatingIPs(false) {
		leadIn(hostPrefix(floating.Address))
		if floating.Placement != model.PlacedAhead {
			uplink.Proxied = append(uplink.Proxied, floating.Address)
		}
	}
	for _, port := range r.Interfaces {
		for _, address := range port.Addresses {
			if c.router.LeavesLocally(port) {
				leadIn(address.Masked())
			}
		}
	}
	ns.Devices = []Device{uplink, link}
	return &ns
}
