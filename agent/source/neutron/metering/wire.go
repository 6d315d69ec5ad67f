package metering

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

type wireRouter struct {
	ID          model.RouterID `json:"id"`
	Project     string         `json:"project_id"`
	Gateway     model.PortID   `json:"gw_port_id"`
	Distributed bool           `json:"distributed"`
	Labels      []wireLabel    `json:"_metering_labels"`
}

type wireLabel struct {
	ID     model.LabelID `json:"id"`
	Name   model.Name    `json:"name"`
	Shared bool          `json:"shared"`
	Rules  []wireRule    `json:"rules"`
}

type wireRule struct {
	ID          string          `json:"id"`
	Direction   model.Direction `json:"direction"`
	Remote      string          `json:"remote_ip_prefix"`
	Source      string          `json:"source_ip_prefix"`
	Destination string          `json:"destination_ip_prefix"`
	Excluded    bool            `json:"excluded"`
}

// toModel leaves out a rule that cannot be read. It fails only for an id that the server cannot have made.
func (w wireRouter) toModel() (model.MeteredRouter, error) {
	router := model.MeteredRouter{ID: w.ID, Project: w.Project, Gateway: w.Gateway, Distributed: w.Distributed}
	err := rpc.CheckIDs(w.ID)
	if w.Gateway != "" {
		err = cmp.Or(err, rpc.CheckIDs(w.Gateway))
	}
	for _, wire := range w.Labels {
		err = cmp.Or(err, rpc.CheckIDs(wire.ID))
		label := model.MeteringLabel{ID: wire.ID, Name: wire.Name, Shared: wire.Shared}
		for _, written := range wire.Rules {
			if rule, err := written.toModel(); err != nil {
				router.Warnings = append(router.Warnings, fmt.Sprintf("rule %.40q of label %s is left out: %v", written.ID, wire.ID, err))
			} else {
				label.Rules = append(label.Rules, rule)
			}
		}
		router.Labels = append(router.Labels, label)
	}
	return router, err
}

func (w wireRule) toModel() (rule model.MeteringRule, err error) {
	rule = model.MeteringRule{Direction: w.Direction, Excluded: w.Excluded}
	// In spite of its name, remote_ip_prefix is that of the router's own guests.
	switch {
	case w.Direction != model.Ingress && w.Direction != model.Egress:
		return rule, fmt.Errorf("its direction is %.16q", w.Direction)
	case w.Remote != "" && w.Direction == model.Egress:
		w.Source, w.Destination = w.Remote, ""
	case w.Remote != "":
		w.Source, w.Destination = "", w.Remote
	}
	var errSource, errDestination error
	rule.Source, errSource = parsePrefix(w.Source)
	rule.Destination, errDestination = parsePrefix(w.Destination)
	return rule, cmp.Or(errSource, errDestination)
}

func parsePrefix(text string) (netip.Prefix, error) {
	if text == "" {
		return netip.Prefix{}, nil
	}
	prefix, err := rpc.ParsePrefix(text)
	if err == nil && !prefix.Addr().Is4() {
		err = errors.New("only IPv4 is metered")
	}
	return prefix, err
}
