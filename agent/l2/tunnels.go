package l2

import (
	"cmp"
	"context"
	"crypto/sha1"
	"encoding/base32"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/ovs/vswitch"
	"shunt/flows"
)

// tunnelState is what the agent knows about tunnel ports.
type tunnelState struct {
	// devices has the tunnel ports in OVSDB, by their names, and names is its inverse.
	devices map[string]model.Tunnel
	names   map[model.Tunnel]string
	// byType has the port numbers that the flows were compiled with.
	byType map[model.NetworkType]flows.Tunnels
	// users has the networks for which l2population names a peer.
	users index[model.Tunnel, *network]
	// inherited says that the bridge holds an earlier agent's forwarding flows, which stay until the source has caught up.
	inherited bool
}

func newTunnelState() tunnelState {
	byType := map[model.NetworkType]flows.Tunnels{model.NetworkVXLAN: {}, model.NetworkGRE: {}, model.NetworkGeneve: {}}
	return tunnelState{devices: map[string]model.Tunnel{}, names: map[model.Tunnel]string{}, byType: byType}
}

func (a *Agent) tunnelCompiler() flows.Tunnel {
	t := a.settings.Tunnels
	return flows.Tunnel{
		Patch: a.tunnel.outer.ofport, ARPResponder: t.ARPResponder && t.L2Population, Distributed: a.settings.DistributedRouting,
	}
}

// tunnelName returns the stock agent's name for a tunnel's port.
func tunnelName(t model.Tunnel) string {
	if t.Peer.Is4() {
		return fmt.Sprintf("%s-%x", t.Type, t.Peer.As4())
	}
	sum := sha1.Sum([]byte(t.Peer.String()))
	return (string(t.Type) + "-" + strings.ToLower(base32.StdEncoding.EncodeToString(sum[:])))[:maxDeviceName]
}

// portName returns the name that a tunnel's port has, or would get. The stock agent hashes an IPv6 address as the
// peer's configuration spells it, and OVS would refuse a second port to the same peer.
func (s *tunnelState) portName(tunnel model.Tunnel) string {
	return cmp.Or(s.names[tunnel], tunnelName(tunnel))
}

func (a *Agent) tunnelSpec(tunnel model.Tunnel) vswitch.PortSpec {
	t := a.settings.Tunnels
	spec := vswitch.PortSpec{Bridge: a.tunnel.name, Name: a.tunnels.portName(tunnel), Type: string(tunnel.Type), Options: map[string]string{
		"local_ip": t.LocalIP.String(), "remote_ip": tunnel.Peer.String(),
		"in_key": "flow", "out_key": "flow", "df_default": strconv.FormatBool(t.DontFragment),
	}}
	// A guest packet's mark must not steer the outer one, but hardware cannot offload the action that clears it.
	if a.db.System().OtherConfig["hw-offload"] != "true" {
		spec.Options["egress_pkt_mark"] = "0"
	}
	if tunnel.Type == model.NetworkVXLAN && t.VXLANPort != 0 && t.VXLANPort != model.DefaultVXLANPort {
		spec.Options["dst_port"] = strconv.Itoa(int(t.VXLANPort))
	}
	if tunnel.Type == model.NetworkGRE && tunnel.Peer.Is6() {
		spec.Type, spec.Options["packet_type"] = "ip6gre", "legacy_l2"
	}
	// The GRE device that OVS makes in the kernel drops every packet that has a checksum.
	if t.Checksum && (tunnel.Type != model.NetworkGRE || a.settings.OVS.Datapath != model.KernelDatapath) {
		spec.Options["csum"] = "true"
	}
	if t.TOS != "" {
		spec.Options["tos"] = t.TOS
	}
	return spec
}

// absorbTunnel follows the tunnel ports. iface is zero if the interface has gone.
func (a *Agent) absorbTunnel(name string, iface vswitch.Interface) {
	if tunnel, known := a.tunnels.devices[name]; known {
		delete(a.tunnels.devices, name)
		delete(a.tunnels.names, tunnel)
		a.dirty.tunnels.add(tunnel)
	}
	kind, _, _ := strings.Cut(name, "-")
	peer, err := netip.ParseAddr(iface.Options["remote_ip"])
	tunnel := model.Tunnel{Type: model.NetworkType(kind), Peer: peer}
	if err != nil || a.tunnel == nil || iface.Bridge != a.tunnel.name || !tunnel.Type.Tunnelled() {
		return
	}
	if name == tunnelName(tunnel) || peer.Is6() && len(name) == maxDeviceName {
		a.tunnels.devices[name], a.tunnels.names[tunnel] = tunnel, name
		a.dirty.tunnels.add(tunnel)
	}
}

// acceptTunnels takes in the tunnels that have come and gone. With l2population the networks name them instead.
func (a *Agent) acceptTunnels(changes map[model.Tunnel]bool) {
	if len(changes) == 0 || a.tunnel == nil || a.settings.Tunnels.L2Population {
		return
	}
	for tunnel, present := range changes {
		a.desired.tunnels.put(tunnel, present && slices.Contains(a.settings.Tunnels.Types, tunnel.Type))
		if tunnel.Type.Tunnelled() {
			a.dirty.tunnels.add(tunnel)
		}
	}
	a.markNetworksOf(a.tunnel)
}

