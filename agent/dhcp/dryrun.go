package dhcp

import (
	"context"

	"shunt/agent/admin"
	"shunt/agent/dhcp/apply"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/set"
)

// DryRun says what an agent would make of the node, and changes nothing. read is given the networks that the node has,
// and returns those that belong on it.
func DryRun(ctx context.Context, config Config, read func(context.Context, []model.NetworkID) ([]*model.DHCPNetwork, error)) (admin.DHCPDryRun, error) {
	var report admin.DHCPDryRun
	db := ovs.NewReader(config.Settings.OVS)
	defer db.Close()
	node, err := apply.NewNode(&config.Settings, db, config.Log)
	if err != nil {
		return report, err
	}
	present, err := node.Networks()
	if err != nil {
		return report, err
	}
	networks, err := read(ctx, present)
	if err != nil {
		return report, err
	}
	wanted := map[model.NetworkID]*model.DHCPNetwork{}
	for _, id := range present {
		wanted[id] = nil
	}
	for _, want := range networks {
		wanted[want.ID] = want
	}
	for _, id := range set.Sorted(wanted) {
		diff, done := config.diff(ctx, id, node.Network(id), wanted[id])
		if diff != nil {
			report.Changes, done.err = append(report.Changes, diff.Changes()...), diff.Err()
		}
		if wanted[id] != nil || done.err != nil {
			report.Networks = append(report.Networks, describe(id, wanted[id], done))
		}
	}
	return report, nil
}
