package plan

import (
	"shunt/agent/model"
	"shunt/agent/set"
	"shunt/flows"
)

// Shields returns the flows that the integration bridge gets when the agent stops, for all but the unwritten ports.
func (p *Plan) Shields(unwritten set.Of[model.PortID]) (entries []flows.Entry) {
	for id, entry := range p.ports {
		if entry.IsWired() && !unwritten.Has(id) && !p.uncompiled.Has(id) {
			entries = append(entries, p.pass.Compiler.Shield(entry.Wired)...)
		}
	}
	return entries
}
