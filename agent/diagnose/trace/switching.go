package trace

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/flows"
)

// switchFrame takes a frame through OVS. It returns the router's leg that receives it, or else sets the verdict.
func (t *tracer) switchFrame(ctx context.Context, f frame) (*leg, error) {
	if f.sender != nil {
		t.noteUnfiltered(StageEgress, *f.sender)
		if t.crossBridge(*f.sender, model.Egress, f); t.Verdict != "" {
			return nil, nil
		}
	}
	trace, err := t.switchd.Trace(ctx, f.in, t.flowOf(f))
	if err != nil {
		return nil, err
	}
	if hit, served := find(trace.Hits, func(h flows.Hit) bool { return h.Serves() != "" }); served {
		t.slow = "the node answers it itself"
		t.end(Delivered, Step{Stage: StageSwitch, Network: f.network.ID}, "taken by the extension %s, past the security groups' flows", hit.Serves())
		return nil, nil
	}
	if t.explainFirewall(f, trace.Hits); t.Verdict != "" {
		return nil, nil
	}
	switch {
	case f.to.local():
		return t.deliver(f, trace), nil
	case f.to.group():
		t.spread(f, trace)
	case f.to.absence != "":
		t.end(Dropped, Step{Stage: StageNextHop, Network: f.network.ID}, "%s", f.to.absence)
	default:
		if t.leave(f, trace); t.Verdict == "" {
			t.strand(f, trace)
		}
	}
	return nil, nil
}

// flowOf describes a frame in the syntax of ovs-ofctl.
func (t *tracer) flowOf(f frame) string {
	p := t.packet
	fields := []string{fmt.Sprintf("dl_src=%s,dl_dst=%s", f.sourceMAC, f.to.mac)}
	add := func(format string, args ...any) { fields = append(fields, fmt.Sprintf(format, args...)) }
	switch {
	case f.in.Peer.Is4():
		add("tun_id=%d,tun_src=%s,tun_dst=%s", f.network.Segment.ID, f.in.Peer, t.wiring.Settings.Tunnels.LocalIP)
	case f.in.Peer.Is6():
		add("tun_id=%d,tun_ipv6_src=%s,tun_ipv6_dst=%s", f.network.Segment.ID, f.in.Peer, t.wiring.Settings.Tunnels.LocalIP)
	case f.sender == nil && f.network.Segment.Type == model.NetworkVLAN:
		add("dl_vlan=%d", f.network.Segment.ID)
	}
	if p.Destination.Is4() {
		add("ip,nw_proto=%d,nw_src=%s,nw_dst=%s,nw_ttl=64", p.protocol(), p.Source, p.Destination)
	} else {
		add("ipv6,nw_proto=%d,ipv6_src=%s,ipv6_dst=%s,nw_ttl=64", p.protocol(), p.Source, p.Destination)
	}
	switch p.protocol() {
	case model.ICMP:
		add("icmp_type=%d,icmp_code=0", echoRequest[model.IPv4])
	case model.ICMPv6:
		add("icmpv6_type=%d,icmpv6_code=0", echoRequest[model.IPv6])
	case model.TCP:
		add("tcp_src=%d,tcp_dst=%d,tcp_flags=syn", p.SourcePort, p.DestinationPort)
	case model.UDP, model.SCTP:
		add("%[1]s_src=%[2]d,%[1]s_dst=%[3]d", p.Protocol, p.SourcePort, p.DestinationPort)
	}
	return strings.Join(fields, ",")
}

// deliver checks that a frame for a local port gets there.
func (t *tracer) deliver(f frame, trace *ovs.Trace) *leg {
	port := f.to.port
	step := Step{Stage: StageDestination, Port: port.ID, Network: port.Network}
	receiver, wired := t.wired(port.ID)
	out, _ := t.attachment(port.Device)
	entrance, routed := find(t.legs, func(l *leg) bool { return l.port.ID == port.ID })
	device, absent := net.InterfaceByName(port.Device)
	switch {
	case !wired:
		t.endUnwired(StageDestination, port)
	case out == f.in:
		t.end(Dropped, step, "the next hop is port %s itself, to which OVS sends nothing back", port.Label())
	case !slices.ContainsFunc(t.outlets(port.Device), trace.Reaches):
		t.strand(f, trace)
	case routed && !entrance.Up, absent == nil && device.Flags&net.FlagRunning == 0:
		t.end(Dropped, step, "the device %s of port %s is down", port.Device, port.Label())
	case routed:
		return entrance
	case receiver.BelongsToRouter():
		t.end(Unknown, step, "port %s is a router's, but no namespace that is visible from here has its device %s", port.Label(), port.Device)
	default:
		t.noteUnfiltered(StageIngress, receiver)
		if t.crossBridge(receiver, model.Ingress, f); t.Verdict == "" {
			t.end(Delivered, step, "delivered to port %s on %s", port.Label(), port.Device)
			t.ends, t.probe.Output = append(t.ends, port.ID), portPlace(port)
		}
	}
	return nil
}

