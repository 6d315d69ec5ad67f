package model

import "strings"

// The prefixes by which Neutron and its tools know a router's namespace and devices.
const (
	NamespacePrefix = "qrouter-"
	InterfacePrefix = "qr-"
	GatewayPrefix   = "qg-"
	HAPrefix        = "ha-"

	// A distributed router has its gateway in a namespace of its own.
	SNATNamespacePrefix = "snat-"
	SNATPortPrefix      = "sg-"

	// A node's distributed routers reach an external network through one namespace, each by a veth pair.
	FloatingNamespacePrefix = "fip-"
	AgentGatewayPrefix      = "fg-"
	ToFloatingPrefix        = "rfp-"
	ToRouterPrefix          = "fpr-"
)

// deviceNameLength is where Neutron cuts the name of a device.
const deviceNameLength = 14

// Namespace returns the name of the router's network namespace.
func (id RouterID) Namespace() string {
	if whole, isPart := strings.CutSuffix(string(id), snatPartSuffix); isPart {
		return RouterID(whole).SNATNamespace()
	}
	return NamespacePrefix + string(id)
}

// snatPartSuffix ends no router's own id, which has to be fit for a file's name.
const snatPartSuffix = "/snat"

// SNATPart returns the id under which a distributed router's SNAT namespace counts as a router of its own.
func (id RouterID) SNATPart() RouterID { return id + snatPartSuffix }

// RouterIn is the inverse of RouterID.Namespace.
func RouterIn(namespace string) (id RouterID, found bool) {
	if whole, isPart := strings.CutPrefix(namespace, SNATNamespacePrefix); isPart {
		return RouterID(whole).SNATPart(), true
	}
	whole, found := strings.CutPrefix(namespace, NamespacePrefix)
	return RouterID(whole), found
}

// SNATNamespace returns the name of the namespace with a distributed router's gateway.
func (id RouterID) SNATNamespace() string { return SNATNamespacePrefix + string(id) }

// FloatingNamespace returns the name of the namespace through which distributed routers reach the network.
func (id NetworkID) FloatingNamespace() string { return FloatingNamespacePrefix + string(id) }

// ToFloatingDevice returns the name of the veth that leads from a distributed router to the floating namespace.
func (id RouterID) ToFloatingDevice() string { return deviceName(ToFloatingPrefix, string(id)) }

// ToRouterDevice returns the name of the other end of ToFloatingDevice.
func (id RouterID) ToRouterDevice() string { return deviceName(ToRouterPrefix, string(id)) }

// InterfaceDevice returns the name of the port's device if it is one of a router's interfaces.
func (p *RouterPort) InterfaceDevice() string { return deviceName(InterfacePrefix, string(p.ID)) }

// SNATDevice returns the name of the port's device if it is one of a router's SNAT ports.
func (p *RouterPort) SNATDevice() string { return deviceName(SNATPortPrefix, string(p.ID)) }

// Device returns the name of the gateway's device.
func (g *Gateway) Device() string { return deviceName(GatewayPrefix, string(g.ID)) }

// AgentDevice returns the name of the gateway's device if it is a router's AgentGateway.
func (g *Gateway) AgentDevice() string { return deviceName(AgentGatewayPrefix, string(g.ID)) }

// Device returns the name of the HA port's device.
func (v *VRRP) Device() string { return deviceName(HAPrefix, string(v.Port.ID)) }

func deviceName(prefix, id string) string {
	return prefix + id[:min(len(id), deviceNameLength-len(prefix))]
}
