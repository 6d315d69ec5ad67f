// Package metering tells the metering agent of a Neutron cloud's labels, and takes its reports to the cloud's broker.
package metering

import (
	"context"
	"encoding/json"
	"log/slog"
	"sync/atomic"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/rpc"
)

const agentTopic = "metering_agent"

// Source asks neutron-server.
type Source struct {
	*rpc.Client
	node model.MeteringSettings
	// changed is set before the connection is made.
	changed  func()
	revision atomic.Uint64
}

// New checks the settings.
func New(settings rpc.Settings, node model.MeteringSettings, log *slog.Logger) (_ *Source, err error) {
	s := &Source{node: node}
	// Each notice carries only a part of the labels, and no revision by which to order it. So it leads to a call for all.
	methods := map[string]oslo.Method{}
	for _, name := range []string{
		"agent_updated", "router_deleted", "routers_updated", "add_metering_label", "remove_metering_label",
		"add_metering_label_rule", "remove_metering_label_rule", "update_metering_label_rules",
	} {
		methods[name] = func(context.Context, json.RawMessage) error { s.changed(); return nil }
	}
	s.Client, err = rpc.New("shunt metering-agent on "+node.Host, settings, log,
		oslo.Endpoint{Topic: agentTopic, Server: node.Host, Version: "1.0", Methods: methods})
	return s, err
}

// Run keeps the connection until ctx ends. An outage is never an error, but a server that is too old is.
func (s *Source) Run(ctx context.Context, changed func()) error {
	s.changed = changed
	return s.Keep(ctx, s.heartbeat, changed, func(bool) { changed() })
}

func (s *Source) heartbeat() rpc.AgentState {
	return rpc.AgentState{
		Binary: "neutron-metering-agent", Type: "Metering agent", Host: s.node.Host, Topic: agentTopic,
		Configurations: map[string]any{
			"metering_driver":  s.node.Driver,
			"measure_interval": s.node.MeasureInterval.Seconds(),
			"report_interval":  s.node.ReportInterval.Seconds(),
		},
	}
}

// Routers counts its answers for a revision.
func (s *Source) Routers(ctx context.Context, distributed bool) ([]model.MeteredRouter, uint64, error) {
	routers, err := Read(ctx, s.Client, s.node.Host, distributed)
	if err != nil {
		return nil, 0, err
	}
	return routers, s.revision.Add(1), nil
}

// Read returns the routers with labels that are scheduled to host. A distributed router is not scheduled to the nodes of
// its guests, so with distributed it returns those of the whole cloud.
func Read(ctx context.Context, client *rpc.Client, host string, distributed bool) ([]model.MeteredRouter, error) {
	args := map[string]string{"host": host}
	if distributed {
		clear(args)
	}
	// Null is the server's word for a node without routers.
	var answer []wireRouter
	if err := client.Call(ctx, oslo.Request{Topic: "q-metering-plugin", Method: "get_sync_data_metering", Version: "1.0", Args: args}, &answer); err != nil {
		return nil, err
	}
	var routers []model.MeteredRouter
	for _, wire := range answer {
		router, err := wire.toModel()
		if err != nil {
			return nil, err
		}
		routers = append(routers, router)
	}
	return routers, nil
}
