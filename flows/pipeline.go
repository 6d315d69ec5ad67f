// Package flows compiles desired state into OpenFlow flows.
//
// Each compile function is pure and yields one unit: the flows of a bridge's base, a network, a port, an address set
// or a tunnel peer. A Table merges a bridge's units and says what must be written.
package flows

import (
	"shunt/agent/model"
)

// TableID is the number of an OpenFlow table. Where the stock agent has a table for a job, Shunt uses its number.
type TableID uint8

// tableInput is where every bridge admits packets by the port that they came from.
const tableInput TableID = 0

// The tables of the integration bridge. Shunt keeps out of 3, 4 and 94. The stock agent sends packets there, but never
// sweeps them, so after a rollback Shunt's flows would go on steering traffic. The same holds for 64 to 69, those of the
// stock agent's firewall groups.
const (
	tableRestore      TableID = 1  // DVR: gives what another node has routed the router's MAC back.
	tableSortDVR      TableID = 5  // DVR, Shunt's own: picks those two out of what comes from a patch port.
	tableToRouter     TableID = 6  // DVR, Shunt's own: hands the router what was sent to this node's DVR MAC.
	tableCanary       TableID = 23 // Never reached. Clean-up tools delete patch ports unless it holds a flow.
	tableARPSpoof     TableID = 24 // Without a firewall: checks the addresses in ARP and neighbour advertisements.
	tableMACSpoof     TableID = 25 // Without a firewall: checks source MACs.
	tableTranslated   TableID = 30 // Local IPs: takes a packet back from conntrack.
	tableAskedByPorts TableID = 32 // Local IPs, Shunt's own: has learned which address each connection has asked for.
	tableAskedLast    TableID = 33 // Local IPs, Shunt's own: the same for packets that show no ports.
	tableSecondMeter  TableID = 57 // Shunt's own: meters the bandwidth of a port whose packet rate is limited too.
	tablePacketRate   TableID = 59 // Meters the ports that have a limit on their packet rate or bandwidth.
	tableClassify     TableID = 60 // Sets the registers and picks a direction of the firewall.
	tableEgress       TableID = 71 // Checks a port's source addresses and enters conntrack.
	tableEgressRules  TableID = 72
	tableEgressPassed TableID = 73 // Hands over to a local port's ingress, or commits the connection.
	tableEgressGroup  TableID = 74 // Shunt's own: the egress rules of a port's firewall group.
	tableDHCPv4       TableID = 77 // Sends the DHCP requests of the ports that are served to the agent.
	tableDHCPv6       TableID = 78
	tableDNS          TableID = 79 // Shunt's own: the same for queries to the DNS forwarder.
	tableIngress      TableID = 81 // Lets ARP, ND and DHCP in, and enters conntrack.
	tableIngressRules TableID = 82
	tableIngressGroup TableID = 84 // Shunt's own: the ingress rules of a port's firewall group.
	tableDeliver      TableID = 92 // Commits the connection and outputs to the port.
	tableDropped      TableID = 93 // Counts what was refused, for each port and reason.
	tableLocate       TableID = 95 // Shunt's own: looks up where a MAC is.
	tableOutput       TableID = 96 // Shunt's own: outputs there, if that place is in the packet's network.
	tableExit         TableID = 97 // Shunt's own: outputs to the patch port of the packet's network.
	tableForward      TableID = 98 // Shunt's own: switches what left a filtered port for anywhere but another one.
)

// The tables of the tunnel bridge that a physical bridge has too, with distributed routing.
const (
	tableLeaveDVR  TableID = 1 // DVR: swaps a router's MAC for the node's, and drops what is meant for the router.
	tableFromPatch TableID = 2
)

// tablePhysicalDVR is where a physical bridge passes on, without learning, what another node has routed.
const tablePhysicalDVR TableID = 3

// The tables of the metadata bridge.
const (
	tableToAlias   TableID = 80 // Gives a request its port's alias as the source.
	tableToProxy   TableID = 87
	tableAliasARP  TableID = 90 // Answers the node's ARP for aliases.
	tableFromAlias TableID = 91 // Gives the proxy's answer the addresses that the port has used.
)

// The tables of the tunnel bridge.
const (
	tableFromGRE      TableID = 3
	tableFromVXLAN    TableID = 4
	tableFromGeneve   TableID = 6
	tableTunnelDVR    TableID = 9 // DVR: passes on, without learning, what another node has routed.
	tableLearnRemote  TableID = 10
	tableUnicast      TableID = 20
	tableARPResponder TableID = 21
	tableFlood        TableID = 22
)

// HoldsForwarding reports whether a table of the tunnel bridge says where remote ports are.
func (t TableID) HoldsForwarding() bool { return tableUnicast <= t && t <= tableFlood }

// register is the number of an OpenFlow register.
type register uint8

// The registers of the integration bridge. The stock agent also uses 3 and 7.
const (
	regMarked   register = 2  // Set once the packet has its DSCP mark.
	regQueued   register = 4  // Set once the packet has the queue of its minimum bandwidth.
	regPort     register = 5  // The port whose firewall is evaluating the packet.
	regNetwork  register = 6  // The local VLAN, which is also the conntrack zone.
	regLocation register = 8  // The port behind which tableLocate found the destination, or zero.
	regRouted   register = 9  // Set if another node's distributed router has sent the packet.
	regRole     register = 10 // The role that the fast path has given the packet, or zero.
	regAsked    register = 11 // Set once a packet has passed the flows that lead to local IPs.
	regClient   register = 12 // The port to which the server of a local IP sends the packet, once that has been seen to.
	regRefusal  register = 13 // Why the packet is in tableDropped.
	regReported register = 14 // Has a bit for each report that the agent has got of the packet.
	regGroup    register = 15 // Has bits for what firewall groups have made of the packet.
)

// Cookie marks the flows that were written together.
type Cookie uint64

// Flows that the switch learns by itself have a fixed cookie, so that they outlive the agent. On the integration
// bridge its low bits are the local VLAN, because OVS limits learning by cookie and one network must not use up the
// share of another.
const (
	learnedCookie   Cookie = 0x5348554e54000000 // "SHUNT"
	learnedVLANBits Cookie = 0xfff
)

// Learned reports whether the cookie is that of learned flows.
func (c Cookie) Learned() bool { return c&^learnedVLANBits == learnedCookie }

// Cookies are those that agree with Value in the bits of Mask. The zero Cookies are all.
type Cookies struct{ Value, Mask Cookie }

// Only selects the flows that have the cookie.
func (c Cookie) Only() Cookies { return Cookies{c, ^Cookie(0)} }

// AllLearned selects every learned flow.
func AllLearned() Cookies { return Cookies{learnedCookie, ^learnedVLANBits} }

func learnedCookieOf(vlan model.LocalVLAN) Cookie { return learnedCookie | Cookie(vlan) }

const (
	// learnedLifetime is in seconds, and equals the ageing time of OVS's own MAC table.
	learnedLifetime = 300
	// learnedLimit is the most MACs that the integration bridge learns in one network. NORMAL serves the rest.
	learnedLimit = 8192
)
