package neutron

import (
	"net/netip"
	"slices"

	"shunt/agent/model"
)

// tunnels follows the other nodes: all of them, or with l2population those that share a network with this one.
// It does no I/O.
type tunnels struct {
	settings model.TunnelSettings
	// networks are the tunnel networks that have a port here. It stays empty without l2population.
	networks map[model.NetworkID]*fdb
	// peers has the moment when each was last heard of. It stays empty with l2population.
	peers map[netip.Addr]moment
	// peerChanges is what the agent is yet to be told.
	peerChanges map[netip.Addr]bool
}

func newTunnels(settings model.TunnelSettings) *tunnels {
	return &tunnels{settings: settings, networks: map[model.NetworkID]*fdb{}, peers: map[netip.Addr]moment{}}
}

func (t *tunnels) carries(kind model.NetworkType) bool {
	return slices.Contains(t.settings.Types, kind)
}

func (t *tunnels) addPeer(peer netip.Addr, now moment) {
	if t.settings.L2Population || !peer.IsValid() {
		return
	}
	if _, known := t.peers[peer]; !known {
		put(&t.peerChanges, peer, true)
	}
	t.peers[peer] = max(t.peers[peer], now)
}

func (t *tunnels) removePeer(peer netip.Addr) {
	if _, known := t.peers[peer]; known {
		delete(t.peers, peer)
		put(&t.peerChanges, peer, false)
	}
	for _, f := range t.networks {
		f.dropPeer(peer)
	}
}

// setPeers takes the server's whole list, as it was at asOf.
func (t *tunnels) setPeers(peers []netip.Addr, asOf moment) {
	for _, peer := range peers {
		t.addPeer(peer, asOf)
	}
	for peer, heard := range t.peers {
		if heard < asOf {
			t.removePeer(peer)
		}
	}
}

// change applies l2population's word on a network, if the node is on it.
func (t *tunnels) change(network model.NetworkID, added, removed fdbPeers, now moment) error {
	f := t.networks[network]
	if f == nil {
		return nil
	}
	errRemoved := removed.eachEntry(t.settings.LocalIP, f.remove)
	errAdded := added.eachEntry(t.settings.LocalIP, func(peer netip.Addr, mac model.MAC, ip netip.Addr) {
		f.add(peer, mac, ip, now)
	})
	if errAdded != nil {
		return errAdded
	}
	return errRemoved
}

// follow starts and stops to keep networks, as their ports come and go.
func (t *tunnels) follow(plugged map[model.PortID]*pluggedPort, u *model.SwitchUpdate) {
	if !t.settings.L2Population {
		return
	}
	used := map[model.NetworkID]bool{}
	for _, p := range plugged {
		if p.sent != nil && t.carries(p.sent.Segment.Type) {
			used[p.sent.Network] = true
			if t.networks[p.sent.Network] == nil {
				t.networks[p.sent.Network] = newFDB()
			}
		}
	}
	for id, f := range t.networks {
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
	u.Peers, t.peerChanges = t.peerChanges, nil
	for id, f := range t.networks {
		if forwarding := f.changed(); forwarding != nil {
			put(&u.Forwarding, id, forwarding)
		}
	}
}
