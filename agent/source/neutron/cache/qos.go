package cache

import (
	"encoding/json"
	"fmt"
	"strings"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

// DecodePolicy leaves out the rules that only Placement enforces: minimum packet rates, and minimum bandwidth on ingress.
// It returns the rules that it could read, even with an error.
func DecodePolicy(o rpc.Object) (*model.QoS, error) {
	var w struct {
		Rules []rpc.Versioned[struct {
			Direction     model.Direction `json:"direction"`
			Kbps          uint32          `json:"max_kbps"`
			BurstKbits    uint32          `json:"max_burst_kbps"`
			Kpps          uint32          `json:"max_kpps"`
			BurstKpackets uint32          `json:"max_burst_kpps"`
			MinKbps       uint32          `json:"min_kbps"`
			DSCP          uint8           `json:"dscp_mark"`
		}]
	}
	if err := json.Unmarshal(o.Fields, &w); err != nil {
		return nil, err
	}
	var (
		qos     model.QoS
		skipped error
	)
	for _, rule := range w.Rules {
		r, limit := rule.Data, &qos.Egress
		if r.Direction == model.Ingress {
			limit = &qos.Ingress
		}
		switch rule.Name {
		case "QosBandwidthLimitRule":
			limit.Kbps, limit.BurstKbits = r.Kbps, r.BurstKbits
		case "QosPacketRateLimitRule":
			limit.Kpps, limit.BurstKpackets = r.Kpps, r.BurstKpackets
		case "QosMinimumBandwidthRule":
			if r.Direction != model.Ingress {
				qos.MinKbps = r.MinKbps
			}
		case "QosDscpMarkingRule":
			if r.DSCP > model.MaxDSCP {
				skipped = fmt.Errorf("DSCP mark %d is out of range", r.DSCP)
				continue
			}
			qos.MarkDSCP, qos.DSCP = true, r.DSCP
		case "QosMinimumPacketRateRule":
		default:
			skipped = fmt.Errorf("unknown kind of rule %.64q", rule.Name)
		}
	}
	return &qos, skipped
}

// policy returns the id of the one QoS policy that applies to the port, or "". A network's is not meant for Neutron's
// own ports, except for those by which routers reach the outside.
func (w *wirePort) policy() string {
	own := strings.HasPrefix(w.Owner, "network:") || strings.HasPrefix(w.Owner, "neutron:")
	if w.Policy != "" || own && w.Owner != model.OwnerRouterGateway && w.Owner != model.OwnerFloatingGateway {
		return w.Policy
	}
	return w.NetworkPolicy
}
