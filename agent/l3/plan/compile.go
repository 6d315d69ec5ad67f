package plan

import (
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// Compiler holds what the plans of all routers depend on.
type Compiler struct {
	Settings *model.RouterSettings
	// Accelerated has floating IPs keep a connection's source port, so that the fast path can predict it.
	Accelerated bool
	// Extensions add their rules in this order.
	Extensions []Extension
}

// compiler holds what all of one plan's namespaces are made from.
type compiler struct {
	Compiler
	vetter
	Facts
	router *model.Router
}

// Compile returns the plan for r. An error means that r must be left as it is.
func (c Compiler) Compile(r *model.Router, facts Facts) (*Plan, error) {
	plan := &Plan{FloatingIPs: map[model.FloatingIPID]model.FloatingIPStatus{}}
	v := vetter{plan: plan, ipv6: facts.IPv6, taken: map[netip.Addr]bool{}, devices: map[string]model.PortID{}}
	services := r.Services
	r, err := v.vet(r)
	if err != nil {
		return nil, err
	}
	r.Services = v.services(services, r, facts.MissingHelpers)
	plan.Router, plan.Verdict = r, model.Accelerate()
	if err := (&compiler{c, v, facts, r}).namespaces(); err != nil {
		return nil, err
	}
	return plan, nil
}

func (c *compiler) namespaces() error {
	plan, r := c.plan, c.router
	// What a router cannot do as a whole, none of its namespaces can: only this one has something to warn of.
	plan.Namespace = c.gatewayNamespace(r.ID.Namespace(), Centralized, r, plan.warn)
	withVRRP := &plan.Namespace
	if r.Distributed {
		plan.Namespace, plan.SNAT, plan.Floating = c.routerNamespace(), c.snatNamespace(), c.floatingNamespace()
		withVRRP = plan.SNAT
	}
	if r.VRRP != nil {
		if err := c.addVRRP(withVRRP); err != nil {
			return err
		}
	}
	c.warnOfFirewalls()
	for _, ns := range plan.Namespaces() {
		c.addDefaults(ns)
		c.publish(ns)
		ns.Logged = LogPoints(ns.View, ns.Role)
		c.extend(ns)
	}
	return nil
}

// addDefaults undoes what the router has set as another kind: it keeps its namespace and devices when it is converted.
func (c *compiler) addDefaults(ns *Namespace) {
	if ns.Role == Centralized {
		ns.Defaults = []string{sendRedirects("all")}
	}
	for i := range ns.Devices {
		d := &ns.Devices[i]
		if ns.Role == Centralized {
			d.Defaults = []string{sendRedirects(d.Name)}
		}
		if ns.VRRP == nil && ns.Role != Floating && d.Port != "" && c.hasIPv6(d.MTU) {
			// These are what virtualize sets.
			if d.External {
				d.Defaults = append(d.Defaults, d.ipv6Sysctl("forwarding", "").Path)
			} else {
				d.Defaults = append(d.Defaults, d.ipv6Sysctl("accept_ra", "").Path)
			}
		}
	}
}

func sendRedirects(device string) string { return "net/ipv4/conf/" + device + "/send_redirects" }

const (
	ipv6Forwarding = "net/ipv6/conf/all/forwarding"
	// addressGeneration is 1 where the kernel is to give devices no link-local address.
	addressGeneration = "net/ipv6/conf/all/addr_gen_mode"
)

func (c *compiler) newNamespace(name string, role Role, view *model.Router) Namespace {
	view.Services = c.router.Services
	ns := Namespace{Name: name, Role: role, View: view, Sysctls: []model.Sysctl{
		{Path: "net/ipv4/conf/all/promote_secondaries", Value: "1"},
		{Path: "net/ipv4/conf/all/arp_ignore", Value: "1"},
		{Path: "net/ipv4/conf/all/arp_announce", Value: "2"},
		{Path: "net/ipv4/ip_forward", Value: "1"},
	}}
	if c.IPv6 {
		ns.Sysctls = append(ns.Sysctls, model.Sysctl{Path: ipv6Forwarding, Value: "1"}, model.Sysctl{Path: addressGeneration, Value: "0"})
	}
	return ns
}

// gatewayNamespace returns a namespace with all of view's ports: a centralized router, or an SNAT namespace.
func (c *compiler) gatewayNamespace(name string, role Role, view *model.Router, warn warner) Namespace {
	ns := c.newNamespace(name, role, view)
	for _, port := range view.Interfaces {
		ns.Devices = append(ns.Devices, newDevice(port.InterfaceDevice(), &port))
	}
	for _, port := range view.SNATPorts {
		if role == SNAT {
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
	device.External = true
	for _, floating := range r.FloatingIPs {
		device.Addresses = append(device.Addresses, hostPrefix(floating.Address))
	}
	if ipv6 {
		// Without a known IPv6 next hop, the default route has to come from the upstream router's advertisements.
		acceptRA := "2"
		if slices.ContainsFunc(upstream, netip.Addr.Is6) {
			acceptRA = "0"
		}
		device.Sysctls = []model.Sysctl{device.ipv6Sysctl("accept_ra", acceptRA)}
	}
	return device
}

func (d *Device) ipv6Sysctl(name, value string) model.Sysctl {
	return model.Sysctl{Path: "net/ipv6/conf/" + d.Name + "/" + name, Value: value}
}

func hostPrefix(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }
