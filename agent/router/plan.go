// Package router compiles a router into what its namespace should hold: devices, addresses, routes and daemons.
package router

import (
	"fmt"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// Plan is what a router's namespace should hold, apart from its iptables rules.
type Plan struct {
	// Router is the part of the router that can be built: sorted, with every value checked, and without the
	// interfaces that are down. Other compilers start from it.
	Router  *model.Router
	Sysctls []Sysctl
	Devices []Device
	// Routes are in an order in which they can be added.
	Routes  []Route
	Daemons []Daemon
	// FloatingIPs holds the status of every floating IP, those left out too, once the plan is in force.
	FloatingIPs map[model.FloatingIPID]model.FloatingIPStatus
	// Warnings name what was left out, and why.
	Warnings []string
}

// Sysctl is a kernel setting, named by its path below /proc/sys.
type Sysctl struct{ Path, Value string }

// Device is a router port's network device.
type Device struct {
	Name string
	Port model.PortID
	MAC  model.MAC
	// MTU is zero if the device keeps its own.
	MTU       int
	Addresses []netip.Prefix
	Sysctls   []Sysctl
	// Ingress and Egress police what the device receives for an address and sends from one.
	Ingress, Egress map[netip.Addr]Policer
}

// Policer is a token bucket that drops what exceeds it.
type Policer struct{ BytesPerSecond, BurstBytes uint32 }

// Compile returns the plan for r on a node that has IPv6 or not. An error means that r must be left as it is.
func Compile(r *model.Router, settings *model.RouterSettings, ipv6 bool) (*Plan, error) {
	plan := &Plan{FloatingIPs: map[model.FloatingIPID]model.FloatingIPStatus{}}
	v := vetter{plan: plan, ipv6: ipv6, taken: map[netip.Addr]bool{}, devices: map[string]model.PortID{}}
	r, err := v.vet(r)
	if err != nil {
		return nil, err
	}
	plan.Router = r
	plan.Sysctls = []Sysctl{
		{"net/ipv4/conf/all/promote_secondaries", "1"},
		{"net/ipv4/conf/all/arp_ignore", "1"},
		{"net/ipv4/conf/all/arp_announce", "2"},
		{"net/ipv4/ip_forward", "1"},
	}
	if ipv6 {
		plan.Sysctls = append(plan.Sysctls, Sysctl{"net/ipv6/conf/all/forwarding", "1"})
	}
	for _, port := range r.Interfaces {
		plan.Devices = append(plan.Devices, newDevice(port.InterfaceDevice(), &port))
	}
	var upstream []netip.Addr
	if r.Gateway != nil {
		ipv6 := ipv6 && (r.Gateway.MTU == 0 || r.Gateway.MTU >= minIPv6MTU)
		upstream = upstreamRouters(r.Gateway, settings.IPv6Gateway, ipv6)
		plan.Devices = append(plan.Devices, gatewayDevice(r, upstream, ipv6))
	}
	plan.addRoutes(upstream, &v)
	plan.Daemons = daemons(r, settings, ipv6)
	return plan, nil
}

func (p *Plan) warn(format string, args ...any) {
	p.Warnings = append(p.Warnings, fmt.Sprintf(format, args...))
}

func newDevice(name string, port *model.RouterPort) Device {
	return Device{Name: name, Port: port.ID, MAC: port.MAC, MTU: port.MTU, Addresses: slices.Clone(port.Addresses)}
}

func gatewayDevice(r *model.Router, upstream []netip.Addr, ipv6 bool) Device {
	device := newDevice(r.Gateway.Device(), &r.Gateway.RouterPort)
	device.Ingress, device.Egress = map[netip.Addr]Policer{}, map[netip.Addr]Policer{}
	for _, address := range r.Gateway.Addresses {
		if address.Addr().Is4() {
			device.police(address.Addr(), r.Gateway.Limits)
		}
	}
	for _, floating := range r.FloatingIPs {
		device.Addresses = append(device.Addresses, hostPrefix(floating.Address))
		device.police(floating.Address, floating.Limits)
	}
	if ipv6 {
		// Without a known IPv6 next hop, the default route has to come from the upstream router's advertisements.
		acceptRA := "2"
		if slices.ContainsFunc(upstream, netip.Addr.Is6) {
			acceptRA = "0"
		}
		device.Sysctls = []Sysctl{{"net/ipv6/conf/" + device.Name + "/accept_ra", acceptRA}}
	}
	return device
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
