package fastpath

import (
	"shunt/agent/admin"
	"shunt/agent/set"
)

// Total says whether routers can be accelerated, and adds up the packets that they were sent.
func (r *Routers) Total() admin.Acceleration {
	r.mu.Lock()
	total, ids := admin.Acceleration{Accelerated: r.absence == ""}, set.Sorted(r.verdicts)
	r.mu.Unlock()
	for _, id := range ids {
		one := r.Status(id)
		total.Hits, total.Misses = total.Hits+one.Hits, total.Misses+one.Misses
	}
	return total
}
