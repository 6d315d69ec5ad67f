package flows

import "shunt/agent/model"

// Physical compiles the flows of a physical network's bridge.
type Physical struct {
	// Patch leads to the integration bridge.
	Patch       model.OFPort
	Distributed bool
}

// Base returns the flows that switch the host's own traffic and keep local VLANs off the wire.
func (b Physical) Base() []Flow {
	if !b.Distributed {
		return []Flow{
			flow(tableInput, priorityLocalVLAN, match{inPort: b.Patch}),
			flow(tableInput, priorityDefault, match{}, normal),
		}
	}
	return []Flow{
		flow(tableInput, priorityLocalVLAN, match{inPort: b.Patch}, resubmit(tableLeaveDVR)),
		flow(tableInput, priorityDefault, match{}, resubmit(tablePhysicalDVR)),
		flow(tableLeaveDVR, priorityDefault, match{}, resubmit(tableFromPatch)),
		flow(tableFromPatch, priorityDefault, match{}),
		flow(tablePhysicalDVR, priorityDefault, match{}, normal),
	}
}

// Network returns the flow that puts a flat or VLAN network on the wire.
func (b Physical) Network(n Network) []Flow {
	table, retag := tableInput, popVLAN
	if b.Distributed {
		table = tableFromPatch
	}
	if n.Segment.Type == model.NetworkVLAN {
		retag = setVLAN(n.Segment.ID)
	}
	return []Flow{flow(table, priorityRetag, match{inPort: b.Patch, vlan: tagged(n.VLAN)}, retag, normal)}
}
