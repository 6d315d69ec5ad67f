package bench

import (
	"context"
	"errors"
	"fmt"

	"shunt/agent/source/topology"
	"shunt/lab"
)

// everything asks for all events of every port.
var everything = []topology.Log{{Name: "bench"}}

const withNetworkLog = "[network_log]\nlocal_output_log_base = " + lab.StateDir + "/network.log"

// startLogging adds a log to the topology. stop fails unless each node has written records meanwhile.
func (m *meter) startLogging(ctx context.Context) (stop func() error, _ error) {
	plain, logged := m.cluster.Topology, *m.cluster.Topology
	logged.Logs = everything
	if err := m.cluster.Apply(ctx, &logged); err != nil {
		return nil, err
	}
	before, err := m.records(ctx)
	return func() error {
		after, err := m.records(ctx)
		for node, count := range after {
			if count == before[node] {
				err = errors.Join(err, fmt.Errorf("%s has logged nothing", node))
			}
		}
		return errors.Join(err, m.cluster.Apply(ctx, plain))
	}, err
}

// records returns how many each node has written.
func (m *meter) records(ctx context.Context) (map[string]uint64, error) {
	counts := map[string]uint64{}
	for _, member := range m.cluster.Members {
		status, err := member.SwitchStatus(ctx)
		if err != nil {
			return nil, err
		}
		if status.NetworkLog == nil {
			return nil, fmt.Errorf("the agent of %s lacks the extension log", member.Name)
		}
		counts[member.Name] = status.NetworkLog.Written
	}
	return counts, nil
}
