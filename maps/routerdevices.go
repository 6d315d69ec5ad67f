package maps

import (
	"errors"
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
	// The router then lets some packets through only as answers, which it knows by their connection's mark.
	if slices.ContainsFunc(router.FloatingIPs, func(f model.FloatingIP) bool { return f.FixedIP.IsValid() && f.FixedScope != gateway.ScopeIPv4 }) {
		return nil, errors.New("a floating IP joins two address scopes")
	}
	device := RouterDevice{Name: gatewayDevice(router), Gateway: true}
	if !router.Distributed {
		device.Network = KeyOf(gateway.Network)
	}
	return append(devices, device), nil
}

func gatewayDevice(router *model.Router) string {
	if router.Distributed {
		return router.ID.ToFloatingDevice()
	}
	return router.Gateway.Device()
}
