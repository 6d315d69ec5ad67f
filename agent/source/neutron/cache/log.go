package cache

import (
	"encoding/json"
	"fmt"

	"shunt/agent/model"
	"shunt/agent/source/neutron/rpc"
)

// The types of resource that logs are for, by which LogQuery asks.
const (
	SecurityGroupLogs = "security_group"
	SNATLogs          = "snat"
	FirewallLogs      = "firewall_group"
)

// Log is an object of the logging API. One that is disabled asks for neither event.
type Log struct {
	model.Log
	Type string
	// Resource is a group or a router, and Target a port. Either may be empty.
	Resource, Target string
}

// DecodeLog reads a log of any type.
func DecodeLog(o rpc.Object) (*Log, error) {
	var w struct {
		Project  string `json:"project_id"`
		Type     string `json:"resource_type"`
		Resource string `json:"resource_id"`
		Target   string `json:"target_id"`
		Event    string `json:"event"`
		Enabled  bool   `json:"enabled"`
	}
	if err := json.Unmarshal(o.Fields, &w); err != nil {
		return nil, err
	}
	if w.Event != "ACCEPT" && w.Event != "DROP" && w.Event != "ALL" {
		return nil, fmt.Errorf("unknown event %.32q", w.Event)
	}
	log := model.Log{ID: model.LogID(o.ID), Project: w.Project, Accepted: w.Enabled && w.Event != "DROP", Dropped: w.Enabled && w.Event != "ACCEPT"}
	if w.Type == SecurityGroupLogs {
		log.Group = model.GroupID(w.Resource)
	}
	return &Log{log, w.Type, w.Resource, w.Target}, nil
}
