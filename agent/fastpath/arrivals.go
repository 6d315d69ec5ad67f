package fastpath

import "shunt/agent/model"

// Barriers counts the agent's waits for OVS to revalidate its cached flows.
type Barriers struct {
	// Finished is how many have succeeded, and Horizon what Finished will be once all that is written is covered.
	Finished, Horizon uint64
}

// arrivals has the ports that are new to the fast path.
//
// Until OVS has revalidated, a cached flow may still flood what is sent to a new port, which takes it past the port's
// rules. Such a copy leaves exactly where it was predicted to, and would earn a lease. The port is wired and reported
// meanwhile; only its acceleration waits.
type arrivals struct {
	barriers Barriers
	// awaited has the number of the barrier that each port waits for.
	awaited map[model.PortID]uint64
}

func (a *arrivals) add(id model.PortID) {
	if a.awaited == nil {
		a.awaited = map[model.PortID]uint64{}
	}
	if a.barriers.Horizon > a.barriers.Finished {
		a.awaited[id] = a.barriers.Horizon
	}
}

func (a *arrivals) has(id model.PortID) bool { return a.awaited[id] != 0 }

// advance returns the ports whose wait is over.
func (a *arrivals) advance(now Barriers) (settled []model.PortID) {
	a.barriers = now
	for id, barrier := range a.awaited {
		if barrier <= now.Finished {
			delete(a.awaited, id)
			settled = append(settled, id)
		}
	}
	return settled
}
