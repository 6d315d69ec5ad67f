package l3

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
)

func (s *Source) serviceEndpoints() (endpoints []oslo.Endpoint) {
	on, host := s.node.Extensions, s.node.Host
	if on.ConntrackHelpers {
		endpoints = append(endpoints, rpc.PushEndpoints(rpc.ConntrackHelper, host, s.routerPartsPushed)...)
	}
	if on.NDPProxy {
		endpoints = append(endpoints, rpc.PushEndpoints(rpc.NDPProxy, host, s.routerPartsPushed)...)
	}
	if on.Logs() {
		endpoints = append(endpoints, rpc.PushEndpoints(rpc.Log, host, s.logsPushed)...)
	}
	return endpoints
}

// addServices fetches the conntrack helpers, NDP proxies and SNAT logs of routers.
func (s *Source) addServices(ctx context.Context, all []*model.Router) error {
	routers := map[model.RouterID]*model.Router{}
	for _, r := range all {
		if r.Invalid == nil {
			routers[r.ID] = r
		}
	}
	on := s.node.Extensions
	for _, service := range []struct {
		on  bool
		add func(context.Context, map[model.RouterID]*model.Router) error
	}{{on.ConntrackHelpers, s.addHelpers}, {on.NDPProxy, s.addPublished}, {on.SNATLog, s.addSNATLogs}} {
		if !service.on {
			continue
		}
		if err := service.add(ctx, routers); err != nil {
			return err
		}
	}
	return nil
}

// idsOf returns, sorted, those of the routers that meet a condition.
func idsOf(routers map[model.RouterID]*model.Router, wanted func(*model.Router) bool) (ids []string) {
	for id, r := range routers {
		if wanted(r) {
			ids = append(ids, string(id))
		}
	}
	slices.Sort(ids)
	return ids
}

func (s *Source) addHelpers(ctx context.Context, routers map[model.RouterID]*model.Router) error {
	objects, err := s.Pull(ctx, rpc.ConntrackHelper, "router_id", idsOf(routers, func(r *model.Router) bool { return !r.Distributed || r.HostsSNAT }))
	for _, o := range objects {
		if id, helper, err := decodeHelper(o); err != nil {
			s.Log.Warn("ignoring a conntrack helper", "id", o.ID, "error", err)
		} else if r := routers[id]; r != nil {
			r.Services.Helpers = append(r.Services.Helpers, helper)
		}
	}
	return err
}

// decodeHelper leaves the check of the name to the plan, which shows its fault in status.
func decodeHelper(o rpc.Object) (model.RouterID, model.ConntrackHelper, error) {
	var w struct {
		Router   model.RouterID `json:"router_id"`
		Protocol string         `json:"protocol"`
		Port     uint16         `json:"port"`
		Helper   string         `json:"helper"`
	}
	if err := json.Unmarshal(o.Fields, &w); err != nil {
		return "", model.ConntrackHelper{}, err
	}
	protocol, err := model.ParseProtocol(w.Protocol, model.IPv4)
	return w.Router, model.ConntrackHelper{ID: o.ID, HelperModule: model.HelperModule{Name: w.Helper, Protocol: protocol}, Port: w.Port}, err
}

// pullLogs returns those of one type that ask for something.
func (s *Source) pullLogs(ctx context.Context, kind, field string, values []string) (logs []*cache.Log, err error) {
	objects, err := s.PullWhere(ctx, rpc.Log, field, values, rpc.Filter{"resource_type": {kind}})
	for _, o := range objects {
		if log, err := cache.DecodeLog(o); err != nil {
			s.Log.Warn("ignoring a log", "id", o.ID, "error", err)
		} else if log.Type == kind && (log.Accepted || log.Dropped) {
			logs = append(logs, log)
		}
	}
	return logs, err
}

func (s *Source) addSNATLogs(ctx context.Context, routers map[model.RouterID]*model.Router) error {
	translates := func(r *model.Router) bool {
		return r.Gateway != nil && r.Gateway.SNAT && (!r.Distributed || r.HostsSNAT)
	}
	logs, err := s.pullLogs(ctx, cache.SNATLogs, "resource_id", idsOf(routers, translates))
	for _, log := range logs {
		if r := routers[model.RouterID(log.Resource)]; r != nil && log.Accepted {
			r.Services.SNATLogs = append(r.Services.SNATLogs, log.Log)
		}
	}
	return err
}

// firewallLogs holds all such logs of the cloud. A distributed router is handed out anew whenever its neighbours change,
// and the server must not be asked each time.
type firewallLogs struct {
	// fresh is cleared before any router is fetched for a push, or for lost ones.
	fresh atomic.Bool
	mu    sync.Mutex
	all   []model.FirewallLog
}

func (s *Source) listFirewallLogs(ctx context.Context) ([]model.FirewallLog, error) {
	f := &s.firewallLogs
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.fresh.Swap(true) {
		return f.all, nil
	}
	pulled, err := s.pullLogs(ctx, cache.FirewallLogs, "resource_type", []string{cache.FirewallLogs})
	if err != nil {
		f.fresh.Store(false)
		return nil, err
	}
	f.all = nil
	for _, log := range pulled {
		f.all = append(f.all, model.FirewallLog{Log: log.Log, Port: model.PortID(log.Target), Firewall: model.FirewallGroupID(log.Resource)})
	}
	return f.all, nil
}

// addFirewallLogs is for routers that have their groups. The server would match them against its logs, but only for a
// port that is active already, whose first connections would go unlogged.
func (s *Source) addFirewallLogs(ctx context.Context, routers []*model.Router) error {
	for _, r := range routers {
		if !s.node.Extensions.FirewallLog || len(r.FirewallGroups()) == 0 {
			continue
		}
		for _, port := range r.Interfaces {
			if group := port.Firewall; group != nil {
				s.watch(r.ID, []string{string(port.ID), string(group.ID), group.Project})
			}
		}
		logs, err := s.listFirewallLogs(ctx)
		if err != nil {
			return err
		}
		r.AttachFirewallLogs(logs)
	}
	return nil
}

// logsPushed relies on a log's never changing what it is for.
func (s *Source) logsPushed(ctx context.Context, p rpc.Push) error {
	var subjects []string
	for _, o := range p.Objects {
		log, err := cache.DecodeLog(o)
		if err != nil {
			return fmt.Errorf("read log %s: %w", o.ID, err)
		}
		switch log.Type {
		case cache.SNATLogs:
			subjects = append(subjects, log.Resource)
		case cache.FirewallLogs:
			s.firewallLogs.fresh.Store(false)
			subjects = append(subjects, cmp.Or(log.Target, log.Resource, log.Project))
		}
	}
	return s.changed(ctx, s.matching(func(id model.RouterID, watched []string) bool {
		return slices.ContainsFunc(subjects, func(subject string) bool { return subject == string(id) || slices.Contains(watched, subject) })
	})...)
}
