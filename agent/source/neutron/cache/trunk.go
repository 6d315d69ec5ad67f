package cache

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

// Subport is as the server sends it, and takes it back.
type Subport struct {
	Port  model.PortID      `json:"port_id"`
	Trunk model.TrunkID     `json:"trunk_id"`
	Type  model.NetworkType `json:"segmentation_type"`
	VLAN  model.SegmentID   `json:"segmentation_id"`
}

// Trunk ties subports to the port whose id is Parent.
type Trunk struct {
	Parent string
	// Subports is sorted by VLAN.
	Subports []Subport
}

// decodeTrunk returns the subports that it could read, even with an error.
func decodeTrunk(o rpc.Object) (*Trunk, error) {
	var w struct {
		Parent   string                   `json:"port_id"`
		Subports []rpc.Versioned[Subport] `json:"sub_ports"`
	}
	if err := json.Unmarshal(o.Fields, &w); err != nil {
		return nil, err
	}
	t := &Trunk{Parent: w.Parent}
	var skipped error
	first, last := model.NetworkVLAN.IDRange()
	for _, subport := range w.Subports {
		s := subport.Data
		if err := rpc.CheckIDs(s.Port); err != nil {
			skipped = err
		} else if s.Type != model.NetworkVLAN || s.VLAN < first || s.VLAN > last {
			skipped = fmt.Errorf("subport %s: %.16q %d is not a VLAN", s.Port, s.Type, s.VLAN)
		} else {
			t.Subports = append(t.Subports, s)
		}
	}
	slices.SortFunc(t.Subports, func(a, b Subport) int { return cmp.Compare(a.VLAN, b.VLAN) })
	return t, skipped
}
