package flows

import (
	"fmt"
	"slices"

	"shunt/agent/model"
	"shunt/agent/policy"
)

// Network is a network's segment as one node carries it.
type Network struct {
	VLAN    model.LocalVLAN
	Segment model.Segment
}

// Port is a port that is wired.
type Port struct {
	*model.Port
	OFPort model.OFPort
	VLAN   model.LocalVLAN
	// SecurityGroups are the groups that Port.Groups names.
	SecurityGroups []*model.SecurityGroup
	// Bridged says that the port is plugged through a Linux bridge, where the hybrid firewall sees its packets.
	Bridged bool
}

// Integration compiles the flows of the integration bridge.
type Integration struct {
	Firewall model.Firewall
	// EtherTypes pass the openvswitch firewall without a rule.
	EtherTypes []model.EtherType
	// EgressDirect sends unicast for an unknown MAC only towards the other nodes, instead of flooding it.
	EgressDirect bool
	Distributed  bool
	// Userspace says that the bridge is on the userspace datapath.
	Userspace bool
}

// The priorities of tableLocate. What traffic shows beats what the source says, because MACs move between routers
// and VRRP peers before any server hears of it.
const (
	priorityLearned = 10
	priorityLocal   = 2
	priorityRemote  = 1
)

// priorityOnward is that of a table's default, where it passes packets on. A stock agent that starts puts drops at
// priority 0 into the firewall's tables, long before it has written its ports' flows.
const priorityOnward = 1

// Filters reports whether the bridge's flows enforce a port's security groups. Under the hybrid firewall they do so
// for the ports that iptables cannot see.
func (b Integration) Filters(p Port) bool {
	return p.Filtered() && (b.Firewall == model.OVSFirewall || b.Firewall == model.HybridFirewall && !p.Bridged)
}

func (b Integration) firewalled() bool {
	return b.Firewall == model.OVSFirewall || b.Firewall == model.HybridFirewall
}

// direct reports whether some ports get their packets by direct output. NORMAL then does not see those packets and
// cannot learn their senders, so the bridge keeps its own MAC table in tableLocate.
func (b Integration) direct() bool {
	return b.firewalled() || b.EgressDirect || b.Distributed
}

// Base returns the flows that the bridge has without any port. It admits nothing.
func (b Integration) Base() []Flow {
	flows := []Flow{
		flow(tableInput, 65535, match{vlan: tagged(model.DeadVLAN)}),
		flow(tableInput, 0, match{}),
		flow(tableCanary, 0, match{}),
		flow(tablePacketRate, 0, match{}, resubmit(tableClassify)),
		flow(tableClassify, 3, match{}, normal),
	}
	if b.firewalled() {
		flows = append(flows, firewallBase(b.EtherTypes)...)
	}
	if b.Firewall != model.OVSFirewall {
		flows = append(flows, flow(tableARPSpoof, 0, match{}), flow(tableMACSpoof, 0, match{}))
	}
	if b.direct() {
		flows = append(flows,
			flow(tableEgressPassed, priorityOnward, match{}, resubmit(tableForward)),
			flow(tableForward, 10, match{dstMAC: unicast}, resubmit(tableLocate), resubmit(tableOutput)),
			flow(tableForward, 1, match{}, normal),
			flow(tableOutput, 0, match{}, normal),
			flow(tableExit, 0, match{}),
		)
	}
	if b.Distributed {
		flows = append(flows, dvrBase()...)
	}
	return flows
}

// Foreign admits a port that is not Neutron's, such as one that an operator added.
func (b Integration) Foreign(port model.OFPort) []Flow {
	return []Flow{flow(tableInput, 1, match{inPort: port}, resubmit(tablePacketRate))}
}

