package neutron

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"shunt/agent/model"
	"shunt/agent/oslo"
)

// inBackground runs call beside the source's loop, and then done inside it.
func (s *SwitchSource) inBackground(ctx context.Context, call func() error, done func(error)) {
	s.tasks.Go(func() {
		err := call()
		if err != nil && ctx.Err() == nil && !errors.Is(err, oslo.ErrDisconnected) {
			s.log.Warn("call to neutron-server failed; retrying", "error", err)
		}
		s.post(ctx, func() { done(err) })
	})
}

func (s *SwitchSource) startPulls(ctx context.Context) {
	for kind := range queryKinds {
		plan := queryPlans[kind]
		for s.pulling[kind] < plan.parallel {
			ids := s.view.pulls[kind].take(plan.batch)
			if ids == nil {
				break
			}
			s.pulling[kind]++
			asOf := s.cache.tick()
			var objects []object
			s.inBackground(ctx, func() (err error) {
				objects, err = s.pull(ctx, plan.resource, plan.field, ids)
				return err
			}, func(err error) {
				s.pulling[kind]--
				if err != nil {
					s.view.pullFailed(kind, ids, err)
				} else {
					s.view.pulled(kind, ids, objects, asOf)
				}
			})
		}
	}
}

func (s *SwitchSource) startTunnelSync(ctx context.Context) {
	for _, kind := range s.tunnelSyncs.take(1) {
		asOf := s.cache.tick()
		var peers []netip.Addr
		s.inBackground(ctx, func() (err error) {
			peers, err = s.tunnelSync(ctx, kind)
			return err
		}, func(err error) {
			if err != nil {
				s.tunnelSyncs.retry(kind, false)
				return
			}
			s.tunnelSyncs.succeeded(kind)
			s.tunnels.setPeers(kind, peers, asOf)
		})
	}
}

// tunnelSync announces this node's tunnel address and returns the other nodes'.
func (s *SwitchSource) tunnelSync(ctx context.Context, kind model.NetworkType) ([]netip.Addr, error) {
	var result struct {
		Tunnels []struct {
			IP string `json:"ip_address"`
		}
	}
	err := s.call(ctx, oslo.Request{Topic: pluginTopic, Method: "tunnel_sync", Version: "1.4", Args: map[string]any{
		"tunnel_ip": s.node.Tunnels.LocalIP, "tunnel_type": kind, "host": s.node.Host,
	}}, &result)
	if err != nil {
		return nil, err
	}
	if result.Tunnels == nil {
		return nil, errors.New("tunnel_sync returned no list")
	}
	var peers []netip.Addr
	for _, tunnel := range result.Tunnels {
		if peer, err := parsePeer(tunnel.IP, s.node.Tunnels.LocalIP); err != nil {
			s.log.Warn("ignoring a tunnel peer", "error", err)
		} else if peer.IsValid() {
			peers = append(peers, peer)
		}
	}
	return peers, nil
}

// portReports holds what the server is yet to hear about ports. One call is made at a time, which keeps the order.
type portReports struct {
	states  map[model.PortID]model.PortState
	backlog *backlog[model.PortID]
	// withdrawn has the plugged ports that were reported down when they ceased to belong here.
	withdrawn map[model.PortID]bool
	busy      bool
}

// withdraw reports a port down as soon as it has left for another node, which makes the peers forget this one. When it
// is unplugged later that must not be repeated: stock peers would then drop their entry for the new node.
func (r *portReports) withdraw(id model.PortID) {
	if r.states[id] == model.PortUp {
		r.note(id, model.PortDown)
		put(&r.withdrawn, id, true)
	}
}

func (r *portReports) note(id model.PortID, state model.PortState) {
	if checkIDs(string(id)) != nil {
		return
	}
	told := r.withdrawn[id] && !r.backlog.due[id] && !r.busy
	delete(r.withdrawn, id)
	if told && state == model.PortUnplugged {
		delete(r.states, id)
		return
	}
	r.states[id] = state
	if state != model.PortPlugged {
		r.backlog.add(id)
	}
}

