package cache

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

type wireBinding struct {
	Host    string `json:"host"`
	Status  string `json:"status"`
	VIFType string `json:"vif_type"`
	// Profile and Details are JSON inside strings.
	Profile string `json:"profile"`
	Details string `json:"vif_details"`
}

type wireBindingLevel struct {
	Host    string `json:"host"`
	Level   int    `json:"level"`
	Segment *rpc.Versioned[struct {
		Type            model.NetworkType `json:"network_type"`
		PhysicalNetwork string            `json:"physical_network"`
		ID              model.SegmentID   `json:"segmentation_id"`
	}] `json:"segment"`
}

// bind decides whether p belongs on host. A VM's port does where its binding is active, and where its VM is migrating
// to, which must be wired before the VM resumes. Any other does wherever it is plugged: an HA router has a copy of its
// ports on each of its nodes, and subports move to a migration's destination while the VM still runs on the source.
func (w *wirePort) bind(p *Port, host string) error {
	binding, found := w.binding(p, host)
	if !found {
		return nil
	}
	p.Host = binding.Host
	level, destination := w.bottomLevel(host), binding.migratingTo()
	ofVM := p.BelongsToVM()
	if ofVM && p.Host != host {
		// A binding that is prepared has levels, and one that has been deactivated has lost them.
		if level == nil && destination != host {
			return nil
		}
		p.Incoming = true
	}
	p.Parent = slices.ContainsFunc(w.Bindings, func(b rpc.Versioned[wireBinding]) bool { return b.Data.onTrunkBridge() })
	p.BindsSubports = destination == host || destination == "" && p.Host == host
	if level == nil {
		level = w.bottomLevel(p.Host)
	}
	if level == nil && !ofVM && binding.VIFType == "ovs" {
		level = w.leftoverLevel()
	}
	if level == nil || level.Segment == nil {
		p.Rebinding = binding.VIFType == "unbound" && p.Host != ""
		return nil
	}
	p.Segment, p.Local = model.Segment(level.Segment.Data), true
	return checkSegment(p.Segment)
}

// binding returns the one that is in force for host. A distributed router's interface has one for each node, each with
// a status of its own.
func (w *wirePort) binding(p *Port, host string) (wireBinding, bool) {
	if p.Distributed() {
		for _, b := range w.DistributedBindings {
			if b.Data.Host == host {
				p.Active = b.Data.Status == "ACTIVE"
				return b.Data, true
			}
		}
		return wireBinding{}, false
	}
	for _, b := range w.Bindings {
		if b.Data.Status == "ACTIVE" {
			return b.Data, true
		}
	}
	return wireBinding{}, false
}

func (b wireBinding) migratingTo() string {
	var profile struct {
		Host string `json:"migrating_to"`
	}
	if json.Unmarshal([]byte(b.Profile), &profile) != nil {
		return ""
	}
	return profile.Host
}

func (b wireBinding) onTrunkBridge() bool {
	var details struct {
		Bridge string `json:"bridge_name"`
	}
	return json.Unmarshal([]byte(b.Details), &details) == nil && strings.HasPrefix(details.Bridge, model.TrunkBridgePrefix)
}

// bottomLevel is the level nearest to the host. With hierarchical binding, the others are the fabric's business.
func (w *wirePort) bottomLevel(host string) *wireBindingLevel {
	var bottom *wireBindingLevel
	for _, level := range w.Levels {
		if level.Data.Host == host && (bottom == nil || level.Data.Level > bottom.Level) {
			bottom = &level.Data
		}
	}
	return bottom
}

// leftoverLevel returns another host's. When a router is converted, the server may delete a host's levels along with an
// interface's distributed binding, and still takes the port for bound there, so it never binds it again.
func (w *wirePort) leftoverLevel() *wireBindingLevel {
	if len(w.Levels) == 0 {
		return nil
	}
	first := slices.MinFunc(w.Levels, func(a, b rpc.Versioned[wireBindingLevel]) int { return strings.Compare(a.Data.Host, b.Data.Host) })
	return w.bottomLevel(first.Data.Host)
}

// checkSegment lets unknown types pass, so that the agent can say why it does not wire the port.
func checkSegment(s model.Segment) error {
	if first, last := s.Type.IDRange(); last != 0 && (s.ID < first || s.ID > last) {
		return fmt.Errorf("%s segment id %d is out of range", s.Type, s.ID)
	}
	return nil
}
