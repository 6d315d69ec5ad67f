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
	// FirewallGroups says that ports may have one.
	FirewallGroups bool
	// EtherTypes pass the openvswitch firewall without a rule.
	EtherTypes []model.EtherType
	// EgressDirect sends unicast for an unknown MAC only towards the other nodes, instead of flooding it.
	EgressDirect bool
	Distributed  bool
	// Userspace says that the bridge is on the userspace datapath.
	Userspace bool
	// Hint is zero unless connections open in the fast path.
	Hint model.Hint
}

// Filters reports whether the bridge's flows enforce a port's security groups. Under the hybrid firewall they do so
// for the ports that iptables cannot see. A port with a firewall group is filtered under any.
func (b Integration) Filters(p Port) bool {
	return p.Filtered() && (p.Firewall != nil || b.Firewall == model.OVSFirewall || b.Firewall == model.HybridFirewall && !p.Bridged)
}

func (b Integration) firewalled() bool {
	return b.Firewall == model.OVSFirewall || b.Firewall == model.HybridFirewall || b.FirewallGroups
}

// direct reports whether some ports get their packets by direct output. NORMAL then does not see those packets and
// cannot learn their senders, so the bridge keeps its own MAC table in tableLocate.
func (b Integration) direct() bool {
	return b.firewalled() || b.EgressDirect || b.Distributed
}

// Base returns the flows that the bridge has without any port. It admits nothing.
func (b Integration) Base() []Flow {
	flows := []Flow{
		flow(tableInput, priorityDeadVLAN, match{vlan: tagged(model.DeadVLAN)}),
		flow(tableInput, priorityDefault, match{}, refuseSender()...),
		flow(tableDropped, priorityDefault, match{}),
		flow(tableCanary, priorityDefault, match{}),
		flow(tablePacketRate, priorityDefault, match{}, resubmit(tableClassify)),
		flow(tableClassify, priorityUnclassified, match{}, normal),
	}
	if b.firewalled() {
		flows = append(flows, firewallBase(b.EtherTypes)...)
	}
	if b.Firewall != model.OVSFirewall {
		flows = append(flows, flow(tableARPSpoof, priorityDefault, match{}, refuseSender()...), flow(tableMACSpoof, priorityDefault, match{}, refuseSender()...))
	}
	if b.direct() {
		flows = append(flows,
			flow(tableEgressPassed, priorityOnward, match{}, resubmit(tableForward)),
			flow(tableForward, priorityUnicast, match{dstMAC: unicast}, resubmit(tableLocate), resubmit(tableOutput)),
			flow(tableForward, priorityOnward, match{}, normal),
			flow(tableOutput, priorityDefault, match{}, normal),
			flow(tableExit, priorityDefault, match{}),
		)
	}
	if b.Distributed {
		flows = append(flows, dvrBase()...)
	}
	return flows
}

// Foreign admits a port that is not Neutron's, such as one that an operator added.
func (b Integration) Foreign(port model.OFPort) []Flow {
	return []Flow{flow(tableInput, priorityAdmitForeign, match{inPort: port}, resubmit(tablePacketRate))}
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
		return []Flow{flow(tableInput, priorityAdmitNetwork, m, append(actions, resubmit(tablePacketRate))...)}
	}

	exit := []action{loadVLAN(n.VLAN), output(patch)}
	flows := []Flow{
		flow(tableOutput, priorityLocated, match{network: n.VLAN, location: patch}, exit...),
		flow(tableExit, priorityEntry, match{network: n.VLAN}, exit...),
	}
	if b.EgressDirect {
		flows = append(flows,
			flow(tableClassify, priorityFromPatch, match{inPort: patch}, resubmit(tableForward)),
			flow(tableOutput, priorityUnknownFromPatch, match{inPort: patch}, normal),
			flow(tableOutput, priorityUnknownDirect, match{network: n.VLAN}, exit...),
		)
	}
	onward := []action{learnLocation(n.VLAN), resubmit(tablePacketRate)}
	if b.Distributed {
		flows = append(flows, flow(tableSortDVR, priorityNotRouted, match{network: n.VLAN}, onward...))
		onward = []action{resubmit(tableSortDVR)}
	}
	return append(flows, flow(tableInput, priorityAdmitNetwork, m, slices.Concat(actions, []action{setNetwork(n.VLAN)}, onward)...))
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

// Port returns a port's flows, apart from those of its Rules and its FirewallGroup. That needs conntrack even if the
// security groups do not.
func (b Integration) Port(p Port) []Flow {
	if b.Filters(p) {
		stateless := policy.OfGroups(p.SecurityGroups).Stateless && p.Firewall == nil
		return slices.Concat(filteredPort(p, stateless, b.EtherTypes), b.pastConntrack(p), []Flow{p.admit(tablePacketRate)})
	}
	flows := []Flow{p.admit(tablePacketRate)}
	if p.Filtered() {
		flows = append(spoofingGuards(p), p.admit(tableMACSpoof))
	}
	if b.direct() {
		flows = slices.Concat(flows, b.switchedPort(p), b.hintedDelivery(p))
	}
	return flows
}

// admit refuses tagged frames: later tables take a tag for the local VLAN. Behind the hybrid firewall it also refuses a tag
// that has only a priority, since the Linux bridge does not show iptables such a frame.
func (p Port) admit(next TableID) Flow {
	m := match{inPort: p.OFPort, vlan: noVLAN}
	if p.Bridged && p.Filtered() {
		m.vlan = untagged
	}
	return flow(tableInput, priorityAdmitPort, m, resubmit(next))
}

// switchedPort returns the flows that enter a port in the bridge's own MAC table, unless the firewall leads to it.
func (b Integration) switchedPort(p Port) []Flow {
	flows := []Flow{
		flow(tableClassify, priorityFromPort, match{inPort: p.OFPort},
			setPort(p.OFPort), setNetwork(p.VLAN), learnLocation(p.VLAN), resubmit(tableEgressPassed)),
		flow(tableOutput, priorityLocated, match{network: p.VLAN, location: p.OFPort}, untag, output(p.OFPort)),
	}
	switch {
	case b.Distributed && p.Distributed():
		return append(flows, distributedPort(p)...)
	case b.Distributed:
		flows = append(flows, routedDelivery(p)...)
	}
	if !b.EgressDirect {
		flows = append(flows, flow(tableEgressPassed, priorityUnfiltered, match{port: p.OFPort}, normal))
	}
	// The MAC of a standby router's port, of a VM that is still migrating or of an address pair may be in use on
	// another node, so only traffic can locate it. Until then it is tried in both places.
	for _, address := range p.macs() {
		toPort := match{network: p.VLAN, dstMAC: mac(address)}
		switch {
		case address == p.MAC && !p.NetworkOwned() && !p.Incoming:
			flows = append(flows, flow(tableLocate, priorityLocal, toPort, setLocation(p.OFPort)))
		case b.EgressDirect || b.Distributed:
			flows = append(flows, flow(tableOutput, priorityHereOrThere-p.borrows(address), toPort, untag, output(p.OFPort), resubmit(tableExit)))
		}
	}
	return flows
}

// Learned selects the flows that the bridge has learned in a local VLAN.
func (b Integration) Learned(vlan model.LocalVLAN) Selector {
	return Selector(fmt.Sprintf("table=%d,cookie=%#x/-1", tableLocate, learnedCookieOf(vlan)))
}
