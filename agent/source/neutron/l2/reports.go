package l2

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/rpc"
)

// portReports holds what the server is yet to hear about ports. One call is made at a time, which keeps the order.
type portReports struct {
	states  map[model.PortID]model.PortState
	backlog *rpc.Backlog[model.PortID]
	// withdrawn has the plugged ports that were reported down when they ceased to belong here.
	withdrawn map[model.PortID]bool
	// interrupted has the ports that are to be reported down even if they are up again by then, because Nova waits for
	// a status to change. The value is false if the port is not known to have been reported up.
	interrupted map[model.PortID]bool
	busy        bool
}

// withdraw reports a port down as soon as it has left for another node, which makes the peers forget this one. When it
// is unplugged later that must not be repeated: stock peers would then drop their entry for the new node.
func (r *portReports) withdraw(id model.PortID) {
	if r.states[id] == model.PortUp {
		r.note(id, model.PortDown)
		put(&r.withdrawn, id, true)
	}
}

// replug notes that a port has got a new device.
func (r *portReports) replug(id model.PortID) {
	if state := r.states[id]; state != model.PortDown && rpc.CheckIDs(id) == nil {
		put(&r.interrupted, id, r.interrupted[id] || state == model.PortUp)
	}
}

func (r *portReports) note(id model.PortID, state model.PortState) {
	if rpc.CheckIDs(id) != nil {
		return
	}
	told := r.withdrawn[id] && !r.backlog.Has(id) && !r.busy
	delete(r.withdrawn, id)
	if told && state == model.PortUnplugged {
		delete(r.states, id)
		delete(r.interrupted, id)
		return
	}
	if r.states[id] == model.PortUp && (state == model.PortDown || state == model.PortUnplugged) {
		put(&r.interrupted, id, true)
	}
	r.states[id] = state
	if state != model.PortPlugged {
		r.backlog.Add(id)
	}
}

var errRefused = errors.New("the server could not update the port")

// reportBatch is small, because the server takes the ports of a call one by one, a tenth of a second or more each.
const reportBatch = 25

// portReport is one round of update_device_list.
type portReport struct {
	up, down []model.PortID
	// refresh has one port that is up for each network whose forwarding entries are wanted. The server sends a
	// network's whole table for every port that asks.
	refresh map[*fdb]model.PortID
}

func (s *Source) startReport(ctx context.Context) {
	if s.reports.busy {
		return
	}
	ids := s.reports.backlog.Take(reportBatch)
	if ids == nil {
		return
	}
	report := s.planReport(ids)
	// The server may send nothing for a port that is bound elsewhere, so the next port that is bound here asks again.
	var certain []*fdb
	for f, id := range report.refresh {
		if s.view.plugged[id].source.Host == s.node.Host {
			f.stale = false
			certain = append(certain, f)
		}
	}
	s.reports.busy = true
	since := s.cache.Tick()
	var refused []model.PortID
	s.inBackground(ctx, func() (err error) {
		refused, err = s.sendReport(ctx, report)
		return err
	}, func(err error) {
		s.reports.busy = false
		failed := func(id model.PortID) bool { return err != nil || slices.Contains(refused, id) }
		for _, id := range ids {
			down := slices.Contains(report.down, id)
			if failed(id) {
				s.reports.backlog.Finish(id, cmp.Or(err, errRefused))
				if down {
					put(&s.reports.interrupted, id, true)
				}
				continue
			}
			s.reports.backlog.Finish(id, nil)
			if down && s.reports.states[id] == model.PortUp {
				s.reports.backlog.Add(id)
			}
			if s.reports.states[id] == model.PortUnplugged && !s.reports.backlog.Has(id) {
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

func (s *Source) planReport(ids []model.PortID) portReport {
	var report portReport
	for _, id := range ids {
		switch state := s.reports.states[id]; {
		case s.takeInterruption(id), state == model.PortDown, state == model.PortUnplugged:
			report.down = append(report.down, id)
		case state == model.PortUp:
			p := s.view.plugged[id]
			f := s.fdbOf(p)
			other, taken := report.refresh[f]
			if f == nil || !f.stale || taken && p.source.Host != s.node.Host {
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

// takeInterruption reports whether a port has to be reported down before it is reported up.
func (s *Source) takeInterruption(id model.PortID) bool {
	wasUp, interrupted := s.reports.interrupted[id]
	if !interrupted || s.reports.states[id] == model.PortPlugged && !wasUp {
		return false
	}
	delete(s.reports.interrupted, id)
	if s.reports.states[id] != model.PortUp {
		return true
	}
	// Of a port that is bound elsewhere, such as one that is migrating here, the report would not change the status,
	// but peers would drop their entries for it.
	p := s.view.plugged[id]
	return p != nil && p.source != nil && p.source.Host == s.node.Host && (wasUp || p.source.Active)
}

// sendReport returns the ports that the server could not update.
func (s *Source) sendReport(ctx context.Context, report portReport) ([]model.PortID, error) {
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
		if err := s.Call(ctx, flush, nil); err != nil {
			return nil, err
		}
	}
	more, err := s.updateDevices(ctx, report.up, report.down, false)
	return append(refused, more...), err
}

func (s *Source) updateDevices(ctx context.Context, up, down []model.PortID, refresh bool) ([]model.PortID, error) {
	if len(up)+len(down) == 0 {
		return nil, nil
	}
	var result struct {
		Up   []model.PortID `json:"failed_devices_up"`
		Down []model.PortID `json:"failed_devices_down"`
	}
	err := s.Call(ctx, oslo.Request{Topic: rpc.PluginTopic, Method: "update_device_list", Version: "1.9", Args: map[string]any{
		"devices_up": orEmpty(up), "devices_down": orEmpty(down), "refresh_tunnels": refresh,
		"agent_id": "ovs-agent-" + s.node.Host, "host": s.node.Host,
	}}, &result)
	refused := slices.Concat(result.Up, result.Down)
	if refused != nil {
		s.Log.Warn("neutron-server could not update ports; retrying", "ports", refused)
	}
	return refused, err
}
