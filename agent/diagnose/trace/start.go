package trace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/maps"
)

// frame is the packet as it enters OVS.
type frame struct {
	in      ovs.Attachment
	network admin.WiredNetwork
	// sender is nil for a frame from another node.
	sender    *admin.WiredPort
	sourceMAC model.MAC
	to        neighbour
	// nextHop is the address by which a router or the request has named it, if one has.
	nextHop netip.Addr
}

// start finds the sender, and returns its frame.
func (t *tracer) start(ctx context.Context, request Request) (f frame, err error) {
	if request.Network != "" {
		if t.network, err = admin.FindNetwork(t.status.Ports, request.Network); err != nil {
			return f, err
		}
	}
	port, err := t.findSender(request)
	addr, _ := netip.ParseAddr(request.From)
	if !t.packet.Source.IsValid() {
		t.packet.Source = addr
	}
	if source := t.packet.Source; source.IsValid() && (source.Is4() != request.To.Is4() || source.Zone() != "") {
		return f, fmt.Errorf("%s cannot be the source of a packet to %s", source, request.To)
	}
	switch {
	case err == nil:
		f, err = t.startAtPort(ctx, port, request.Via)
	case errors.Is(err, admin.ErrNoSuchPort) && addr.IsValid():
		f, err = t.startElsewhere(request)
	}
	f.sourceMAC = cmp.Or(request.SourceMAC, f.sourceMAC)
	t.probe.SourceMAC, t.probe.DestinationMAC, t.probe.Protocol = f.sourceMAC, f.to.mac, t.packet.protocol()
	t.probe.Source, t.probe.Destination = t.packet.ends()
	return f, err
}

func (t *tracer) startAtPort(ctx context.Context, port admin.Port, via string) (f frame, err error) {
	if !t.packet.Source.IsValid() {
		t.packet.Source, _ = find(port.Addresses, func(a netip.Addr) bool { return a.Is4() == t.packet.Destination.Is4() })
		if to := t.packet.Destination; to.Is6() && (to.IsLinkLocalUnicast() || to.IsLinkLocalMulticast()) {
			t.packet.Source = port.MAC.LinkLocal()
		}
	}
	if f = t.sendFrom(port, StageSource); t.Verdict != "" {
		return f, nil
	}
	if !t.packet.Source.IsValid() {
		return f, fmt.Errorf("port %s has no IPv%d address; give one with --source", port.Label(), t.packet.family())
	}
	if source, ok := find(f.sender.Sources(), func(s model.AddressPair) bool { return s.Prefix.Contains(t.packet.Source) }); ok {
		f.sourceMAC = source.MAC
	}
	t.step(Step{Stage: StageSource, Port: port.ID, Network: port.Network}, "port %s on %s, network %s", port.Label(), port.Device, t.names.Network(port.Network))
	t.ends, t.probe.Input = append(t.ends, port.ID), portPlace(port)

	if f.to, err = t.nextHop(f.network, via, false); err == nil && !f.to.known() && via == "" {
		// A cached flow shows whom the guest really addresses.
		for _, flow := range t.cached {
			if flow.Input == t.probe.Input && flow.Destination.Addr() == t.packet.Destination && flow.DestinationMAC != (model.MAC{}) {
				f.to = t.locate(f.network, flow.DestinationMAC)
			}
		}
	}
	if f.nextHop, _ = netip.ParseAddr(via); err == nil && !f.to.known() {
		f.to = t.lookUp(ctx, f.network, cmp.Or(f.nextHop, t.packet.Destination), via == "")
	}
	if err == nil && !f.to.known() && f.to.absence == "" {
		t.step(Step{Stage: StageNextHop, Network: port.Network},
			"not on this node, which does not know its MAC; traced as unknown unicast, unless --via gives the MAC")
	}
	if err == nil && !f.to.known() {
		if unbound, ok := find(t.status.Ports, func(p admin.Port) bool { return p.State == admin.PortUnbound }); ok {
			t.warn("the next hop may be an unbound port such as %s, whose addresses are not known", unbound.Label())
		}
	}
	return f, err
}

// sendFrom returns a frame from a local port, or drops the packet if the port is not wired.
func (t *tracer) sendFrom(port admin.Port, stage Stage) frame {
	sender, wired := t.wired(port.ID)
	in, attached := t.attachment(port.Device)
	if !wired || !attached {
		t.endUnwired(stage, port)
		return frame{}
	}
	return frame{in: in, network: t.networkOf(sender), sender: &sender, sourceMAC: sender.MAC}
}

// endUnwired explains a port that the agent has no flows for.
func (t *tracer) endUnwired(stage Stage, p admin.Port) {
	switch step := (Step{Stage: stage, Port: p.ID, Network: p.Network}); {
	case p.Error != "":
		t.end(Dropped, step, "port %s cannot be wired: %s", p.Label(), p.Error)
	case p.State == admin.PortUnbound:
		t.end(Dropped, step, "port %s is unbound: it does not exist, or is bound to another node", p.Label())
	case p.State == admin.PortDown:
		t.end(Dropped, step, "port %s is administratively down", p.Label())
	default:
		// After a restart, the flows of the last agent may still serve it.
		t.end(Unknown, step, "port %s is %s, and this agent has not wired it", p.Label(), p.State)
	}
}

