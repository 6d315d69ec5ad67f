package plan

import "shunt/flows"

// Shields returns the flows that the integration bridge gets when the agent stops.
func (p *Plan) Shields() (entries []flows.Entry) {
	for _, entry := range p.ports {
		if entry.IsWired() {
			entries = append(entries, p.pass.Compiler.Shield(entry.Wired)...)
		}
	}
	return entries
}
