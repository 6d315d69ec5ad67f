// Package dvr keeps the MAC of a distributed router, which is the same on every node, from being seen outside this one.
package dvr

import (
	"errors"

	"shunt/agent/l2/plan"
	"shunt/agent/l2/state"
	"shunt/agent/model"
	"shunt/flows"
)

const unit flows.Unit = "DVR MACs"

// Extension is enable_distributed_routing.
type Extension struct{}

// Admit holds a router's interface back while wiring it would show its MAC to other nodes.
func (Extension) Admit(pass *plan.Pass, p state.Port) error {
	if p.Answer.Distributed() && pass.State.DVRMACs == nil {
		return errors.New("the node has no DVR MAC yet")
	}
	return nil
}

// Port returns the flows that give what a router sends to other nodes this node's DVR MAC.
func (Extension) Port(pass *plan.Pass, p plan.Port) plan.Share {
	share := plan.Share{Verdict: model.Accelerate()}
	if p.Wired.Distributed() {
		share.OuterFlows = flows.Leaving(p.Wired, pass.State.DVRMACs.Local)
	}
	return share
}

// Shared returns the flows that recognise the nodes' DVR MACs. Another node's coming or going costs one on each bridge.
func (Extension) Shared(pass *plan.Pass) (shared plan.Shared) {
	macs := pass.State.DVRMACs
	if macs == nil || !pass.Changed.DVRMACs && !pass.Repatched {
		return shared
	}
	shared.Grants = []plan.Grant{{Bridge: pass.Integration, Unit: unit, Flows: pass.Compiler.DVRMACs(*macs)}}
	for _, b := range pass.Outer {
		grant := plan.Grant{Bridge: b, Unit: unit}
		switch patch := b.Outer.OFPort; {
		case patch == 0:
		case b.Tunnel:
			grant.Flows = flows.Tunnel{Patch: patch}.DVRMACs(*macs)
		default:
			grant.Flows = flows.Physical{Patch: patch}.DVRMACs(*macs)
		}
		shared.Grants = append(shared.Grants, grant)
	}
	return shared
}
