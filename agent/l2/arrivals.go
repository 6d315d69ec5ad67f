package l2

import "shunt/agent/model"

// arrivals has the ports that are new to the fast path, each with the number of the barrier that it waits for.
//
// Until OVS has revalidated, a cached flow may still flood what is sent to a new port, which takes it past the port's
// rules. Such a copy leaves exactly where it was predicted to, and would earn a lease. The port is wired and reported
// meanwhile; only its acceleration waits.
type arrivals map[model.PortID]uint64

func (a *Agent) arrive(id model.PortID) {
	if barrier := a.revocations.horizon(); barrier > a.revocations.finished {
		a.arrivals[id] = barrier
	}
}

func (a *Agent) arriving(id model.PortID) bool { return a.arrivals[id] != 0 }

// settleArrivals follows the end of a barrier.
func (a *Agent) settleArrivals() {
	for id, barrier := range a.arrivals {
		if barrier > a.revocations.finished {
			continue
		}
		delete(a.arrivals, id)
		if p := a.ports[id]; p != nil {
			a.fast.dirtyPorts.add(p)
		}
	}
}
