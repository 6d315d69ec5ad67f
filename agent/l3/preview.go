package l3

import (
	"cmp"
	"context"
	"slices"

	"shunt/agent/admin"
	"shunt/agent/fastpath"
	"shunt/agent/host"
	"shunt/agent/model"
	"shunt/agent/router"
)

// Preview says what an agent would make of the node, and changes nothing. read is given the routers that have a
// namespace, and returns those that belong on the node.
func Preview(ctx context.Context, config Config, read func(context.Context, []model.RouterID) ([]*model.Router, error)) (admin.RoutingPreview, error) {
	var preview admin.RoutingPreview
	node, err := host.NewNode(&config.Settings, config.FastPath.Enabled, config.Log)
	if err != nil {
		return preview, err
	}
	defer node.Close()
	a := &Agent{config: config, node: node}
	unwanted, err := node.Routers()
	if err != nil {
		return preview, err
	}
	routers, err := read(ctx, unwanted)
	if err != nil {
		return preview, err
	}
	slices.SortFunc(routers, func(a, b *model.Router) int { return cmp.Compare(a.ID, b.ID) })
	for _, want := range routers {
		plan, refusal, err := a.compile(ctx, node.Router(want.ID), want)
		switch {
		case err != nil:
			preview.Routers = append(preview.Routers, admin.Router{ID: want.ID, State: admin.RouterFailed, Error: err.Error()})
		case refusal != nil:
			preview.Routers = append(preview.Routers, admin.Router{ID: want.ID, State: admin.RouterRefused, Error: refusal.Error()})
		case plan == nil:
			continue
		default:
			status, changes := a.previewRouter(ctx, plan)
			preview.Routers, preview.Changes = append(preview.Routers, status), append(preview.Changes, changes...)
		}
		unwanted = slices.DeleteFunc(unwanted, func(id model.RouterID) bool { return id == want.ID })
	}
	for _, id := range unwanted {
		preview.Changes = append(preview.Changes, model.Change{Place: id.Namespace(), Action: model.Remove, Kind: "namespace", Text: id.Namespace()})
	}
	return preview, nil
}

func (a *Agent) previewRouter(ctx context.Context, plan *router.Plan) (admin.Router, []model.Change) {
	r := plan.Router
	status := admin.Router{ID: r.ID, State: admin.RouterUp}
	describe(&status, plan)
	status.FloatingIPs = len(r.FloatingIPs)
	changes, foreign, err := a.node.Router(r.ID).Preview(ctx, plan)
	if err != nil {
		status.State, status.Error = admin.RouterFailed, err.Error()
	}
	status.Acceleration = fastpath.Acceleration(verdictOn(outcome{plan: plan, backup: status.HAState == model.HABackup, Result: host.Result{Foreign: foreign}, err: err}))
	return status, changes
}