// sweepTunnels gives up the tunnel ports and forwarding flows that the source has not confirmed.
func (a *Agent) sweepTunnels() {
	for _, tunnel := range a.tunnels.devices {
		a.dirty.tunnels.add(tunnel)
	}
	if a.tunnels.inherited {
		a.tunnels.inherited, a.tunnel.stale = false, true
		a.markNetworksOf(a.tunnel)
	}
}

// forwardingOf returns where a tunnel network's remote ports are. Without l2population they may be behind any peer.
func (a *Agent) forwardingOf(n *network) (forwarding model.Forwarding) {
	if !a.settings.Tunnels.L2Population {
		for tunnel := range a.desired.tunnels {
			if tunnel.Type == n.Segment.Type {
				forwarding.Flood = append(forwarding.Flood, tunnel.Peer)
			}
		}
		slices.SortFunc(forwarding.Flood, netip.Addr.Compare)
	} else if known := a.desired.forwarding[n.id]; known != nil {
		forwarding = *known
	}
	return forwarding
}

func (a *Agent) tunnelFlows(n *network, forwarding model.Forwarding) []flows.Flow {
	compiler, ports := a.tunnelCompiler(), a.tunnels.byType[n.Segment.Type]
	compiled := slices.Concat(compiler.Network(n.Network), compiler.Remotes(n.Network, forwarding.Remotes, ports))
	// One flow holds all of a network's peers. Writing it from a partial list would cut off the rest.
	if n.recovered && a.tunnels.inherited {
		return compiled
	}
	return append(compiled, compiler.Flood(n.Network, forwarding.Flood, ports)...)
}

// setTunnels records which tunnels l2population names for a network, and marks those that may need a port made or removed.
func (a *Agent) setTunnels(n *network, tunnels []model.Tunnel) {
	if slices.Equal(n.tunnels, tunnels) {
		return
	}
	for _, tunnel := range slices.Concat(n.tunnels, tunnels) {
		a.dirty.tunnels.add(tunnel)
	}
	a.tunnels.users.remove(n, n.tunnels...)
	a.tunnels.users.add(n, tunnels...)
	n.tunnels = tunnels
}

func tunnelsOf(kind model.NetworkType, forwarding model.Forwarding) (tunnels []model.Tunnel) {
	peers := slices.Clone(forwarding.Flood)
	for _, remote := range forwarding.Remotes {
		peers = append(peers, remote.Peer)
	}
	slices.SortFunc(peers, netip.Addr.Compare)
	for _, peer := range slices.Compact(peers) {
		tunnels = append(tunnels, model.Tunnel{Type: kind, Peer: peer})
	}
	return tunnels
}

// syncTunnels makes and removes tunnel ports.
func (a *Agent) syncTunnels(ctx context.Context) error {
	if a.tunnel == nil {
		return nil
	}
	for n := range a.dirty.networks {
		if n.bridge == a.tunnel && a.settings.Tunnels.L2Population {
			a.setTunnels(n, tunnelsOf(n.Segment.Type, a.forwardingOf(n)))
		}
	}
	var txn ovs.Txn
	var existed set[model.Tunnel]
	for tunnel := range a.dirty.tunnels {
		iface, exists := a.db.Interface(a.tunnels.portName(tunnel))
		existed.put(tunnel, exists)
		switch {
		case a.desired.tunnels.has(tunnel) || len(a.tunnels.users[tunnel]) > 0:
			txn.EnsurePort(a.db, a.tunnelSpec(tunnel))
		case exists && a.desired.tunnelsSynced:
			txn.DeletePort(iface)
		}
	}
	if err := a.apply(ctx, "update the tunnel ports", &txn); err != nil {
		return err
	}
	for tunnel := range a.dirty.tunnels {
		a.compileTunnel(tunnel, existed.has(tunnel))
	}
	a.dirty.tunnels = nil
	return nil
}

// compileTunnel follows a change of a tunnel port's number.
func (a *Agent) compileTunnel(tunnel model.Tunnel, existed bool) {
	ports := a.tunnels.byType[tunnel.Type]
	iface, _ := a.db.Interface(a.tunnels.portName(tunnel))
	if iface.Error != "" {
		a.log.Error("a tunnel port does not work", "type", tunnel.Type, "peer", tunnel.Peer, "error", iface.Error)
	}
	old, now := ports[tunnel.Peer], iface.OFPort
	if old == now {
		return
	}
	put(ports, tunnel.Peer, now, now != 0)
	if tunnel.Type == model.NetworkVXLAN {
		a.fast.SetPeer(tunnel.Peer, now != 0)
	}
	compiler := a.tunnelCompiler()
	if old != 0 {
		a.tunnel.purge = append(a.tunnel.purge, compiler.LearnedBehind(old))
	}
	var compiled []flows.Flow
	if now != 0 {
		compiled = compiler.Peer(tunnel.Type, now)
		if !existed {
			a.tunnel.purge = append(a.tunnel.purge, compiler.LearnedBehind(now))
		}
	}
	a.tunnel.table.Set(flows.Unit("tunnel "+tunnelName(tunnel)), compiled)
	if a.settings.Tunnels.L2Population {
		a.dirty.networks.addAll(a.tunnels.users[tunnel])
	} else {
		a.markNetworksOf(a.tunnel)
	}
}