// reportBatch is small, because the server takes the ports of a call one by one, a tenth of a second or more each.
const reportBatch = 25

// portReport is one round of update_device_list.
type portReport struct {
	up, down []model.PortID
	// refresh has one port that is up for each network whose forwarding entries are wanted. The server sends a
	// network's whole table for every port that asks.
	refresh map[*fdb]model.PortID
}

func (s *SwitchSource) startReport(ctx context.Context) {
	if s.reports.busy {
		return
	}
	ids := s.reports.backlog.take(reportBatch)
	if ids == nil {
		return
	}
	report := s.planReport(ids)
	// The server may send nothing for a port that is bound elsewhere, so the next port that is bound here asks again.
	var certain []*fdb
	for f, id := range report.refresh {
		if s.view.plugged[id].source.host == s.node.Host {
			f.stale = false
			certain = append(certain, f)
		}
	}
	s.reports.busy = true
	since := s.cache.tick()
	var refused []model.PortID
	s.inBackground(ctx, func() (err error) {
		refused, err = s.sendReport(ctx, report)
		return err
	}, func(err error) {
		s.reports.busy = false
		failed := func(id model.PortID) bool { return err != nil || slices.Contains(refused, id) }
		for _, id := range ids {
			if failed(id) {
				s.reports.backlog.retry(id, !unreachable(err))
				continue
			}
			s.reports.backlog.succeeded(id)
			if s.reports.states[id] == model.PortUnplugged && !s.reports.backlog.due[id] {
				delete(s.reports.states, id)
			}
		}
		for f, id := range report.refresh {
			if failed(id) {
				f.stale = true
				continue
			}
			f.asked = true
			if slices.Contains(certain, f) {
				f.dropBefore(since)
			}
		}
	})
}

func (s *SwitchSource) planReport(ids []model.PortID) portReport {
	var report portReport
	for _, id := range ids {
		switch s.reports.states[id] {
		case model.PortDown, model.PortUnplugged:
			report.down = append(report.down, id)
		case model.PortUp:
			p := s.view.plugged[id]
			f := s.fdbOf(p)
			other, taken := report.refresh[f]
			if f == nil || !f.stale || taken && p.source.host != s.node.Host {
				report.up = append(report.up, id)
				continue
			}
			if taken {
				report.up = append(report.up, other)
			}
			put(&report.refresh, f, id)
		}
	}
	return report
}

// sendReport returns the ports that the server could not update.
func (s *SwitchSource) sendReport(ctx context.Context, report portReport) ([]model.PortID, error) {
	var asking []model.PortID
	for _, id := range report.refresh {
		asking = append(asking, id)
	}
	refused, err := s.updateDevices(ctx, asking, nil, true)
	if err != nil {
		return nil, err
	}
	if asking != nil {
		// The server has cast the tables to this node's queue before it replied. They have therefore been handled
		// when a call that is put into the same queue now has been.
		flush := oslo.Request{Topic: l2populationTopic, Server: s.node.Host, Method: flushMethod, Version: "1.0"}
		if err := s.call(ctx, flush, nil); err != nil {
			return nil, err
		}
	}
	more, err := s.updateDevices(ctx, report.up, report.down, false)
	return append(refused, more...), err
}

func (s *SwitchSource) updateDevices(ctx context.Context, up, down []model.PortID, refresh bool) ([]model.PortID, error) {
	if len(up)+len(down) == 0 {
		return nil, nil
	}
	var result struct {
		Up   []model.PortID `json:"failed_devices_up"`
		Down []model.PortID `json:"failed_devices_down"`
	}
	err := s.call(ctx, oslo.Request{Topic: pluginTopic, Method: "update_device_list", Version: "1.9", Args: map[string]any{
		"devices_up": asStrings(up), "devices_down": asStrings(down), "refresh_tunnels": refresh,
		"agent_id": "ovs-agent-" + s.node.Host, "host": s.node.Host,
	}}, &result)
	refused := slices.Concat(result.Up, result.Down)
	if refused != nil {
		s.log.Warn("neutron-server could not update ports; retrying", "ports", refused)
	}
	return refused, err
}
