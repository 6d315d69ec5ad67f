package maps

import (
	"errors"
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// RouterDevice is a device in a router's own namespace that needs hooks if connections are to open through it.
type RouterDevice struct {
	Name string
	// Network is zero for the link to a floating namespace. Every other device is a port of the integration bridge.
	Network NetworkKey
	Gateway bool
}

// RouterDevices returns a router's devices, or the reason why no connection may open through it.
func RouterDevices(router *model.Router) (devices []RouterDevice, reason error) {
	for i := range router.Interfaces {
		if port := &router.Interfaces[i]; port.AdminUp {
			devices = append(devices, RouterDevice{Name: port.InterfaceDevice(), Network: KeyOf(port.Network)})
		}
	}
	gateway := router.Gateway
	if gateway == nil || router.Distributed && router.AgentGateway == nil {
		return devices, nil
	}
	if reason := needsConntrack(router); reason != "" {
		return nil, errors.New(reason)
	}
	device := RouterDevice{Name: gatewayDevice(router), Gateway: true}
	if !router.Distributed {
		device.Network = KeyOf(gateway.Network)
	}
	return append(devices, device), nil
}

// needsConntrack says why a packet's fate in a router can depend on its connection although its addresses do not show it.
func needsConntrack(router *model.Router) string {
	floats := func(address netip.Addr) bool {
		return slices.ContainsFunc(router.FloatingIPs, func(f model.FloatingIP) bool { return f.FixedIP == address })
	}
	for _, floating := range router.FloatingIPs {
		switch {
		// Some packets then pass only as answers, by their connection's mark.
		case floating.FixedIP.IsValid() && floating.FixedScope != router.Gateway.ScopeIPv4:
			return "a floating IP joins two address scopes"
		case router.Distributed:
		// The answer to a neighbour that has used the floating IP then looks like any packet between the two.
		case !router.Gateway.SNAT:
			return "it has floating IPs but no SNAT"
		case slices.ContainsFunc(floating.Forwardings, func(f model.PortForwarding) bool { return floats(f.InternalIP) }):
			return "it forwards a port to an address that has a floating IP"
		}
	}
	return ""
}

func gatewayDevice(router *model.Router) string {
	if router.Distributed {
		return router.ID.ToFloatingDevice()
	}
	return router.Gateway.Device()
}
