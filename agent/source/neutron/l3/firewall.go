package l3

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/fwaas"
)

// The plugin casts nothing when only a group's admin_state_up changes, so a node that has a group lists them all at
// intervals. In a large cloud that takes the server long, and the pause is a multiple of that time.
const (
	minFirewallPause    = time.Minute
	firewallPauseFactor = 200
)

// firewalls is the source's part in the extension fwaas_v2.
type firewalls struct {
	*firewallTable
	// listing is held while the plugin is asked for the groups.
	listing sync.Mutex
	// losses counts the times that casts may have been missed, and mended those that a listing has made up for.
	losses, mended atomic.Uint64
	// pause is the time until the next listing.
	pause atomic.Int64
	// wake asks for the statuses to be looked at, and relist for a listing that no router waits for.
	wake, relist chan struct{}
}

func newFirewalls() *firewalls {
	f := &firewalls{firewallTable: newFirewallTable(), wake: make(chan struct{}, 1), relist: make(chan struct{}, 1)}
	f.losses.Add(1)
	return f
}

func (f *firewalls) stale() bool { return f.mended.Load() != f.losses.Load() }

func (f *firewalls) review() { signal(f.wake) }

func signal(to chan<- struct{}) {
	select {
	case to <- struct{}{}:
	default:
	}
}

func (s *Source) firewallPlugin() fwaas.Plugin {
	return fwaas.Plugin{Client: s.Client, Host: s.node.Host}
}

func (s *Source) firewallEndpoint() oslo.Endpoint {
	hear := func(deleted bool) oslo.Method {
		return oslo.Handle(func(ctx context.Context, cast fwaas.Cast) error {
			if cast.Group.FirewallGroup == nil {
				return fmt.Errorf("the cast on %s has no firewall group", fwaas.AgentTopic)
			}
			if deleted {
				cast.Group.Recorded = fwaas.PendingDelete
			}
			defer s.firewalls.review()
			return s.changed(ctx, s.firewalls.hear(cast.Group, time.Now())...)
		})
	}
	return oslo.Endpoint{Topic: fwaas.AgentTopic, Version: "1.0", Methods: map[string]oslo.Method{
		fwaas.CreateMethod: hear(false), fwaas.UpdateMethod: hear(false), fwaas.DeleteMethod: hear(true),
	}}
}

// listFirewalls fetches all groups, unless it is only to make up for lost casts and none has been lost.
func (s *Source) listFirewalls(ctx context.Context, onlyIfStale bool) error {
	f := s.firewalls
	needless := func() bool { return onlyIfStale && !f.stale() }
	if needless() {
		return nil // A routine listing holds up no router.
	}
	f.listing.Lock()
	defer f.listing.Unlock()
	if needless() {
		return nil
	}
	losses, asked := f.losses.Load(), time.Now()
	groups, err := s.firewallPlugin().Groups(ctx)
	if err != nil {
		return fmt.Errorf("fetch the firewall groups, for which the server needs the service plugin firewall_v2: %w", err)
	}
	f.pause.Store(int64(firewallPauseFactor * time.Since(asked)))
	changed := f.replace(groups, asked)
	f.mended.Store(losses)
	f.review()
	return s.changed(ctx, changed...)
}

// addFirewalls gives each router its groups. Without them no router is handed to the agent, which would build it open.
func (s *Source) addFirewalls(ctx context.Context, routers []*model.Router) ([]*model.Router, error) {
	if !s.node.Extensions.Firewall || len(routers) == 0 {
		return routers, nil
	}
	if err := s.listFirewalls(ctx, true); err != nil {
		return nil, err
	}
	for i, router := range routers {
		routers[i] = s.firewalls.attach(router)
	}
	return routers, nil
}

// unreadable returns a router that the agent is to leave as it is. Its groups are reported as failed.
func (s *Source) unreadable(w *wireRouter, err error) *model.Router {
	if s.node.Extensions.Firewall {
		known := &model.Router{ID: model.RouterID(w.ID)}
		for _, port := range w.Interfaces {
			known.Interfaces = append(known.Interfaces, model.RouterPort{ID: model.PortID(port.ID)})
		}
		s.firewalls.attach(known)
	}
	return &model.Router{ID: model.RouterID(w.ID), Invalid: err}
}

// SetOutcome has the status of the router's firewall groups reported. It does not block.
func (s *Source) SetOutcome(outcome model.RouterOutcome) {
	s.firewalls.applied(outcome)
	s.firewalls.review()
}

// pollFirewalls runs until ctx ends.
func (s *Source) pollFirewalls(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.firewalls.relist:
		case <-time.After(max(minFirewallPause, time.Duration(s.firewalls.pause.Load()))):
			if !s.Online() || !s.firewalls.inUse() {
				continue
			}
		}
		// After a loss, the routers' fetches ask for a listing too, and one is enough.
		if err := s.listFirewalls(ctx, s.firewalls.stale()); err != nil && ctx.Err() == nil {
			s.Log.Warn("cannot check the firewall groups; they stay as they are", "error", err)
		}
	}
}

// reportFirewalls runs until ctx ends.
func (s *Source) reportFirewalls(ctx context.Context) {
	const retryPause = 2 * time.Second
	var retry <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.firewalls.wake:
		case <-retry:
		}
		for _, report := range s.firewalls.due() {
			if err := s.reportFirewall(ctx, report); err != nil && ctx.Err() == nil {
				s.Log.Warn("cannot report the status of a firewall group; trying again", "firewall_group", report.id, "error", err)
				retry = time.After(retryPause)
			}
		}
	}
}

func (s *Source) reportFirewall(ctx context.Context, report firewallReport) (err error) {
	switch {
	case !s.firewalls.current(report):
		return nil
	case report.status == fwaas.PendingDelete:
		err = s.firewallPlugin().Deleted(ctx, report.id)
	default:
		err = s.firewallPlugin().SetStatus(ctx, report.id, report.status)
	}
	if err == nil {
		s.firewalls.reported(report)
	}
	return err
}
