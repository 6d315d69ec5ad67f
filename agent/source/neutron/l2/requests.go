package l2

import (
	"context"
	"maps"
	"slices"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
)

// pushed gives a push to the cache, and remembers its request for each needed query that it concerns.
func (v *view) pushed(n cache.News, request model.RequestID) {
	touched, doubted := v.cache.Pushed(n)
	for q := range touched {
		v.noteRequest(q, request)
	}
	for _, q := range doubted {
		v.refetch(q, request)
	}
}

// noteRequest keeps a request until the walk has dealt with q, which may have to wait for a pull.
func (v *view) noteRequest(q cache.Query, request model.RequestID) {
	if v.needs(q) {
		requests := v.requests[q]
		requests.Add(request)
		v.requests[q] = requests
	}
}

// settle notes that the requests behind q wait for it no longer, and whether they have changed what the agent has.
func (w *walk) settle(q cache.Query, changed bool) {
	if changed {
		w.effective.Add(w.requests[q]...)
	}
	delete(w.requests, q)
}

// nameRequests gives the update the requests that it completes. One can change a remote group at once, and its own
// port only after a pull.
func (w *walk) nameRequests() {
	waiting := slices.Concat(slices.Collect(maps.Values(w.requests))...)
	w.effective = slices.DeleteFunc(w.effective, func(id model.RequestID) bool {
		if slices.Contains(waiting, id) {
			return false
		}
		w.update.Requests.Add(id)
		return true
	})
}

// postTunnelChange is post for a message that may change peers or forwarding entries.
func (s *Source) postTunnelChange(ctx context.Context, change func()) {
	s.post(ctx, func() {
		change()
		s.tunnelRequests.Add(rpc.RequestID(ctx))
	})
}
