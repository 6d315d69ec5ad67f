package flows

import (
	"fmt"
	"slices"

	"shunt/agent/model"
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
}

// Integration compiles the flows of the integration bridge.
type Integration struct {
	Firewall model.Firewall
}

// The priorities of tableLocate. What traffic shows beats what the source says, because MACs move between routers
// and VRRP peers before any server hears of it.
const (
	priorityLearned = 10
	priorityLocal   = 2
	priorityRemote  = 1
)

// direct reports whether filtered ports get their packets by direct output. NORMAL then does not see those packets
// and cannot learn their senders, so the bridge keeps its own MAC table in tableLocate.
func (b Integration) direct() bool { return b.Firewall == model.OVSFirewall }

// Base returns the flows that the bridge has without any port. It admits nothing.
func (b Integration) Base() []Flow {
	flows := []Flow{
		flow(tableInput, 65535, match{vlan: tagged(model.DeadVLAN)}),
		flow(tableInput, 0, match{}),
		flow(tableCanary, 0, match{}),
		flow(tableClassify, 3, match{}, normal),
	}
	if !b.direct() {
		return append(flows, flow(tableARPSpoof, 0, match{}), flow(tableMACSpoof, 0, match{}))
	}
	flows = append(flows,
		flow(tableForward, 10, match{dstMAC: unicast}, resubmit(tableLocate), resubmit(tableOutput)),
		flow(tableForward, 1, match{}, normal),
		flow(tableOutput, 0, match{}, normal),
	)
	return append(flows, firewallBase()...)
}

// Foreign admits a port that is not Neutron's, such as one that an operator added.
func (b Integration) Foreign(port model.OFPort) []Flow {
	return []Flow{flow(tableInput, 1, match{inPort: port}, resubmit(tableClassify))}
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
	var flows []Flow
	if b.direct() {
		actions = append(actions, setNetwork(n.VLAN), learnLocation(n.VLAN))
		flows = append(flows, flow(tableOutput, 10, match{network: n.VLAN, location: patch}, loadVLAN(n.VLAN), output(patch)))
	}
	return append(flows, flow(tableInput, 3, m, append(actions, resubmit(tableClassify))...))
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

// Port returns a port's flows. ids must cover the port's AddressSets.
func (b Integration) Port(p Port, ids ConjunctionIDs) []Flow {
	switch {
	case b.direct() && p.Filtered():
		return slices.Concat(filteredPort(p), ruleFlows(p, ids), []Flow{p.admit(tableClassify)})
	case b.direct():
		return append(unfilteredPort(p), p.admit(tableClassify))
	case p.Filtered():
		return append(spoofingGuards(p), p.admit(tableMACSpoof))
	default:
		return []Flow{p.admit(tableClassify)}
	}
}

// admit refuses tagged frames: later tables take a tag for the local VLAN.
func (p Port) admit(next TableID) Flow {
	return flow(tableInput, 9, match{inPort: p.OFPort, vlan: noVLAN}, resubmit(next))
}

func unfilteredPort(p Port) []Flow {
	flows := []Flow{
		flow(tableClassify, 100, match{inPort: p.OFPort},
			setPort(p.OFPort), setNetwork(p.VLAN), learnLocation(p.VLAN), resubmit(tableEgressPassed)),
		flow(tableEgressPassed, 95, match{port: p.OFPort}, normal),
		flow(tableOutput, 10, match{network: p.VLAN, location: p.OFPort}, output(p.OFPort)),
	}
	// A standby router's port has the MAC of the active one on another node, so only traffic can locate it.
	if !p.NetworkOwned() {
		flows = append(flows, flow(tableLocate, priorityLocal, match{network: p.VLAN, dstMAC: mac(p.MAC)}, setLocation(p.OFPort)))
	}
	return flows
}

// Learned selects the flows that the bridge has learned in a local VLAN.
func (b Integration) Learned(vlan model.LocalVLAN) Selector {
	return Selector(fmt.Sprintf("table=%d,cookie=%#x/-1", tableLocate, learnedCookieOf(vlan)))
}
