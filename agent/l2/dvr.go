package l2

import (
	"errors"

	"shunt/agent/model"
	"shunt/flows"
)

const dvrUnit flows.Unit = "DVR MACs"

var errNoDVRMAC = errors.New("the node has no DVR MAC yet")

// acceptDVRMACs takes in the nodes' DVR MACs. Another node's coming or going costs one flow on each bridge.
func (a *Agent) acceptDVRMACs(macs *model.DVRMACs) {
	if macs == nil || !a.settings.DistributedRouting {
		return
	}
	old := a.desired.dvrMACs
	a.desired.dvrMACs = macs
	a.integration.table.Set(dvrUnit, a.compiler.DVRMACs(*macs))
	for _, b := range a.outer {
		a.compileBase(b)
	}
	if old != nil && old.Local == macs.Local {
		return
	}
	for _, p := range a.ports {
		if p.answer != nil && p.answer.Distributed() {
			a.dirty.ports.add(p)
		}
	}
}

// distributes reports whether a port's MAC must be kept to this node.
func (a *Agent) distributes(p *model.Port) bool {
	return a.settings.DistributedRouting && p.Distributed()
}

// lacksDVRMAC reports whether wiring the port now would show a router's MAC to other nodes.
func (a *Agent) lacksDVRMAC(p *port) bool {
	return p.wantsWiring() && a.distributes(p.answer) && a.desired.dvrMACs == nil
}

// compileLeaving moves a port's flows on the tunnel or physical bridge to where they belong now.
func (a *Agent) compileLeaving(p *port) {
	if p.leavesBy != nil {
		p.leavesBy.table.Set(p.unit(), nil)
		p.leavesBy = nil
	}
	if p.network != nil && p.network.bridge != nil && a.distributes(p.answer) {
		p.leavesBy = p.network.bridge
		p.leavesBy.table.Set(p.unit(), flows.Leaving(p.wired, a.desired.dvrMACs.Local))
	}
}