func (t *tracer) startElsewhere(request Request) (f frame, err error) {
	if t.network != "" && !slices.ContainsFunc(t.wiring.Networks, func(n admin.WiredNetwork) bool { return n.ID == t.network }) {
		t.end(Dropped, Step{Stage: StageSource, Network: t.network}, "network %s has no wired port on this node", t.names.Network(t.network))
		return f, nil
	}
	if f.network, err = t.arrivalNetwork(request); err != nil {
		return f, err
	}
	if f.to, err = t.nextHop(f.network, request.Via, true); err != nil {
		return f, err
	}
	network := t.names.Network(f.network.ID)
	if !f.to.local() && !f.to.group() && request.Arriving {
		t.end(Dropped, Step{Stage: StageDestination, Network: f.network.ID}, "no port of network %s on this node is the packet's next hop", network)
		return f, nil
	}
	if !f.to.local() && !f.to.group() {
		return f, fmt.Errorf("no port on this node takes packets for %s on network %s; if a router does, name its address with --via",
			request.To, network)
	}
	segment, sender := f.network.Segment, t.resolve(f.network, t.packet.Source)
	if request.SourceMAC != (model.MAC{}) {
		sender = t.locate(f.network, request.SourceMAC)
	}
	for _, flow := range t.cached {
		if !sender.peer.IsValid() && flow.Input == tunnelPlace(segment, flow.Input.Peer) && flow.Source.Addr() == t.packet.Source &&
			flow.SourceMAC != (model.MAC{}) {
			sender = neighbour{mac: flow.SourceMAC, peer: flow.Input.Peer}
		}
	}
	if f.sourceMAC = sender.mac; sender.local() {
		f.sourceMAC = strangerMAC
	}

	step := Step{Stage: StageSource, Network: f.network.ID, PhysicalNetwork: segment.PhysicalNetwork}
	arrives := fmt.Sprintf("%s is no port of this node; it arrives on network %s", t.packet.Source, network)
	uplinks := t.uplinks(segment)
	tunnel, tunnelled := find(t.tunnels(segment), func(a ovs.Attachment) bool {
		return a.Peer == sender.peer || !sender.peer.IsValid() && slices.Contains(f.network.Peers, a.Peer)
	})
	switch {
	case tunnelled:
		f.in, t.probe.Input = tunnel, tunnelPlace(segment, tunnel.Peer)
		from := "a tunnel peer, such as "
		if sender.peer.IsValid() {
			from, step.Peers = "", []netip.Addr{sender.peer}
		}
		t.step(step, "%s, by %s %d from %s%s", arrives, tunnelIDNames[segment.Type], segment.ID, from, tunnel.Peer)
	case len(uplinks) > 0:
		f.in, t.probe.Input = uplinks[0], devicePlace(uplinks[0].Name)
		t.probe.Input.Segment = segment.ID
		t.step(step, "%s, from %s by %s", arrives, describePhysical(segment), f.in.Name)
	default:
		t.end(Dropped, step, "%s is no port of this node, and network %s has no tunnel or uplink for it to arrive by", t.packet.Source, network)
	}
	return f, nil
}

// arrivalNetwork prefers a network that the sender is known to be on to one that only has the destination.
func (t *tracer) arrivalNetwork(request Request) (admin.WiredNetwork, error) {
	if network, named := find(t.wiring.Networks, func(n admin.WiredNetwork) bool { return n.ID == t.network }); named {
		return network, nil
	}
	var likely, possible []admin.WiredNetwork
	for _, network := range t.wiring.Networks {
		hop, err := t.nextHop(network, request.Via, true)
		if err != nil {
			return network, err
		}
		inSubnet := func(l *leg) bool { return l.port.Network == network.ID && l.onLink(t.packet.Source) }
		switch {
		case !hop.local() && !hop.group():
		case t.resolve(network, t.packet.Source).peer.IsValid(), slices.ContainsFunc(t.legs, inSubnet):
			likely = append(likely, network)
		case request.Via != "", hop.group(), t.resolve(network, request.To).local():
			possible = append(possible, network)
		}
	}
	if len(likely) == 0 {
		likely = possible
	}
	if len(likely) == 1 {
		return likely[0], nil
	}
	if len(likely) == 0 {
		return admin.WiredNetwork{}, fmt.Errorf("neither %s nor %s belongs to a wired port on this node", request.From, request.To)
	}
	var names []string
	for _, network := range likely {
		names = append(names, t.names.Network(network.ID))
	}
	return admin.WiredNetwork{}, fmt.Errorf("a packet from %s could arrive on several networks; choose one with --network: %s",
		request.From, strings.Join(names, ", "))
}

func tunnelPlace(segment model.Segment, peer netip.Addr) maps.Place {
	return maps.Place{Tunnel: segment.Type, Segment: segment.ID, Peer: peer}
}

// portPlace returns the place that the fast path knows a port by.
func portPlace(p admin.Port) maps.Place {
	place := devicePlace(p.GuestDevice())
	place.Segment = p.TrunkVLAN
	return place
}

// devicePlace has no index for a device that the kernel does not have here. The fast path knows no such place.
func devicePlace(name string) maps.Place {
	device, err := net.InterfaceByName(name)
	if err != nil {
		return maps.Place{}
	}
	return maps.Place{Ifindex: maps.Ifindex(device.Index)}
}
