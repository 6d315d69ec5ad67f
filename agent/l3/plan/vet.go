package plan

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"shunt/agent/model"
)

// IDs end up in file names, device names, iptables rules and haproxy's configuration.
var safeID = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$`)

// undelegated is the prefix that Neutron gives a subnet until prefix delegation has found it a real one.
var undelegated = netip.MustParsePrefix("::/64")

const (
	minMTU     = 68
	minIPv6MTU = 1280
	maxMTU     = 65535
)

// CheckID reports whether id is fit to name a namespace and files.
func CheckID(id model.RouterID) error { return checkID("router", string(id)) }

func checkID(kind, id string) error {
	if !safeID.MatchString(id) {
		return fmt.Errorf("%s ID %q is not 1 to 64 letters, digits, dots, dashes and underscores", kind, id)
	}
	return nil
}

// vetter reduces a router to what can be built, and notes in the plan what it leaves out.
type vetter struct {
	plan *Plan
	ipv6 bool
	// taken holds the router's own addresses.
	taken   map[netip.Addr]bool
	devices map[string]model.PortID
}

// vet returns a copy of r that is sorted, has no port that is down, and holds only values that are safe to write.
// A fault in a port refuses the whole router, since building the rest would tear that port down.
func (v *vetter) vet(r *model.Router) (*model.Router, error) {
	switch {
	case r.Invalid != nil:
		return nil, r.Invalid
	case r.HA && !r.Distributed && r.VRRP == nil:
		return nil, errors.New("it is an HA router, but has no HA port on this node")
	}
	if err := CheckID(r.ID); err != nil {
		return nil, err
	}
	vetted := &model.Router{ID: r.ID, AdminUp: r.AdminUp, HA: r.HA, Distributed: r.Distributed, Routes: r.Routes}
	for _, port := range sortedBy(r.Interfaces, func(p model.RouterPort) model.PortID { return p.ID }) {
		if !port.AdminUp {
			continue
		}
		if err := v.port(&port, port.InterfaceDevice()); err != nil {
			return nil, err
		}
		vetted.Interfaces = append(vetted.Interfaces, port)
	}
	// A gateway that is down stays plugged, as with the stock agent. The L2 agent cuts it off.
	if r.Gateway != nil {
		gateway := *r.Gateway
		if err := v.port(&gateway.RouterPort, gateway.Device()); err != nil {
			return nil, err
		}
		vetted.Gateway = &gateway
	}
	if err := errors.Join(v.vrrp(r, vetted), v.distributed(r, vetted)); err != nil {
		return nil, err
	}
	if err := v.vpn(r, vetted); err != nil {
		return nil, err
	}
	for _, floating := range sortedBy(r.FloatingIPs, func(f model.FloatingIP) model.FloatingIPID { return f.ID }) {
		if err := v.floatingIP(&floating, vetted); err != nil {
			v.plan.FloatingIPs[floating.ID] = model.FloatingIPError
			v.plan.warn("floating IP %s is left out: %v", floating.Address, err)
			continue
		}
		vetted.FloatingIPs = append(vetted.FloatingIPs, floating)
	}
	return vetted, nil
}

func (v *vetter) vrrp(r, vetted *model.Router) error {
	if r.VRRP == nil {
		return nil
	}
	vrrp := *r.VRRP
	vetted.VRRP = &vrrp
	if err := v.port(&vrrp.Port, vrrp.Device()); err != nil {
		return err
	}
	switch {
	case vrrp.ID == 0:
		return errors.New("it is an HA router, but has no virtual router ID")
	case !firstIPv4(vrrp.Port.Addresses).IsValid():
		return fmt.Errorf("HA port %s has no IPv4 address", vrrp.Port.ID)
	case !VirtualAddress(&vrrp).IsValid():
		return fmt.Errorf("the subnets of HA port %s leave no room in %s for the primary's address", vrrp.Port.ID, linkLocalRange)
	}
	return nil
}

func (v *vetter) distributed(r, vetted *model.Router) error {
	if !r.Distributed {
		return nil
	}
	vetted.HostsSNAT = r.HostsSNAT || r.VRRP != nil
	if vetted.Gateway == nil {
		return nil
	}
	for _, port := range sortedBy(r.SNATPorts, func(p model.RouterPort) model.PortID { return p.ID }) {
		if !slices.ContainsFunc(vetted.Interfaces, func(p model.RouterPort) bool { return p.Network == port.Network }) {
			continue
		}
		if err := v.port(&port, port.SNATDevice()); err != nil {
			return err
		}
		vetted.SNATPorts = append(vetted.SNATPorts, port)
	}
	if r.AgentGateway == nil {
		return nil
	}
	gateway := *r.AgentGateway
	vetted.AgentGateway = &gateway
	return errors.Join(checkID("network", string(gateway.Network)), v.port(&gateway.RouterPort, gateway.AgentDevice()))
}

func (v *vetter) port(port *model.RouterPort, device string) error {
	if err := checkID("port", string(port.ID)); err != nil {
		return err
	}
	if other, taken := v.devices[device]; taken {
		return fmt.Errorf("ports %s and %s would share the device %s", other, port.ID, device)
	}
	v.devices[device] = port.ID
	if !isUnicastMAC(port.MAC) {
		return fmt.Errorf("port %s has the MAC address %s, which no device can have", port.ID, port.MAC)
	}
	if port.MTU != 0 && (port.MTU < minMTU || port.MTU > maxMTU) {
		return fmt.Errorf("port %s has the MTU %d, outside %d to %d", port.ID, port.MTU, minMTU, maxMTU)
	}
	var addresses []netip.Prefix
	for _, address := range port.Addresses {
		if !address.IsValid() || !IsUnicast(address.Addr()) {
			return fmt.Errorf("port %s has the address %s, which no device can have", port.ID, address)
		}
		if reason := v.unusable(address, port.MTU); reason != "" {
			v.plan.warn("address %s of %s is left out: %s", address, device, reason)
			continue
		}
		v.taken[address.Addr()] = true
		addresses = append(addresses, address)
	}
	port.Addresses = addresses
	port.Subnets = slices.DeleteFunc(slices.Clone(port.Subnets), func(s model.Subnet) bool {
		return !s.Prefix.IsValid() || v.unusable(s.Prefix, port.MTU) != ""
	})
	return nil
}

// unusable says why a device with that MTU cannot be in prefix, if it cannot.
func (v *vetter) unusable(prefix netip.Prefix, mtu int) string {
	switch {
	case prefix.Addr().Is4():
		return ""
	case !v.ipv6:
		return "IPv6 is switched off on this node"
	case mtu != 0 && mtu < minIPv6MTU:
		return "the network's MTU is too small for IPv6"
	case prefix.Masked() == undelegated:
		return "Shunt does not do prefix delegation"
	}
	return ""
}

func (v *vetter) floatingIP(floating *model.FloatingIP, r *model.Router) error {
	switch central := floating.Placement == model.PlacedCentrally; {
	case r.Gateway == nil:
		return errors.New("the router has no gateway")
	case r.Distributed && central && !r.HostsSNAT:
		return errors.New("it belongs to the router's SNAT namespace, which is not on this node")
	case r.Distributed && !central && r.AgentGateway == nil:
		return errors.New("this node has no port on the external network")
	case r.Distributed && !central && !floating.FixedIP.IsValid():
		return errors.New("it has no fixed IP")
	case !isUnicastIPv4(floating.Address):
		return errors.New("it is not an IPv4 unicast address")
	case v.taken[floating.Address]:
		return errors.New("the router already has that address")
	case floating.FixedIP.IsValid() && !isUnicastIPv4(floating.FixedIP):
		return fmt.Errorf("its fixed IP %q is not an IPv4 unicast address", floating.FixedIP)
	}
	v.taken[floating.Address] = true
	v.plan.FloatingIPs[floating.ID] = model.FloatingIPActive
	var forwardings []model.PortForwarding
	for _, forwarding := range sortedBy(floating.Forwardings, func(f model.PortForwarding) string { return f.ID }) {
		if err := checkForwarding(forwarding); err != nil {
			v.plan.FloatingIPs[floating.ID] = model.FloatingIPError
			v.plan.warn("port forwarding %q of %s is left out: %v", forwarding.ID, floating.Address, err)
			continue
		}
		forwardings = append(forwardings, forwarding)
	}
	floating.Forwardings = forwardings
	return nil
}

func checkForwarding(f model.PortForwarding) error {
	if !slices.Contains([]model.Protocol{model.TCP, model.UDP, model.SCTP, model.DCCP}, f.Protocol) {
		return fmt.Errorf("IP protocol %d has no ports", f.Protocol)
	}
	for _, ports := range []model.PortRange{f.ExternalPorts, f.InternalPorts} {
		if ports.Min == 0 || ports.Min > ports.Max {
			return fmt.Errorf("%d to %d is not a range of ports", ports.Min, ports.Max)
		}
	}
	if !isUnicastIPv4(f.InternalIP) {
		return fmt.Errorf("%q is not an IPv4 unicast address", f.InternalIP)
	}
	return checkID("port forwarding", f.ID)
}

// IsUnicast reports whether a device can have addr. It also refuses an IPv6 zone, which is free text.
func IsUnicast(addr netip.Addr) bool {
	return (addr.IsGlobalUnicast() || addr.IsLinkLocalUnicast()) && addr.Zone() == "" && !addr.Is4In6()
}

func isUnicastIPv4(addr netip.Addr) bool { return addr.Is4() && IsUnicast(addr) }

func isUnicastMAC(mac model.MAC) bool { return mac != model.MAC{} && !mac.IsMulticast() }

// firstIPv4 returns the zero Addr if there is none.
func firstIPv4(addresses []netip.Prefix) netip.Addr {
	for _, address := range addresses {
		if address.Addr().Is4() {
			return address.Addr()
		}
	}
	return netip.Addr{}
}

func sortedBy[T any, K cmp.Ordered](items []T, key func(T) K) []T {
	return slices.SortedStableFunc(slices.Values(items), func(a, b T) int { return cmp.Compare(key(a), key(b)) })
}