// Network returns the flows that connect a network to the patch port towards its segment.
func (b Integration) Network(n Network, patch model.OFPort) []Flow {
	m := match{inPort: patch}
	var actions []action
	switch n.Segment.Type {
	case model.NetworkFlat:
		m.vlan, actions = untagged, []action{pushVLAN, setVLAN(n.VLAN)}
	case model.NetworkVLAN:
		m.vlan, actions = tagged(n.Segment.ID), []action{setVLAN(n.VLAN)}
	default:
		m.vlan = tagged(n.VLAN)
	}
	if !b.direct() {
		return []Flow{flow(tableInput, 3, m, append(actions, resubmit(tablePacketRate))...)}
	}

	exit := []action{loadVLAN(n.VLAN), output(patch)}
	flows := []Flow{
		flow(tableOutput, 10, match{network: n.VLAN, location: patch}, exit...),
		flow(tableExit, 1, match{network: n.VLAN}, exit...),
	}
	if b.EgressDirect {
		flows = append(flows,
			flow(tableClassify, 10, match{inPort: patch}, resubmit(tableForward)),
			flow(tableOutput, 2, match{inPort: patch}, normal),
			flow(tableOutput, 1, match{network: n.VLAN}, exit...),
		)
	}
	onward := []action{learnLocation(n.VLAN), resubmit(tablePacketRate)}
	if b.Distributed {
		flows = append(flows, flow(tableSortDVR, 1, match{network: n.VLAN}, onward...))
		onward = []action{resubmit(tableSortDVR)}
	}
	return append(flows, flow(tableInput, 3, m, slices.Concat(actions, []action{setNetwork(n.VLAN)}, onward)...))
}

// Remotes returns the flows that lead to remote ports which have not been heard from lately.
func (b Integration) Remotes(n Network, patch model.OFPort, remotes []model.RemotePort) []Flow {
	if !b.direct() {
		return nil
	}
	var flows []Flow
	for _, remote := range remotes {
		flows = append(flows, flow(tableLocate, priorityRemote, match{network: n.VLAN, dstMAC: mac(remote.MAC)}, setLocation(patch)))
	}
	return flows
}

// Port returns a port's flows, apart from those of its Rules.
func (b Integration) Port(p Port) []Flow {
	if b.Filters(p) {
		return append(filteredPort(p, policy.OfGroups(p.SecurityGroups).Stateless, b.EtherTypes), p.admit(tablePacketRate))
	}
	flows := []Flow{p.admit(tablePacketRate)}
	if p.Filtered() {
		flows = append(spoofingGuards(p), p.admit(tableMACSpoof))
	}
	if b.direct() {
		flows = append(flows, b.switchedPort(p)...)
	}
	return flows
}

// admit refuses tagged frames: later tables take a tag for the local VLAN.
func (p Port) admit(next TableID) Flow {
	return flow(tableInput, 9, match{inPort: p.OFPort, vlan: noVLAN}, resubmit(next))
}

// switchedPort returns the flows that enter a port in the bridge's own MAC table, unless the firewall leads to it.
func (b Integration) switchedPort(p Port) []Flow {
	flows := []Flow{
		flow(tableClassify, 100, match{inPort: p.OFPort},
			setPort(p.OFPort), setNetwork(p.VLAN), learnLocation(p.VLAN), resubmit(tableEgressPassed)),
		flow(tableOutput, 10, match{network: p.VLAN, location: p.OFPort}, untag, output(p.OFPort)),
	}
	switch {
	case b.Distributed && p.Distributed():
		return append(flows, distributedPort(p)...)
	case b.Distributed:
		flows = append(flows, routedDelivery(p)...)
	}
	if !b.EgressDirect {
		flows = append(flows, flow(tableEgressPassed, 80, match{port: p.OFPort}, normal))
	}
	// The MAC of a standby router's port, of a VM that is still migrating or of an address pair may be in use on
	// another node, so only traffic can locate it. Until then it is tried in both places.
	for _, address := range p.macs() {
		toPort := match{network: p.VLAN, dstMAC: mac(address)}
		switch {
		case address == p.MAC && !p.NetworkOwned() && !p.Incoming:
			flows = append(flows, flow(tableLocate, priorityLocal, toPort, setLocation(p.OFPort)))
		case b.EgressDirect || b.Distributed:
			flows = append(flows, flow(tableOutput, 5-p.borrows(address), toPort, untag, output(p.OFPort), resubmit(tableExit)))
		}
	}
	return flows
}

// Learned selects the flows that the bridge has learned in a local VLAN.
func (b Integration) Learned(vlan model.LocalVLAN) Selector {
	return Selector(fmt.Sprintf("table=%d,cookie=%#x/-1", tableLocate, learnedCookieOf(vlan)))
}
