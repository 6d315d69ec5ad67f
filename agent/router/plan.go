// Package router compiles a router into what its namespaces should hold: devices, addresses, routes and daemons.
package router

import (
	"fmt"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// Plan is what the node should hold of a router, apart from iptables rules.
type Plan struct {
	// Router is the part of the router that can be built: sorted, with every value checked, and without the
	// interfaces that are down. Other compilers start from it.
	Router *model.Router
	// Namespace is the router's own, which every router has.
	Namespace
	// Central is set where a distributed router has its gateway, and Floating where it has a way out of its own.
	// Floating is this router's share of a namespace that the node's other routers use too.
	Central, Floating *Namespace
	// FloatingIPs holds the status of every floating IP, those left out too, once the plan is in force.
	FloatingIPs map[model.FloatingIPID]model.FloatingIPStatus
	// Warnings name what was left out, and why.
	Warnings []string
}

// Namespaces returns the plan's namespaces, the router's own first.
func (p *Plan) Namespaces() []*Namespace {
	return slices.DeleteFunc([]*Namespace{&p.Namespace, p.Central, p.Floating}, func(ns *Namespace) bool { return ns == nil })
}

// HA returns the node's part in the router's election, whichever namespace has it, or nil.
func (p *Plan) HA() *Election {
	if p.Central != nil {
		return p.Central.Election
	}
	return p.Election
}

// Namespace is what one network namespace should hold.
type Namespace struct {
	Name string
	Part model.RouterPart
	// View is the router that this namespace amounts to, with its own ports and floating IPs only.
	View    *model.Router
	Sysctls []Sysctl
	Devices []Device
	// Routes are in an order in which they can be added.
	Routes  []Route
	Rules   []Rule
	Daemons []model.Daemon
	// Election is set if keepalived holds the namespace's addresses and routes.
	Election *Election
}

// Facts are what a plan depends on besides the router and the settings.
type Facts struct {
	IPv6 bool

	// Link and Priorities are needed for a router with an agent gateway. Priorities has the priority of the routing
	// rule for each floating IP that is not placed centrally.
	Link       Link
	Priorities map[netip.Addr]int

	// Connected says that the HA port has its network's VLAN, Electing that keepalived runs on it, and Primary that
	// keepalived has taken the router's addresses.
	Connected, Electing, Primary bool
}

// Sysctl is a kernel setting, named by its path below /proc/sys.
type Sysctl struct{ Path, Value string }

// Device is a network device of a router.
type Device struct {
	Name string
	// Port is empty for an end of a Link. Every other device is plugged into the integration bridge.
	Port model.PortID
	MAC  model.MAC
	// MTU is zero if the device keeps its own.
	MTU       int
	Addresses []netip.Prefix
	// Virtual are the addresses that keepalived gives the device on the primary.
	Virtual []netip.Prefix
	// Proxied are floating IPs that lie behind the device, and that it announces.
	Proxied    []netip.Addr
	Neighbours []model.Neighbour
	Sysctls    []Sysctl
	// External says that the namespace's translated traffic goes through the device. Ingress and Egress then police
	// what it receives for an address and sends from one.
	External        bool
	Ingress, Egress map[netip.Addr]Policer
}

// Policer is a token bucket that drops what exceeds it.
type Policer struct{ BytesPerSecond, BurstBytes uint32 }

// compiler holds what all of a plan's namespaces are made from.
type compiler struct {
	vetter
	Facts
	router   *model.Router
	settings *model.RouterSettings
}

// Compile returns the plan for r. An error means that r must be left as it is.
func Compile(r *model.Router, settings *model.RouterSettings, facts Facts) (*Plan, error) {
	plan := &Plan{FloatingIPs: map[model.FloatingIPID]model.FloatingIPStatus{}}
	v := vetter{plan: plan, ipv6: facts.IPv6, taken: map[netip.Addr]bool{}, devices: map[string]model.PortID{}}
	r, err := v.vet(r)
	if err != nil {
		return nil, err
	}
	c := compiler{v, facts, r, settings}
	plan.Router = r
	// What a router cannot do as a whole, none of its parts can: only this namespace has something to warn of.
	plan.Namespace = c.gatewayNamespace(r.ID.Namespace(), model.PartWhole, r, plan.warn)
	elected := &plan.Namespace
	if r.Distributed {
		plan.Namespace, plan.Central, plan.Floating = c.local(), c.central(), c.floating()
		elected = plan.Central
	}
	if r.VRRP != nil {
		if err := c.elect(elected); err != nil {
			return nil, err
		}
	}
	// A local part serves the node's guests whoever is primary.
	plan.Daemons = StoppedDaemons(r.ID, settings)
	if plan.Election == nil || plan.Election.State == model.HAPrimary {
		plan.Daemons = daemons(r, settings, facts.IPv6)
	}
	return plan, nil
}

func (p *Plan) warn(format string, args ...any) {
	p.Warnings = append(p.Warnings, fmt.Sprintf(format, args...))
}

const (
	ipv6Forwarding = "net/ipv6/conf/all/forwarding"
	// addressGeneration is 1 where the kernel is to give devices no link-local address.
	addressGeneration = "net/ipv6/conf/all/addr_gen_mode"
)

func (c *compiler) newNamespace(name string, part model.RouterPart, view *model.Router) Namespace {
	ns := Namespace{Name: name, Part: part, View: view, Sysctls: []Sysctl{
		{"net/ipv4/conf/all/promote_secondaries", "1"},
		{"net/ipv4/conf/all/arp_ignore", "1"},
		{"net/ipv4/conf/all/arp_announce", "2"},
		{"net/ipv4/ip_forward", "1"},
	}}
	if c.IPv6 {
		ns.Sysctls = append(ns.Sysctls, Sysctl{ipv6Forwarding, "1"}, Sysctl{addressGeneration, "0"})
	}
	return ns
}

// gatewayNamespace returns a namespace with all of view's ports: a whole router, or a central part.
func (c *compiler) gatewayNamespace(name string, part model.RouterPart, view *model.Router, warn warner) Namespace {
	ns := c.newNamespace(name, part, view)
	for _, port := range view.Interfaces {
		ns.Devices = append(ns.Devices, newDevice(port.InterfaceDevice(), &port))
	}
	for _, port := range view.SNATPorts {
		if part == model.PartCentral {
			ns.Devices = append(ns.Devices, newDevice(port.SNATDevice(), &port))
		}
	}
	var way *wayOut
	if gateway := view.Gateway; gateway != nil {
		way = &wayOut{gateway, gateway.Device(), c.upstream(gateway)}
		ns.Devices = append(ns.Devices, gatewayDevice(view, way.upstream, c.hasIPv6(gateway.MTU)))
	}
	ns.Routes = c.routes(ns.Devices, way, warn)
	return ns
}

// hasIPv6 reports whether a device with that MTU has IPv6.
func (c *compiler) hasIPv6(mtu int) bool { return c.IPv6 && (mtu == 0 || mtu >= minIPv6MTU) }

func newDevice(name string, port *model.RouterPort) Device {
	return Device{Name: name, Port: port.ID, MAC: port.MAC, MTU: port.MTU, Addresses: slices.Clone(port.Addresses)}
}

func gatewayDevice(r *model.Router, upstream []netip.Addr, ipv6 bool) Device {
	device := newDevice(r.Gateway.Device(), &r.Gateway.RouterPort)
	device.translate(r.FloatingIPs)
	for _, address := range r.Gateway.Addresses {
		if address.Addr().Is4() {
			device.police(address.Addr(), r.Gateway.Limits)
		}
	}
	for _, floating := range r.FloatingIPs {
		device.Addresses = append(device.Addresses, hostPrefix(floating.Address))
	}
	if ipv6 {
		// Without a known IPv6 next hop, the default route has to come from the upstream router's advertisements.
		acceptRA := "2"
		if slices.ContainsFunc(upstream, netip.Addr.Is6) {
			acceptRA = "0"
		}
		device.Sysctls = []Sysctl{device.ipv6Sysctl("accept_ra", acceptRA)}
	}
	return device
}

func (d *Device) ipv6Sysctl(name, value string) Sysctl {
	return Sysctl{"net/ipv6/conf/" + d.Name + "/" + name, value}
}

// translate makes d the device that the floating IPs' traffic goes through.
func (d *Device) translate(floatingIPs []model.FloatingIP) {
	d.External, d.Ingress, d.Egress = true, map[netip.Addr]Policer{}, map[netip.Addr]Policer{}
	for _, floating := range floatingIPs {
		d.police(floating.Address, floating.Limits)
	}
}

func (d *Device) police(addr netip.Addr, limits model.RateLimits) {
	if limits.Ingress.Kbps != 0 {
		d.Ingress[addr] = newPolicer(limits.Ingress)
	}
	if limits.Egress.Kbps != 0 {
		d.Egress[addr] = newPolicer(limits.Egress)
	}
}

// newPolicer uses tc's units, as the stock agent does: a kilobit is 1,000 bits in a rate and 1,024 in a size.
func newPolicer(limit model.RateLimit) Policer {
	const (
		maxBytes = 1<<32 - 1
		// The kernel takes the burst as a time, in 32 bits of 64 ns.
		maxBurstSeconds = 250
	)
	burstKbits := uint64(limit.BurstKbits)
	if burstKbits == 0 {
		burstKbits = max(1, uint64(limit.Kbps)*8/10)
	}
	rate := min(uint64(limit.Kbps)*1000/8, maxBytes)
	return Policer{uint32(rate), uint32(min(burstKbits*1024/8, rate*maxBurstSeconds, maxBytes))}
}

func hostPrefix(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }
