package plan

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"shunt/agent/l2/state"
	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/set"
	"shunt/flows"
)

// tunnels is what the plan knows about tunnel ports.
type tunnels struct {
	// byName has the tunnel ports in OVSDB. names is its inverse, and also has the names that are being given.
	byName map[string]model.Tunnel
	names  set.Index[model.Tunnel, string]
	// numbers has the port numbers that the flows were compiled with.
	numbers map[model.NetworkType]flows.Tunnels
	// retiring has the numbers of the ports that are being replaced, while they are admitted.
	retiring map[model.Tunnel]model.OFPort
	// users has the networks for which l2population names a peer.
	users set.Index[model.Tunnel, *network]
	// dirty has those whose port may have to be made or removed, and made those of them that had none.
	dirty, made set.Of[model.Tunnel]
	// inherited is the state's InheritedForwarding as the flows were compiled with it.
	inherited bool
}

func newTunnels() tunnels {
	return tunnels{
		byName: map[string]model.Tunnel{}, retiring: map[model.Tunnel]model.OFPort{},
		numbers: map[model.NetworkType]flows.Tunnels{model.NetworkVXLAN: {}, model.NetworkGRE: {}, model.NetworkGeneve: {}},
	}
}

func (p *Plan) tunnelCompiler() flows.Tunnel {
	s := p.state.Settings
	return flows.Tunnel{Patch: p.tunnel.Outer.OFPort, ARPResponder: s.Tunnels.ARPResponder && s.Tunnels.L2Population, Distributed: s.DistributedRouting}
}

// tunnelSpec keeps the peer's address as the tunnel's port spells it, if it has one.
func (p *Plan) tunnelSpec(tunnel model.Tunnel, name string, have vswitch.Interface) vswitch.PortSpec {
	t := p.state.Settings.Tunnels
	spec := vswitch.PortSpec{Bridge: t.Bridge, Name: name, Type: string(tunnel.Type), Options: map[string]string{
		"local_ip": t.LocalIP.String(), "remote_ip": spelling(tunnel, have),
		"in_key": "flow", "out_key": "flow", "df_default": strconv.FormatBool(t.DontFragment),
	}}
	// A guest packet's mark must not steer the outer one, but hardware cannot offload the action that clears it.
	if p.state.System.OtherConfig["hw-offload"] != "true" {
		spec.Options["egress_pkt_mark"] = "0"
	}
	if tunnel.Type == model.NetworkVXLAN && t.VXLANPort != 0 && t.VXLANPort != model.DefaultVXLANPort {
		spec.Options["dst_port"] = strconv.Itoa(int(t.VXLANPort))
	}
	if tunnel.Type == model.NetworkGRE && tunnel.Peer.Is6() {
		spec.Type, spec.Options["packet_type"] = "ip6gre", "legacy_l2"
	}
	// The GRE device that OVS makes in the kernel drops every packet that has a checksum.
	if t.Checksum && (tunnel.Type != model.NetworkGRE || p.state.Settings.OVS.Datapath != model.KernelDatapath) {
		spec.Options["csum"] = "true"
	}
	if t.NoChecksum && tunnel.Type != model.NetworkGRE && tunnel.Peer.Is6() {
		spec.Options["csum"] = "false"
	}
	if t.TOS != "" {
		spec.Options["tos"] = t.TOS
	}
	return spec
}

// noteTunnelPort follows an interface that is or was a tunnel port.
func (p *Plan) noteTunnelPort(name string) {
	t := &p.tunnels
	if tunnel, known := t.byName[name]; known {
		delete(t.byName, name)
		t.names.Remove(name, tunnel)
		t.dirty.Add(tunnel)
	}
	iface := p.state.Interfaces[name]
	kind, _, _ := strings.Cut(name, "-")
	peer, err := netip.ParseAddr(iface.Options["remote_ip"])
	tunnel := model.Tunnel{Type: model.NetworkType(kind), Peer: peer}
	if err != nil || p.tunnel == nil || iface.Bridge != p.tunnel.Name || !tunnel.Type.Tunnelled() {
		return
	}
	if peer.Is4() && name == ipv4TunnelName(tunnel) || peer.Is6() && len(name) == vswitch.MaxDeviceName {
		t.byName[name] = tunnel
		t.names.Add(name, tunnel)
		t.dirty.Add(tunnel)
	}
}

// noteTunnels follows the source's tunnels. Once it has named them all, the ports and flows of others are given up.
func (p *Plan) noteTunnels(changes state.Changes) {
	t := &p.tunnels
	t.dirty.AddAll(changes.Tunnels)
	if p.tunnelsSynced != p.state.TunnelsSynced || changes.Release {
		p.tunnelsSynced = p.state.TunnelsSynced
		for tunnel := range t.names {
			t.dirty.Add(tunnel)
		}
		t.dirty.AddAll(p.state.Tunnels)
		for tunnel := range t.users {
			t.dirty.Add(tunnel)
		}
	}
	if len(changes.Tunnels) > 0 || t.inherited != p.state.InheritedForwarding {
		t.inherited = p.state.InheritedForwarding
		p.networks.markOn(p.tunnel)
	}
}

// forwardingOf returns where a tunnel network's remote ports are. Without l2population they may be behind any peer.
func (p *Plan) forwardingOf(n *network) (forwarding model.Forwarding) {
	if p.state.Settings.Tunnels.L2Population {
		return *cmp.Or(p.state.Forwarding[n.id], &forwarding)
	}
	for tunnel := range p.state.Tunnels {
		if tunnel.Type == n.Segment.Type {
			forwarding.Flood = append(forwarding.Flood, tunnel.Peer)
		}
	}
	slices.SortFunc(forwarding.Flood, netip.Addr.Compare)
	return forwarding
}

func (p *Plan) tunnelFlows(n *network, forwarding model.Forwarding) []flows.Flow {
	compiler, ports := p.tunnelCompiler(), p.tunnels.numbers[n.Segment.Type]
	compiled := slices.Concat(compiler.Network(n.Network), compiler.Remotes(n.Network, forwarding.Remotes, ports))
	// One flow holds all of a network's peers. Writing it from a partial list would cut off the rest.
	if n.recovered && p.tunnels.inherited {
		return compiled
	}
	return append(compiled, compiler.Flood(n.Network, forwarding.Flood, ports)...)
}

// setUsed records which tunnels l2population names for a network.
func (t *tunnels) setUsed(n *network, used []model.Tunnel) {
	if slices.Equal(n.tunnels, used) {
		return
	}
	t.dirty.Add(slices.Concat(n.tunnels, used)...)
	t.users.Remove(n, n.tunnels...)
	t.users.Add(n, used...)
	n.tunnels = used
}

func tunnelsOf(kind model.NetworkType, forwarding model.Forwarding) (used []model.Tunnel) {
	peers := slices.Clone(forwarding.Flood)
	for _, remote := range forwarding.Remotes {
		peers = append(peers, remote.Peer)
	}
	slices.SortFunc(peers, netip.Addr.Compare)
	for _, peer := range slices.Compact(peers) {
		used = append(used, model.Tunnel{Type: kind, Peer: peer})
	}
	return used
}

// tunnelPorts returns those that may have to be made or removed.
func (p *Plan) tunnelPorts() *Devices {
	t, devices := &p.tunnels, &Devices{Purpose: "update the tunnel ports"}
	for n := range p.networks.dirty {
		if n.Segment.Type.Tunnelled() && p.state.Settings.Tunnels.L2Population {
			t.setUsed(n, tunnelsOf(n.Segment.Type, p.forwardingOf(n)))
		}
	}
	for tunnel := range t.dirty {
		p.addTunnelRows(&devices.Rows, tunnel)
	}
	return devices
}

// addTunnelRows takes the next step towards one port for a tunnel that is wanted, and none for another.
func (p *Plan) addTunnelRows(rows *vswitch.Rows, tunnel model.Tunnel) {
	t := &p.tunnels
	ports := p.portsOf(tunnel)
	switch wanted := p.state.Tunnels.Has(tunnel) || len(t.users[tunnel]) > 0; {
	case !wanted && p.state.TunnelsSynced:
		rows.RemovedPorts = append(rows.RemovedPorts, set.Sorted(t.names[tunnel])...)
	case !wanted || ports.name == "":
	case ports.old.Name != "":
		p.rename(rows, tunnel, ports)
	default:
		for _, other := range set.Sorted(t.names[tunnel]) {
			if other != ports.name {
				rows.RemovedPorts = append(rows.RemovedPorts, other)
			}
		}
		rows.Ports = append(rows.Ports, p.tunnelSpec(tunnel, ports.name, ports.named))
		t.names.Add(ports.name, tunnel)
		if ports.named.Name == "" {
			t.made.Add(tunnel)
		}
	}
}

func (p *Plan) compileTunnels() {
	for tunnel := range p.tunnels.dirty {
		p.compileTunnel(tunnel)
	}
	if p.unwritten[p.tunnelsPlace()] == nil {
		p.tunnels.dirty, p.tunnels.made = nil, nil
	}
}

// compileTunnel follows a change of a tunnel port's number.
func (p *Plan) compileTunnel(tunnel model.Tunnel) {
	t, b, compiler := &p.tunnels, p.tunnel, p.tunnelCompiler()
	for name := range t.names[tunnel] {
		if _, exists := p.state.Interfaces[name]; !exists {
			t.names.Remove(name, tunnel)
		}
	}
	ports := p.portsOf(tunnel)
	old, now, retiring := t.numbers[tunnel.Type][tunnel.Peer], cmp.Or(ports.named.OFPort, ports.old.OFPort), model.OFPort(0)
	if now == 0 && ports.named.Error != "" {
		p.pass.Log(slog.LevelError, "a tunnel port does not work", slog.Any("type", tunnel.Type), slog.Any("peer", tunnel.Peer), slog.String("error", ports.named.Error))
	}
	if ports.named.OFPort != 0 && ports.named.Options["in_key"] == deafKey {
		retiring = ports.old.OFPort
	}
	retired := t.retiring[tunnel]
	if old == now && retired == retiring {
		return
	}
	set.Store(t.numbers[tunnel.Type], tunnel.Peer, now, now != 0)
	set.Store(t.retiring, tunnel, retiring, retiring != 0)
	p.update.Tunnels[tunnel] = now != 0
	for _, gone := range []model.OFPort{old, retired} {
		if gone != 0 && gone != now {
			b.Purge = append(b.Purge, compiler.LearnedBehind(gone))
		}
	}
	var compiled []flows.Flow
	for _, admitted := range []model.OFPort{now, retiring} {
		if admitted != 0 {
			compiled = append(compiled, compiler.Peer(tunnel.Type, admitted)...)
		}
	}
	if now != 0 && t.made.Has(tunnel) {
		b.Purge = append(b.Purge, compiler.LearnedBehind(now))
	}
	b.Table.Set(flows.Unit(fmt.Sprint("tunnel ", tunnel)), compiled)
	if p.state.Settings.Tunnels.L2Population {
		p.networks.dirty.AddAll(t.users[tunnel])
	} else {
		p.networks.markOn(b)
	}
}
