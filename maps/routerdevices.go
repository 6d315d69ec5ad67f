package maps

import (
	"errors"
	"net/netip"
	"slices"
	"strings"

	"shunt/agent/model"
)

// RouterDevice is a device in a router's own namespace, which needs hooks if connections are to open
// through it, or its translations are to be seen.
type RouterDevice struct {
	Name string
	// Network is zero for the link to a floating namespace. Every other device is a port of the integration bridge.
	Network NetworkKey
	Gateway bool
}

// RouterDevices returns a router's devices.
func RouterDevices(router *model.Router) (devices []RouterDevice) {
	for i := range router.Interfaces {
		if port := &router.Interfaces[i]; port.AdminUp {
			devices = append(devices, RouterDevice{Name: interfaceDevice(router, port), Network: KeyOf(port.Network)})
		}
	}
	if !hasGatewayDevice(router) {
		return devices
	}
	device := RouterDevice{Name: gatewayDevice(router), Gateway: true}
	if !router.Distributed {
		device.Network = KeyOf(router.Gateway.Network)
	}
	return append(devices, device)
}

// Translates reports whether a router's own namespace does SNAT or port forwarding that may be accelerated.
func Translates(router *model.Router) bool {
	addresses, limited := trackedAddresses(router)
	return len(addresses) > 0 && !limited && !router.Distributed
}

// WhyNothingOpens says why a packet's fate in a router can depend on its connection although its addresses do not show it.
func WhyNothingOpens(router *model.Router) error {
	if !hasGatewayDevice(router) {
		return nil
	}
	floats := func(address netip.Addr) bool {
		return slices.ContainsFunc(router.FloatingIPs, func(f model.FloatingIP) bool { return f.FixedIP == address })
	}
	for _, floating := range router.FloatingIPs {
		switch {
		// Some packets then pass only as answers, by their connection's mark.
		case floating.FixedIP.IsValid() && floating.FixedScope != router.Gateway.ScopeIPv4:
			return errors.New("a floating IP joins two address scopes")
		case router.Distributed:
		// The answer to a neighbour that has used the floating IP then looks like any packet between the two.
		case !router.Gateway.SNAT:
			return errors.New("it has floating IPs but no SNAT")
		case slices.ContainsFunc(floating.Forwardings, func(f model.PortForwarding) bool { return floats(f.InternalIP) }):
			return errors.New("it forwards a port to an address that has a floating IP")
		}
	}
	return nil
}

func hasGatewayDevice(router *model.Router) bool {
	return router.Gateway != nil && (!router.Distributed || router.AgentGateway != nil)
}

func interfaceDevice(router *model.Router, port *model.RouterPort) string {
	if strings.HasPrefix(router.ID.Namespace(), model.SNATNamespacePrefix) {
		return port.SNATDevice()
	}
	return port.InterfaceDevice()
}

func gatewayDevice(router *model.Router) string {
	if router.Distributed {
		return router.ID.ToFloatingDevice()
	}
	return router.Gateway.Device()
}
