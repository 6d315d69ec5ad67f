package l2

import (
	"errors"
	"maps"
	"net/netip"
	"reflect"
	"slices"

	"shunt/agent/model"
	"shunt/agent/source/neutron/cache"
	"shunt/agent/source/neutron/rpc"
)

// fdbEntry is a MAC and an IP address. With zeros for both, it stands for flooding to a peer.
type fdbEntry [2]string

// fdbPeers lists entries by the tunnel address of their node.
type fdbPeers map[string][]fdbEntry

// fdb is what l2population has said about one network. Everything in it carries the moment when it was last said.
type fdb struct {
	kind    model.NetworkType
	flood   map[netip.Addr]cache.Moment
	remotes map[model.MAC]*remote
	// distributed has the MACs of the distributed routers on this node. The server names a peer for such a MAC when
	// the port's addresses change, but it is never remote.
	distributed map[model.MAC]bool
	// sent is what the agent has. dirty says that it may be out of date.
	sent  *model.Forwarding
	dirty bool
	// stale says that the server has to be asked for the whole table, and asked that it has been at least once.
	stale, asked bool
	// refreshed is when the table last had its turn in a routine refresh.
	refreshed cache.Moment
}

type remote struct {
	peer netip.Addr
	ips  map[netip.Addr]cache.Moment
}

func newFDB() *fdb {
	return &fdb{flood: map[netip.Addr]cache.Moment{}, remotes: map[model.MAC]*remote{}, stale: true}
}

// parsePeer returns the zero Addr for this node's own address.
func parsePeer(text string, local netip.Addr) (netip.Addr, error) {
	peer, err := rpc.ParseAddr(text)
	switch {
	case err != nil, peer == local:
		return netip.Addr{}, err
	case peer.Is4() != local.Is4(), peer.IsUnspecified(), peer.IsMulticast():
		return netip.Addr{}, errors.New(peer.String() + " cannot be a tunnel peer of " + local.String())
	}
	return peer, nil
}

// location is an fdbEntry that has been read.
type location struct {
	peer netip.Addr
	mac  model.MAC
	ip   netip.Addr
}

// decode returns the entries that can be read, and says what was wrong with the others.
func (peers fdbPeers) decode(local netip.Addr) (locations []location, skipped error) {
	for _, text := range slices.Sorted(maps.Keys(peers)) {
		peer, err := parsePeer(text, local)
		if err != nil {
			skipped = err
			continue
		}
		for _, e := range peers[text] {
			mac, errMAC := model.ParseMAC(e[0])
			ip, errIP := rpc.ParseAddr(e[1])
			if err := errors.Join(errMAC, errIP); err != nil {
				skipped = err
			} else if !mac.IsMulticast() {
				locations = append(locations, location{peer, mac, ip})
			}
		}
	}
	return locations, skipped
}

// add takes a zero peer for this node: the port has moved here, so no other has it any more.
func (f *fdb) add(peer netip.Addr, mac model.MAC, ip netip.Addr, now cache.Moment) {
	f.dirty = true
	switch {
	case !peer.IsValid():
		delete(f.remotes, mac)
	case mac == model.MAC{}:
		f.flood[peer] = now
	default:
		if r := f.remotes[mac]; r == nil || r.peer != peer {
			f.remotes[mac] = &remote{peer, map[netip.Addr]cache.Moment{}}
		}
		f.remotes[mac].ips[ip] = now
	}
}

// remove ignores a MAC that is behind another peer: after a migration, the old node's word may come last.
func (f *fdb) remove(peer netip.Addr, mac model.MAC, ip netip.Addr) {
	f.dirty = true
	if mac == (model.MAC{}) {
		delete(f.flood, peer)
	} else if r := f.remotes[mac]; r != nil && r.peer == peer {
		delete(r.ips, ip)
		if len(r.ips) == 0 {
			delete(f.remotes, mac)
		}
	}
}

// dropBefore removes what has not been said since a moment.
func (f *fdb) dropBefore(since cache.Moment) {
	f.dirty = true
	older := func(_ netip.Addr, said cache.Moment) bool { return said < since }
	maps.DeleteFunc(f.flood, older)
	maps.DeleteFunc(f.remotes, func(_ model.MAC, r *remote) bool {
		maps.DeleteFunc(r.ips, older)
		return len(r.ips) == 0
	})
}

func (f *fdb) dropPeer(peer netip.Addr) {
	f.dirty = true
	delete(f.flood, peer)
	maps.DeleteFunc(f.remotes, func(_ model.MAC, r *remote) bool { return r.peer == peer })
}

func (f *fdb) setDistributed(macs map[model.MAC]bool) {
	f.dirty = f.dirty || !maps.Equal(macs, f.distributed)
	f.distributed = macs
}

// changed returns the table if the agent's copy is out of date, and otherwise nil.
func (f *fdb) changed() *model.Forwarding {
	if !f.dirty {
		return nil
	}
	f.dirty = false
	next := &model.Forwarding{Flood: slices.SortedFunc(maps.Keys(f.flood), netip.Addr.Compare)}
	// An address is its latest holder's, even if the removal of an earlier one was never announced.
	latest := map[netip.Addr]cache.Moment{}
	for _, r := range f.remotes {
		for ip, said := range r.ips {
			latest[ip] = max(latest[ip], said)
		}
	}
	for _, mac := range slices.SortedFunc(maps.Keys(f.remotes), model.MAC.Compare) {
		if f.distributed[mac] {
			continue
		}
		r := f.remotes[mac]
		ips := slices.SortedFunc(maps.Keys(r.ips), netip.Addr.Compare)
		ips = slices.DeleteFunc(ips, func(ip netip.Addr) bool { return r.ips[ip] < latest[ip] })
		next.Remotes = append(next.Remotes, model.RemotePort{MAC: mac, IPs: ips, Peer: r.peer})
	}
	if reflect.DeepEqual(next, f.sent) {
		return nil
	}
	f.sent = next
	return next
}
