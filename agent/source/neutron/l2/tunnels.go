package l2

import (
	"net/netip"
	"slices"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
)

// tunnels follows the other nodes: all of them, or with l2population those that share a network with this one.
// It does no I/O.
type tunnels struct {
	settings model.TunnelSettings
	// networks are the tunnel networks that have a port here. It stays empty without l2population.
	networks map[model.NetworkID]*fdb
	// peers has the moment when each was last heard of. It stays empty with l2population.
	peers map[model.Tunnel]cache.Moment
	// peerChanges is what the agent is yet to be told.
	peerChanges map[model.Tunnel]bool
	// listed has the types whose whole list of peers has been taken.
	listed map[model.NetworkType]bool
}

func newTunnels(settings model.TunnelSettings) *tunnels {
	return &tunnels{settings: settings, networks: map[model.NetworkID]*fdb{}, peers: map[model.Tunnel]cache.Moment{}}
}

func (t *tunnels) carries(kind model.NetworkType) bool {
	return slices.Contains(t.settings.Types, kind)
}

func (t *tunnels) add(tunnel model.Tunnel, now cache.Moment) {
	if t.settings.L2Population {
		return
	}
	if _, known := t.peers[tunnel]; !known {
		put(&t.peerChanges, tunnel, true)
	}
	t.peers[tunnel] = max(t.peers[tunnel], now)
}

func (t *tunnels) remove(tunnel model.Tunnel) {
	if _, known := t.peers[tunnel]; known {
		delete(t.peers, tunnel)
		put(&t.peerChanges, tunnel, false)
	}
	for _, f := range t.networks {
		if f.kind == tunnel.Type {
			f.dropPeer(tunnel.Peer)
		}
	}
}

// setPeers takes the server's whole list for one type, as it was at asOf.
func (t *tunnels) setPeers(kind model.NetworkType, peers []netip.Addr, asOf cache.Moment) {
	for _, peer := range peers {
		t.add(model.Tunnel{Type: kind, Peer: peer}, asOf)
	}
	for tunnel, heard := range t.peers {
		if tunnel.Type == kind && heard < asOf {
			t.remove(tunnel)
		}
	}
	put(&t.listed, kind, true)
}

func (t *tunnels) allListed() bool {
	return !slices.ContainsFunc(t.settings.Types, func(kind model.NetworkType) bool { return !t.listed[kind] })
}

// change applies l2population's word on a network, if the node is on it.
func (t *tunnels) change(network model.NetworkID, added, removed []location, now cache.Moment) {
	f := t.networks[network]
	if f == nil {
		return
	}
	for _, l := range removed {
		f.remove(l.peer, l.mac, l.ip)
	}
	for _, l := range added {
		f.add(l.peer, l.mac, l.ip, now)
	}
}

// follow starts and stops to keep networks, as their ports come and go.
func (t *tunnels) follow(plugged map[model.PortID]*pluggedPort, u *model.SwitchUpdate) {
	if !t.settings.L2Population {
		return
	}
	used := map[model.NetworkID]bool{}
	routers := map[model.NetworkID]map[model.MAC]bool{}
	for _, port := range plugged {
		p := port.sent
		if p == nil || !t.carries(p.Segment.Type) {
			continue
		}
		used[p.Network] = true
		if t.networks[p.Network] == nil {
			t.networks[p.Network] = newFDB()
		}
		t.networks[p.Network].kind = p.Segment.Type
		if p.Distributed() {
			macs := routers[p.Network]
			put(&macs, p.MAC, true)
			routers[p.Network] = macs
		}
	}
	for id, f := range t.networks {
		f.setDistributed(routers[id])
		if !used[id] {
			delete(t.networks, id)
			if f.sent != nil {
				put(&u.Forwarding, id, nil)
			}
		}
	}
}

// update adds to u what has changed since the last call.
func (t *tunnels) update(u *model.SwitchUpdate) {
	u.Tunnels, t.peerChanges = t.peerChanges, nil
	for id, f := range t.networks {
		if forwarding := f.changed(); forwarding != nil {
			put(&u.Forwarding, id, forwarding)
		}
	}
}
