package model

// Zone is a conntrack zone.
type Zone uint16

// With the hybrid firewall, Nova plugs a port through a Linux bridge of its own, where iptables sees its packets:
//
//	guest ─ tap ─ qbr ─ qvb ═ qvo ─ integration bridge

const (
	// HybridChainPrefix begins the names of the chains that belong to the L2 agent, stock or Shunt.
	HybridChainPrefix = "neutron-openvswi-"
	// RevokedChain drops the packets of revoked connections. The stock agent ignores their marks and replaces its own
	// chains, but leaves this one and the jump to it alone, so that going back to it revives no connection.
	RevokedChain = "shunt-revoked"
	// MaxSetMembers is the capacity of an ipset. The stock agent cannot take over one that was made with another.
	MaxSetMembers = 65536
)

// hybridIDLength is how much of a port's ID Nova puts into the names of these devices.
const hybridIDLength = 11

// TapDevice returns the name of the guest's own device.
func (id PortID) TapDevice() string { return id.hybridDevice("tap") }

// HybridBridge returns the name of the port's Linux bridge.
func (id PortID) HybridBridge() string { return id.hybridDevice("qbr") }

// BridgeVeth returns the name of the veth end that is in the port's Linux bridge.
func (id PortID) BridgeVeth() string { return id.hybridDevice("qvb") }

// SwitchVeth returns the name of the veth end that is in the integration bridge.
func (id PortID) SwitchVeth() string { return id.hybridDevice("qvo") }

func (id PortID) hybridDevice(prefix string) string {
	return prefix + string(id[:min(len(id), hybridIDLength)])
}
