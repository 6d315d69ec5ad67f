package bench

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"shunt/agent/model"
	"shunt/agent/source/topology"
)

// billing is what a cloud would bill by: a label for each direction, which leaves out the private ranges.
func billing() (labels []topology.MeteringLabel) {
	in, out := topology.MeteringLabel{Name: "in"}, topology.MeteringLabel{Name: "out"}
	for _, private := range []string{"10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"} {
		prefix := topology.Prefix{Prefix: netip.MustParsePrefix(private)}
		in.Rules = append(in.Rules, topology.MeteringRule{Direction: model.Ingress, Source: prefix, Excluded: true})
		out.Rules = append(out.Rules, topology.MeteringRule{Direction: model.Egress, Destination: prefix, Excluded: true})
	}
	in.Rules = append(in.Rules, topology.MeteringRule{Direction: model.Ingress})
	out.Rules = append(out.Rules, topology.MeteringRule{Direction: model.Egress})
	return []topology.MeteringLabel{in, out}
}

// setLabels gives the routers labels or takes them away, with the metering agents running.
func (m *meter) setLabels(ctx context.Context, labels []topology.MeteringLabel) error {
	for _, member := range m.cluster.Members {
		if member.Metering.Process == nil {
			if err := member.Metering.Start(ctx); err != nil {
				return err
			}
		}
	}
	m.cluster.Topology.MeteringLabels = labels
	return m.cluster.Apply(ctx, m.cluster.Topology)
}

// stopMetering fails unless the labels have counted a workload's packets. It leaves the cluster as the other workloads have it.
func (m *meter) stopMetering(ctx context.Context, packets uint64) (err error) {
	// An agent measures when it stops, and the next one shows that.
	router := m.cluster.Member(m.cluster.Topology.Routers[0].Node)
	if err := errors.Join(router.Metering.Stop(ctx), router.Metering.Start(ctx)); err != nil {
		return err
	}
	status, err := router.MeteringStatus(ctx)
	var counted uint64
	for _, label := range status.Labels {
		counted += label.Packets
	}
	if err == nil && counted < packets {
		err = fmt.Errorf("the labels have counted %d of %d packets", counted, packets)
	}
	err = errors.Join(err, m.setLabels(ctx, nil))
	for _, member := range m.cluster.Members {
		err = errors.Join(err, member.Metering.Stop(ctx))
	}
	return err
}
