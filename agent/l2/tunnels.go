package l2

import (
	"context"
	"crypto/sha1"
	"encoding/base32"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/flows"
)

const defaultVXLANPort = 4789

// tunnelState is what the agent knows about tunnel ports.
type tunnelState struct {
	// devices gives the peer of each tunnel port in OVSDB, by the port's name.
	devices map[string]netip.Addr
	// ports has the port numbers that the flows were compiled with.
	ports flows.Tunnels
	// users has the networks for which l2population names a peer.
	users index[netip.Addr, *network]
	// inherited says that the bridge holds an earlier agent's forwarding flows, which stay until the source has caught up.
	inherited bool
}

func newTunnelState() tunnelState {
	return tunnelState{devices: map[string]netip.Addr{}, ports: flows.Tunnels{}}
}

func (a *Agent) tunnelCompiler() flows.Tunnel {
	t := a.settings.Tunnels
	return flows.Tunnel{Patch: a.tunnel.outer.ofport, ARPResponder: t.ARPResponder && t.L2Population}
}

// tunnelName returns the stock agent's name for the port that leads to peer.
func tunnelName(peer netip.Addr) string {
	if peer.Is4() {
		return fmt.Sprintf("%s-%x", model.NetworkVXLAN, peer.As4())
	}
	sum := sha1.Sum([]byte(peer.String()))
	return (string(model.NetworkVXLAN) + "-" + strings.ToLower(base32.StdEncoding.EncodeToString(sum[:])))[:maxDeviceName]
}

func (a *Agent) tunnelSpec(peer netip.Addr) ovs.PortSpec {
	t := a.settings.Tunnels
	options := map[string]string{
		"local_ip": t.LocalIP.String(), "remote_ip": peer.String(),
		"in_key": "flow", "out_key": "flow", "df_default": strconv.FormatBool(t.DontFragment),
	}
	// A guest packet's mark must not steer the outer one, but hardware cannot offload the action that clears it.
	if a.db.System().OtherConfig["hw-offload"] != "true" {
		options["egress_pkt_mark"] = "0"
	}
	if t.VXLANPort != 0 && t.VXLANPort != defaultVXLANPort {
		options["dst_port"] = strconv.Itoa(int(t.VXLANPort))
	}
	if t.Checksum {
		options["csum"] = "true"
	}
	if t.TOS != "" {
		options["tos"] = t.TOS
	}
	return ovs.PortSpec{Bridge: a.tunnel.name, Name: tunnelName(peer), Type: string(model.NetworkVXLAN), Options: options}
}

// absorbTunnel follows the tunnel ports. iface is zero if the interface has gone.
func (a *Agent) absorbTunnel(name string, iface ovs.Interface) {
	if peer, known := a.tunnels.devices[name]; known {
		delete(a.tunnels.devices, name)
		a.dirty.peers.add(peer)
	}
	peer, err := netip.ParseAddr(iface.Options["remote_ip"])
	if err == nil && a.tunnel != nil && iface.Bridge == a.tunnel.name && name == tunnelName(peer) {
		a.tunnels.devices[name] = peer
		a.dirty.peers.add(peer)
	}
}

// sweepTunnels gives up the tunnel ports and forwarding flows that the source has not confirmed.
func (a *Agent) sweepTunnels() {
	for _, peer := range a.tunnels.devices {
		a.dirty.peers.add(peer)
	}
	if a.tunnels.inherited {
		a.tunnels.inherited, a.tunnel.stale = false, true
		a.markNetworksOf(a.tunnel)
	}
}

// forwardingOf returns where a tunnel network's remote ports are. Without l2population they may be behind any peer.
func (a *Agent) forwardingOf(n *network) model.Forwarding {
	if !a.settings.Tunnels.L2Population {
		return model.Forwarding{Flood: slices.SortedFunc(maps.Keys(a.desired.peers), netip.Addr.Compare)}
	}
	if forwarding := a.desired.forwarding[n.id]; forwarding != nil {
		return *forwarding
	}
	return model.Forwarding{}
}

func (a *Agent) tunnelFlows(n *network, forwarding model.Forwarding) []flows.Flow {
	compiler := a.tunnelCompiler()
	compiled := slices.Concat(compiler.Network(n.Network), compiler.Remotes(n.Network, forwarding.Remotes, a.tunnels.ports))
	// One flow holds all of a network's peers. Writing it from a partial list would cut off the rest.
	if n.recovered && a.tunnels.inherited {
		return compiled
	}
	return append(compiled, compiler.Flood(n.Network, forwarding.Flood, a.tunnels.ports)...)
}

// setPeers records which peers l2population names for a network, and marks those that may need a port made or removed.
func (a *Agent) setPeers(n *network, peers []netip.Addr) {
	if slices.Equal(n.peers, peers) {
		return
	}
	for _, peer := range slices.Concat(n.peers, peers) {
		a.dirty.peers.add(peer)
	}
	a.tunnels.users.remove(n, n.peers...)
	a.tunnels.users.add(n, peers...)
	n.peers = peers
}

func peersOf(forwarding model.Forwarding) []netip.Addr {
	peers := slices.Clone(forwarding.Flood)
	for _, remote := range forwarding.Remotes {
		peers = append(peers, remote.Peer)
	}
	slices.SortFunc(peers, netip.Addr.Compare)
	return slices.Compact(peers)
}

// syncTunnels makes and removes tunnel ports.
func (a *Agent) syncTunnels(ctx context.Context) error {
	if a.tunnel == nil {
		a.dirty.peers = nil
		return nil
	}
	for n := range a.dirty.networks {
		if n.bridge == a.tunnel && a.settings.Tunnels.L2Population {
			a.setPeers(n, peersOf(a.forwardingOf(n)))
		}
	}
	var txn ovs.Txn
	var existed set[netip.Addr]
	for peer := range a.dirty.peers {
		iface, exists := a.db.Interface(tunnelName(peer))
		if exists {
			existed.add(peer)
		}
		switch {
		case a.desired.peers.has(peer) || len(a.tunnels.users[peer]) > 0:
			txn.EnsurePort(a.db, a.tunnelSpec(peer))
		case exists && a.desired.tunnelsSynced:
			txn.DeletePort(iface)
		}
	}
	if err := a.apply(ctx, "update the tunnel ports", &txn); err != nil {
		return err
	}
	for peer := range a.dirty.peers {
		a.compilePeer(peer, existed.has(peer))
	}
	a.dirty.peers = nil
	return nil
}

// compilePeer follows a change of a tunnel port's number.
func (a *Agent) compilePeer(peer netip.Addr, existed bool) {
	iface, _ := a.db.Interface(tunnelName(peer))
	if iface.Error != "" {
		a.log.Error("a tunnel port does not work", "peer", peer, "error", iface.Error)
	}
	old, now := a.tunnels.ports[peer], iface.OFPort
	if old == now {
		return
	}
	put(a.tunnels.ports, peer, now, now != 0)
	a.fast.dirtyPeers.add(peer)
	compiler := a.tunnelCompiler()
	if old != 0 {
		a.tunnel.purge = append(a.tunnel.purge, compiler.LearnedBehind(old))
	}
	var compiled []flows.Flow
	if now != 0 {
		compiled = compiler.Peer(now)
		if !existed {
			a.tunnel.purge = append(a.tunnel.purge, compiler.LearnedBehind(now))
		}
	}
	a.tunnel.table.Set(flows.Unit("peer "+peer.String()), compiled)
	if a.settings.Tunnels.L2Population {
		a.dirty.networks.addAll(a.tunnels.users[peer])
	} else {
		a.markNetworksOf(a.tunnel)
	}
}
