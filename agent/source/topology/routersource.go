package topology

import (
	"context"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync/atomic"

	"shunt/agent/model"
)

// RouterSource feeds an L3 agent from a topology file. model.RouterNotice documents its methods.
//
// All that the file says is built, whichever extensions the agent's configuration names.
type RouterSource struct {
	*loader
	reloads <-chan os.Signal
	routers atomic.Pointer[map[model.RouterID]*model.Router]
}

// NewRouterSource reads the topology at path for the node called host. Run reads it again on each signal in reloads.
func NewRouterSource(path, host string, reloads <-chan os.Signal, log *slog.Logger) (*RouterSource, error) {
	loader, err := newLoader(path, host, log)
	if err != nil {
		return nil, err
	}
	s := &RouterSource{loader: loader, reloads: reloads}
	s.publish()
	return s, nil
}

func (s *RouterSource) publish() {
	routers := map[model.RouterID]*model.Router{}
	for _, router := range s.file.RoutersOn(s.host) {
		routers[router.ID] = router
	}
	s.routers.Store(&routers)
}

// Run sends a notice for each good version of the file until ctx ends, and then returns nil.
func (s *RouterSource) Run(ctx context.Context, notices chan<- model.RouterNotice) error {
	notice, out := model.RouterNotice{Revision: s.revision}, notices
	for {
		select {
		case <-ctx.Done():
			return nil
		case out <- notice:
			out = nil
		case <-s.reloads:
			if s.reload() {
				old, unsent := *s.routers.Load(), out != nil
				s.publish()
				notice, out = noticeOf(old, *s.routers.Load()), notices
				notice.FullSync, notice.Revision = notice.FullSync || unsent, s.revision
			}
		}
	}
}

// noticeOf names the routers that are new or have changed, so that the others are left alone. A reload that removes
// a router asks for a full sync, which ends with a sweep. So does one that changes none, as a way to ask for repairs.
func noticeOf(old, now map[model.RouterID]*model.Router) model.RouterNotice {
	changed := slices.Sorted(maps.Keys(changes(old, now)))
	if len(changed) == 0 || slices.ContainsFunc(changed, func(id model.RouterID) bool { return now[id] == nil }) {
		return model.RouterNotice{FullSync: true}
	}
	return model.RouterNotice{Changed: changed}
}

// RouterIDs lists the node's routers.
func (s *RouterSource) RouterIDs(context.Context) ([]model.RouterID, error) {
	return slices.Sorted(maps.Keys(*s.routers.Load())), nil
}

// Routers returns those of ids that are on the node.
func (s *RouterSource) Routers(_ context.Context, ids []model.RouterID) ([]*model.Router, error) {
	all := *s.routers.Load()
	var routers []*model.Router
	for _, id := range ids {
		if all[id] != nil {
			routers = append(routers, all[id])
		}
	}
	return routers, nil
}

// ReportFloatingIPs logs the statuses, since a file keeps none.
func (s *RouterSource) ReportFloatingIPs(_ context.Context, router model.RouterID, statuses map[model.FloatingIPID]model.FloatingIPStatus) error {
	for id, status := range statuses {
		s.log.Debug("floating IP status", "router", router, "floating_ip", id, "status", status)
	}
	return nil
}

// SetHAState does nothing: a file keeps no state.
func (*RouterSource) SetHAState(model.RouterID, model.HAState) {}

// SetOutcome does nothing: a file keeps no status.
func (*RouterSource) SetOutcome(model.RouterOutcome) {}

// ResetHAPorts does nothing, since the source never learns which ports are wired.
func (*RouterSource) ResetHAPorts(context.Context) error { return nil }

// SetCounts does nothing: a file takes no heartbeats.
func (*RouterSource) SetCounts(model.RouterCounts) {}
