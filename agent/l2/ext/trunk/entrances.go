package trunk

import (
	"reflect"

	"shunt/agent/l2/plan"
	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
)

// Port tells the fast path by which device and tag a trunk's port is reached.
func (e *Extension) Port(_ *plan.Pass, p plan.Port) plan.Share {
	entrance, known := e.entrances[p.ID]
	switch {
	case !isPatch(p.Device):
		return plan.Share{Verdict: model.Accelerate()}
	case !known:
		return plan.Share{Verdict: model.StaySlow("its trunk's bridge is not as it should be yet")}
	default:
		return plan.Share{Verdict: model.Accelerate(), Trunk: entrance}
	}
}

// Shared has the ports planned anew whose entrances have changed, which their own interfaces do not show.
func (e *Extension) Shared(*plan.Pass) plan.Shared {
	moved := e.moved
	e.moved = nil
	return plan.Shared{Recompile: moved}
}

func (e *Extension) setEntrances(now map[model.PortID]vswitch.Entrance) {
	for _, some := range []map[model.PortID]vswitch.Entrance{e.entrances, now} {
		for id := range some {
			if !reflect.DeepEqual(e.entrances[id], now[id]) {
				e.moved = append(e.moved, id)
			}
		}
	}
	e.entrances = now
}
