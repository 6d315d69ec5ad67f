package l3

import "shunt/agent/model"

// hearMetering is called by a router's watch. The router is slow from now on, where the new rules see its packets, until a
// worker has read them.
func (a *Agent) hearMetering(id model.RouterID) {
	a.remetered.Store(id, true)
	if err := a.fast.Suspend(id); err != nil {
		a.log.Warn("cannot suspend a router whose metering has changed", "router", id, "error", err)
	}
	a.tasks.Do(func() {
		if e := a.queue.Entries[id]; e != nil {
			e.Requeue()
		}
	})
}
