package model

// The prefixes by which Neutron and its tools know a router's namespace and devices.
const (
	NamespacePrefix = "qrouter-"
	InterfacePrefix = "qr-"
	GatewayPrefix   = "qg-"
)

// deviceIDLength is how much of a port's ID goes into the name of its device.
const deviceIDLength = 11

// Namespace returns the name of the router's network namespace.
func (id RouterID) Namespace() string { return NamespacePrefix + string(id) }

// InterfaceDevice returns the name of the port's device if it is one of a router's interfaces.
func (p *RouterPort) InterfaceDevice() string { return p.device(InterfacePrefix) }

// Device returns the name of the gateway's device.
func (g *Gateway) Device() string { return g.device(GatewayPrefix) }

func (p *RouterPort) device(prefix string) string {
	return prefix + string(p.ID[:min(len(p.ID), deviceIDLength)])
}
