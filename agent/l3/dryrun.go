package l3

import (
	"context"

	"shunt/agent/admin"
	"shunt/agent/fastpath"
	"shunt/agent/l3/apply"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/set"
)

// DryRun says what an agent would make of the node, and changes nothing. read is given the routers that have a
// namespace, and returns those that belong on the node.
func DryRun(ctx context.Context, config Config, read func(context.Context, []model.RouterID) ([]*model.Router, error)) (admin.RoutingDryRun, error) {
	var report admin.RoutingDryRun
	node, err := apply.NewNode(config.compiler(), ovs.NewReader(config.Settings.OVS), config.Log)
	if err != nil {
		return report, err
	}
	defer node.Close()
	present, err := node.Routers()
	if err != nil {
		return report, err
	}
	routers, err := read(ctx, present)
	if err != nil {
		return report, err
	}
	wanted := map[model.RouterID]*model.Router{}
	for _, id := range present {
		wanted[id] = nil
	}
	for _, want := range routers {
		wanted[want.ID] = want
	}
	for _, id := range set.Sorted(wanted) {
		namespace, status := node.Router(id), admin.Router{ID: id, State: admin.RouterUp}
		if want := wanted[id]; want != nil {
			status.Name = want.Name
		}
		next, refusal, err := config.compile(ctx, namespace, wanted[id])
		if refusal == nil && err == nil {
			diff := namespace.Diff(ctx, next)
			report.Changes, err = append(report.Changes, diff.Changes()...), diff.Err()
			if next != nil {
				describe(&status, next)
				status.FloatingIPs = len(next.Router.FloatingIPs)
				done := outcome{plan: next, backup: status.HAState == model.HABackup, Result: diff.Result, err: err}
				status.Acceleration = fastpath.Acceleration(verdictOn(done))
			}
		}
		switch {
		case refusal != nil:
			status.State, status.Error = admin.RouterRefused, refusal.Error()
		case err != nil:
			status.State, status.Error = admin.RouterFailed, err.Error()
		case next == nil:
			continue
		}
		report.Routers = append(report.Routers, status)
	}
	return report, nil
}
