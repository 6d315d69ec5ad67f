package flows

import "shunt/agent/model"

// Physical compiles the flows of a physical network's bridge.
type Physical struct {
	// Patch leads to the integration bridge.
	Patch model.OFPort
}

// Base returns the flows that switch the host's own traffic and keep local VLANs off the wire.
func (b Physical) Base() []Flow {
	return []Flow{
		flow(tableInput, 2, match{inPort: b.Patch}),
		flow(tableInput, 0, match{}, normal),
	}
}

// Network returns the flow that puts a flat or VLAN network on the wire.
func (b Physical) Network(n Network) []Flow {
	retag := popVLAN
	if n.Segment.Type == model.NetworkVLAN {
		retag = setVLAN(n.Segment.ID)
	}
	return []Flow{flow(tableInput, 4, match{inPort: b.Patch, vlan: tagged(n.VLAN)}, retag, normal)}
}