// leave sets the verdict if the frame leaves the node.
func (t *tracer) leave(f frame, trace *ovs.Trace) {
	segment := f.network.Segment
	var peers []netip.Addr
	var names []string
	for _, a := range t.tunnels(segment) {
		if slices.Contains(trace.Tunnels, a.OFPort) {
			peers, names = append(peers, a.Peer), append(names, a.Peer.String())
		}
	}
	if len(peers) > 0 {
		t.end(Forwarded, Step{Stage: StageTunnel, Network: f.network.ID, Peers: peers},
			"leaves by %s %d to %s", tunnelIDNames[segment.Type], segment.ID, strings.Join(names, ", "))
		t.probe.Output = tunnelPlace(segment, peers[0])
		t.noteNext(f, peers)
		return
	}
	for _, uplink := range t.uplinks(segment) {
		if trace.Reaches(uplink) {
			names, t.probe.Output = append(names, uplink.Name), devicePlace(uplink.Name)
			t.probe.Output.Segment = segment.ID
		}
	}
	if len(names) > 0 || trace.Bonded && segment.PhysicalNetwork != "" {
		t.end(Forwarded, Step{Stage: StagePhysical, Network: f.network.ID, PhysicalNetwork: segment.PhysicalNetwork},
			"leaves for %s by %s", describePhysical(segment), cmp.Or(strings.Join(names, ", "), "a bond"))
		t.noteNext(f, nil)
		if !f.to.known() {
			t.warn("this node cannot tell whether any host on the physical network is the next hop")
		}
	}
}

func describePhysical(segment model.Segment) string {
	if segment.Type == model.NetworkVLAN {
		return fmt.Sprintf("VLAN %d of physical network %s", segment.ID, segment.PhysicalNetwork)
	}
	return "physical network " + segment.PhysicalNetwork
}

// strand explains a frame that the firewall has let through, but that gets nowhere.
func (t *tracer) strand(f frame, trace *ovs.Trace) {
	step, segment := Step{Stage: StageSwitch, Network: f.network.ID}, f.network.Segment
	// A flood ends in a drop on every bridge that does not carry its network, so only a lone drop is a cause.
	flooded := slices.ContainsFunc(trace.Hits, func(h flows.Hit) bool { return slices.Contains(h.Actions, "NORMAL") })
	refusal, refused := find(trace.Hits, flows.Hit.Refuses)
	nowhere := fmt.Sprintf("no port on this node is the next hop, and network %s", t.names.Network(f.network.ID))
	switch {
	case trace.Failure != "":
		t.end(Dropped, step, "Open vSwitch cannot send it: %s", trace.Failure)
	case refused && !flooded:
		t.end(Dropped, step, "dropped by the flow %s", refusal)
	case f.to.local():
		t.end(Dropped, step, "Open vSwitch does not send it to port %s; check the VLAN tag of %s", f.to.port.Label(), f.to.port.Device)
	case segment.Type == model.NetworkLocal:
		t.end(Dropped, step, "%s does not leave the node", nowhere)
	case segment.Type.Tunnelled():
		t.end(Dropped, step, "%s has no tunnel to another node", nowhere)
	default:
		t.end(Dropped, step, "%s has no uplink on bridge %s", nowhere, t.wiring.Settings.BridgeMappings[segment.PhysicalNetwork])
	}
}

// noteUnfiltered says why no rule has been applied to a guest's packet, if none has.
func (t *tracer) noteUnfiltered(stage Stage, p admin.WiredPort) {
	switch step := (Step{Stage: stage, Port: p.ID}); {
	case p.NetworkOwned(), p.Firewall != nil:
	case !p.PortSecurity:
		t.step(step, "not filtered: port %s has port security off", t.names.Port(p.ID))
	case t.wiring.Settings.Firewall == model.NoFirewall:
		t.step(step, "not filtered: firewall_driver is noop")
	}
}
