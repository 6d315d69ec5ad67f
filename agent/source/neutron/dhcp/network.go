package dhcp

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
)

// A moment orders what the source hears. The answer to a call holds for the moment when it was asked for.
type moment uint64

// now needs the lock, as all in this file does.
func (s *Source) now() moment {
	s.clock++
	return s.clock
}

// network is the newest that is known of one network, however notices and answers are ordered.
type network struct {
	// scheduled says that the network is this agent's, as of scheduledAt.
	scheduled   bool
	scheduledAt moment
	// info is nil if the network is gone, or has not been fetched. It must be fetched again if doubted is not before infoAt.
	info            *info
	infoAt, doubted moment
	ports           map[model.PortID]*port

	// No call is made for the agent's own ports while heldUntil is set. failure is that of the last such call.
	heldUntil time.Time
	failures  int
	failure   error
}

type port struct {
	// value is nil for a port that is gone, and is never changed in place.
	value    *model.DHCPPort
	project  string
	revision int64
	asOf     moment
	// goneAt is when the port was found gone. Until cache.Retention has passed, a late notice could bring it back.
	goneAt time.Time
	// announced says that a notice is behind value, and ready that the agent serves it.
	announced, ready bool
}

func (s *Source) network(id model.NetworkID) *network {
	if s.networks[id] == nil {
		s.networks[id] = &network{ports: map[model.PortID]*port{}}
	}
	return s.networks[id]
}

func (n *network) schedule(scheduled bool, asOf moment) {
	if asOf > n.scheduledAt {
		n.scheduled, n.scheduledAt = scheduled, asOf
	}
}

func (n *network) outdated() bool { return n.doubted >= n.infoAt }

func (n *network) served() bool {
	return n.scheduled && n.info != nil && n.info.adminUp && len(n.info.local) > 0
}

// livePorts returns them sorted by ID.
func (n *network) livePorts() (live []*port) {
	for _, id := range slices.Sorted(maps.Keys(n.ports)) {
		if p := n.ports[id]; p.value != nil {
			live = append(live, p)
		}
	}
	return live
}

// fetched takes the server's answer for a network, which is nil if that is gone.
func (s *Source) fetched(n *network, w *wireNetwork, fresh *info, asOf moment) {
	if asOf < n.infoAt {
		return
	}
	changed := !reflect.DeepEqual(n.info, fresh)
	n.info, n.infoAt = fresh, asOf
	if fresh != nil && fresh.invalid != nil {
		return
	}
	listed := map[model.PortID]bool{}
	if w != nil {
		for _, text := range w.Ports {
			wire, value, err := decodePort(text)
			listed[wire.ID] = true
			if err != nil {
				s.Log.Warn("cannot read a port; it stays as it was", "network", w.ID, "port", fmt.Sprintf("%.64s", wire.ID), "error", err)
				continue
			}
			s.put(n, wire, value, asOf)
		}
	}
	for id, p := range n.ports {
		if p.value != nil && !listed[id] && p.asOf < asOf {
			n.remove(id, asOf)
			changed = true
		}
	}
	// What the agent is applying now may lack a waiting port's subnet, or give its address to another.
	for _, p := range n.ports {
		if changed && p.value != nil && !p.ready {
			s.renew(p, *p.value)
		}
	}
	maps.DeleteFunc(n.ports, func(_ model.PortID, p *port) bool { return p.value == nil && time.Since(p.goneAt) > cache.Retention })
}

// put ignores an older state. Not every change raises the revision, so the later moment breaks a tie.
func (s *Source) put(n *network, w wirePort, value *model.DHCPPort, asOf moment) {
	p := n.ports[w.ID]
	switch {
	case p == nil:
		p = new(port)
		n.ports[w.ID] = p
	case p.value == nil && p.asOf > asOf, p.value != nil && (p.revision > w.Revision || p.revision == w.Revision && p.asOf > asOf):
		return
	}
	p.project, p.revision, p.asOf = w.Project, w.Revision, max(p.asOf, asOf)
	if !p.equals(value) {
		s.renew(p, *value)
	}
}

func (p *port) equals(value *model.DHCPPort) bool {
	if p.value == nil {
		return false
	}
	known := *p.value
	known.Version = value.Version
	return reflect.DeepEqual(&known, value)
}

// renew has the port reported once more, when the agent serves it as it is now.
func (s *Source) renew(p *port, value model.DHCPPort) {
	value.Version = uint64(s.now())
	p.value, p.ready = &value, false
}

func (n *network) remove(id model.PortID, asOf moment) {
	if p := n.ports[id]; p != nil {
		p.value = nil // A report may be waiting for it.
	}
	n.ports[id] = &port{asOf: asOf, goneAt: time.Now()}
}

// announce takes a notice of a port.
func (s *Source) announce(n *network, w wirePort, value *model.DHCPPort) {
	if p := n.ports[w.ID]; p != nil && p.value == nil {
		return // Neutron does not use an id again, so this is late.
	}
	s.put(n, w, value, s.now())
	// Each change that is announced has the server wait for the report anew.
	p := n.ports[w.ID]
	s.renew(p, *p.value)
	p.announced = true
	// The notice may have overtaken another, or been overtaken. The server knows which.
	if !p.equals(value) || n.contradicts(value) {
		n.doubted = s.now()
	}
}

// contradicts reports whether a port is in an unknown subnet, or has another's address.
func (n *network) contradicts(value *model.DHCPPort) bool {
	if n.info == nil {
		return false
	}
	for _, a := range value.Addresses {
		if _, known := n.info.enabled[a.Subnet]; !known {
			return true
		}
		for id, other := range n.ports {
			if id != value.ID && other.value != nil &&
				slices.ContainsFunc(other.value.Addresses, func(b model.DHCPAddress) bool { return b.Address == a.Address }) {
				return true
			}
		}
	}
	return false
}

// desired returns nil for a network that is not to be served.
func (s *Source) desired(id model.NetworkID, n *network) *model.DHCPNetwork {
	switch {
	case n.scheduled && n.info != nil && n.info.invalid != nil:
		return &model.DHCPNetwork{ID: id, Invalid: n.info.invalid}
	case !n.served():
		return nil
	}
	want := &model.DHCPNetwork{ID: id, Name: n.info.name, MTU: n.info.mtu, Remote: n.info.remote, Incomplete: n.failure}
	for _, server := range s.servers(id, n) {
		if server.port != nil {
			server.Port = server.port.ID
		}
		want.Servers, want.Incomplete = append(want.Servers, server.DHCPServer), cmp.Or(want.Incomplete, server.clash)
	}
	for _, p := range n.livePorts() {
		want.Ports = append(want.Ports, *p.value)
	}
	return want
}
