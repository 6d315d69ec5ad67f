package fastpath

import (
	"context"
	"fmt"

	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/set"
	"shunt/flows"
	"shunt/loader"
	"shunt/maps"
)

// SetInterest takes note of which connections of a port are reported when they open, and how many at most.
func (s *Switch) SetInterest(id model.PortID, interest flows.Interest, limit vswitch.Meter) {
	wanted := loader.Interest{Rate: limit.Rate, Burst: limit.Burst}
	wanted.Rules[maps.ForLog], wanted.Rules[maps.ForWatch] = interest.Logged, interest.Watched
	if s.config.Settings.Hint != 0 {
		set.Store(s.interests, id, wanted, interest.Wants(flows.PuntLogged) || interest.Wants(flows.PuntWatched))
		s.dirtyInterests.Add(id)
	}
}

// startReports follows the take-over of the maps, where connections open.
func (s *Switch) startReports() (err error) {
	if s.written.interests, err = s.written.maps.NewInterests(); err != nil {
		return err
	}
	programs := s.programs
	s.written.stopReports = background(func(ctx context.Context) {
		if err := programs.ReadReports(ctx, s.config.Opened); err != nil {
			s.log.Error("connections that open in the fast path are no longer logged", "error", err)
		}
	})
	return nil
}

// updateInterests follows the ports' slots, and comes before their entries. A port whose interest finds no room opens no
// connection, so that OVS reports them all.
func (s *Switch) updateInterests() error {
	w := s.written
	for id := range s.dirtyInterests {
		if w.interests == nil {
			break
		}
		var interest loader.Interest
		entry := w.ports[id]
		if entry != nil && entry.Device != nil {
			interest = s.interests[id]
			interest.Slot, interest.Port = entry.Device.Slot, s.ports[id].Device.OFPort
		}
		err := w.interests.Set(id, interest)
		if s.shortOfRoom(fmt.Sprintf("new connections of port %s", id), err) {
			entry.Policy, s.dirtyNetworks[entry.network], err = 0, true, nil
			if entry.live {
				err = w.maps.Renew(entry.Device.Slot)
			}
		}
		if err != nil {
			return err
		}
	}
	s.dirtyInterests = nil
	return nil
}

// Unreported counts the connections that have opened on a port and were not reported for one of the two punts of
// openings. It may be called from any goroutine.
func (s *Switch) Unreported(id model.PortID, punt flows.Punt) uint64 {
	b := &s.status
	b.mu.Lock()
	defer b.mu.Unlock()
	device := b.ports[id].device
	switch {
	case device == nil:
		return 0
	case punt == flows.PuntLogged:
		return b.programs.Unreported(device.Slot, maps.ForLog)
	default:
		return b.programs.Unreported(device.Slot, maps.ForWatch)
	}
}
