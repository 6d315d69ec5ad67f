package l2

import (
	"context"
	"errors"
	"slices"
	"testing"

	"shunt/agent/model"
	"shunt/agent/oslo"
	"shunt/agent/source/neutron/cache"
	"shunt/test/rpctest"
)

func TestServerHearsOfEveryInterruption(t *testing.T) {
	id := model.PortID(rpctest.UUID(1))
	state := func(s model.PortState) model.SwitchEvent {
		return model.SwitchEvent{Ports: map[model.PortID]model.PortState{id: s}}
	}
	plugged, up, down, unplugged := state(model.PortPlugged), state(model.PortUp), state(model.PortDown), state(model.PortUnplugged)
	replugged := model.SwitchEvent{Replugged: []model.PortID{id}}
	type events = []model.SwitchEvent
	here, active, elsewhere := cache.Port{Host: "node1"}, cache.Port{Host: "node1", Active: true}, cache.Port{Host: "node2", Active: true}
	for name, c := range map[string]struct {
		port cache.Port
		// The server has heard of before when the events of burst come all at once.
		before, burst events
		failures      int
		want          []string
	}{
		"replugged":                      {here, events{plugged, up}, events{replugged, up}, 0, []string{"down", "up"}},
		"unplugged and plugged":          {here, events{plugged, up}, events{unplugged, plugged, up}, 0, []string{"down", "up"}},
		"down and up":                    {here, events{plugged, up}, events{down, up}, 0, []string{"down", "up"}},
		"the first call fails":           {here, events{plugged, up}, events{replugged, up}, 1, []string{"down", "down", "up"}},
		"replugged while down":           {active, events{plugged, down}, events{replugged, up}, 0, []string{"up"}},
		"replugged while migrating here": {elsewhere, events{plugged, up}, events{replugged, up}, 0, []string{"up"}},
		"replugged while no agent ran":   {active, nil, events{replugged, plugged, up}, 0, []string{"down", "up"}},
		"new while no agent ran":         {here, nil, events{replugged, plugged, up}, 0, []string{"up"}},
	} {
		s, err := New(rpctest.Offline, model.SwitchSettings{Host: "node1"}, rpctest.Quiet)
		if err != nil {
			t.Fatal(err)
		}
		deliver := func(events events, failures int) (heard []string) {
			s.Exchange = func(_ context.Context, r oslo.Request, _ any) error {
				for _, status := range []string{"down", "up"} {
					if string(rpctest.ToJSON(r.Args.(fields)["devices_"+status])) != "[]" {
						heard = append(heard, status)
					}
				}
				if len(heard) <= failures {
					return errors.New("the server is busy")
				}
				return nil
			}
			for _, event := range events {
				s.Notify(event)
			}
			s.takeEvents()
			if p := s.view.plugged[id]; p != nil {
				p.source = &c.port
			}
			for s.startReport(t.Context()); s.reports.busy; s.startReport(t.Context()) {
				(<-s.inbox)()
				s.reports.backlog.RetryNow()
			}
			return heard
		}
		deliver(c.before, 0)
		if got := deliver(c.burst, c.failures); !slices.Equal(got, c.want) {
			t.Errorf("%s: the server heard %v, want %v", name, got, c.want)
		}
	}
}
