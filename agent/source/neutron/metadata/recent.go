package metadata

import (
	"maps"
	"slices"
	"sync"
	"time"

	"shunt/agent/model"
)

// reuse is how long a look-up serves, from when it began. cloud-init makes dozens of requests in a row.
const reuse = 2 * time.Second

// recent has the look-ups that further requests of the same guests may share.
//
// An address can pass to another instance only by a change to a port, which the server pushes to all agents at once.
// The L2 agent lets the new port use the address only after that push, and the same push ends the sharing here. So
// nothing is shared unless pushes have been heard on the present connection.
type recent struct {
	mu sync.Mutex
	// hearing is closed when the connection that has brought a push ends. It is nil before the first.
	hearing <-chan struct{}
	lookUps map[model.Guest]*lookUp
	swept   time.Time
}

type lookUp struct {
	began time.Time
	// done is closed once the rest is set.
	done     chan struct{}
	answered bool
	instance model.Instance
	networks []model.NetworkID
}

// join returns a look-up to wait for, or else one that the caller must make and finish.
func (r *recent) join(guest model.Guest) (l *lookUp, own bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	old := func(_ model.Guest, l *lookUp) bool { return now.Sub(l.began) > reuse }
	select {
	case <-r.hearing:
		r.hearing, r.lookUps = nil, nil
	default:
	}
	if l := r.lookUps[guest]; l != nil && !old(guest, l) {
		return l, false
	}
	if now.Sub(r.swept) > reuse {
		maps.DeleteFunc(r.lookUps, old)
		r.swept = now
	}
	l = &lookUp{began: now, done: make(chan struct{})}
	if r.hearing != nil {
		r.lookUps[guest] = l
	}
	return l, true
}

func (r *recent) finish(guest model.Guest, l *lookUp, instance model.Instance, networks []model.NetworkID, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	l.answered, l.instance, l.networks = err == nil, instance, networks
	if err != nil && r.lookUps[guest] == l {
		delete(r.lookUps, guest)
	}
	close(l.done)
}

// forget takes the ports of a push. One without a network could have been anywhere.
func (r *recent) forget(connection <-chan struct{}, changed []wirePort) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.hearing != connection {
		r.hearing, r.lookUps = connection, map[model.Guest]*lookUp{}
	}
	maps.DeleteFunc(r.lookUps, func(guest model.Guest, l *lookUp) bool {
		router := string(guest.Proxy.Router)
		return slices.ContainsFunc(changed, func(port wirePort) bool {
			return port.Network == "" || port.Network == guest.Proxy.Network ||
				router != "" && (!l.answered || port.Device == router || slices.Contains(l.networks, port.Network))
		})
	})
}
