package main

import (
	"strconv"
	"strings"

	"shunt/agent/l2/plan"
	"shunt/agent/model"
	"shunt/agent/policy"
	"shunt/flows"
)

// toy is an extension of the L2 agent. It drops what a port sends to the UDP ports that its interface lists in
// external_ids:toy-deny. Such a port gets a verdict only if it also has external_ids:toy-fast.
type toy struct{}

func (toy) Port(_ *plan.Pass, p plan.Port) (share plan.Share) {
	for field := range strings.FieldsSeq(p.Device.ExternalIDs["toy-deny"]) {
		if number, err := strconv.ParseUint(field, 10, 16); err == nil {
			to := policy.Selector{Ports: &model.PortRange{Min: uint16(number), Max: uint16(number)}}
			share.Flows = append(share.Flows, flows.Deny(p.Wired, policy.Match{Family: model.IPv4, Protocol: model.UDP, Destination: to})...)
		}
	}
	if len(share.Flows) == 0 || p.Device.ExternalIDs["toy-fast"] != "" {
		share.Verdict = model.Accelerate()
	}
	return share
}
