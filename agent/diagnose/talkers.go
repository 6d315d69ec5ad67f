package diagnose

import (
	"cmp"
	"fmt"
	"iter"
	"net"
	"net/netip"
	"slices"
	"time"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/loader"
	"shunt/maps"
)

// Talker is a flow that the fast path carries. Its JSON names are a public interface.
type Talker struct {
	From        FlowEnd        `json:"from"`
	To          FlowEnd        `json:"to"`
	Protocol    string         `json:"protocol"`
	Source      netip.AddrPort `json:"source"`
	Destination netip.AddrPort `json:"destination"`
	Routed      bool           `json:"routed"`
	// The MACs are set for a path, which stands for all TCP and UDP between them. Its Protocol is "any".
	SourceMAC      model.MAC `json:"source_mac,omitzero"`
	DestinationMAC model.MAC `json:"destination_mac,omitzero"`
	// These are set where a router changes the address or the port.
	NewSource          netip.Addr `json:"new_source,omitzero"`
	NewSourcePort      uint16     `json:"new_source_port,omitzero"`
	NewDestination     netip.Addr `json:"new_destination,omitzero"`
	NewDestinationPort uint16     `json:"new_destination_port,omitzero"`

	Packets          uint64  `json:"packets"`
	Bytes            uint64  `json:"bytes"`
	PacketsPerSecond float64 `json:"packets_per_second"`
	BitsPerSecond    float64 `json:"bits_per_second"`

	// Connection is set if the fast path tracks the flow's connection itself.
	Connection *Connection `json:"connection,omitempty"`
	AllowedBy  []Permit    `json:"allowed_by,omitempty"`
}

// Connection is the state of a connection in the fast path's table.
type Connection struct {
	State string `json:"state"`
	// Reply says that the flow is the responder's.
	Reply bool `json:"reply"`
	// HandedOver says that conntrack has the connection too.
	HandedOver  bool    `json:"handed_over"`
	AgeSeconds  float64 `json:"age_seconds"`
	IdleSeconds float64 `json:"idle_seconds"`
}

var stateNames = map[maps.State]string{
	maps.SynSent: "syn_sent", maps.SynReceived: "syn_received", maps.Established: "established", maps.HalfClosed: "half_closed",
	maps.UDPUnreplied: "unreplied", maps.UDPReplied: "replied", maps.UDPStream: "replied",
}

// FlowEnd is where a flow enters or leaves the node: a port, a physical network's NIC, or a tunnel. The peer of a
// connection's tunnel may be unknown.
type FlowEnd struct {
	Port   model.PortID      `json:"port,omitempty"`
	Name   model.Name        `json:"name,omitempty"`
	Device string            `json:"device,omitempty"`
	VLAN   model.SegmentID   `json:"vlan,omitempty"`
	Tunnel model.NetworkType `json:"tunnel,omitempty"`
	Peer   netip.Addr        `json:"peer,omitzero"`
	VNI    model.SegmentID   `json:"vni,omitempty"`
}

func (e FlowEnd) String() string {
	id := cmp.Or(map[model.NetworkType]string{model.NetworkGeneve: "geneve vni", model.NetworkGRE: "gre key"}[e.Tunnel], "vni")
	switch {
	case e.Peer.IsValid():
		return fmt.Sprintf("%s %s %d", e.Peer, id, e.VNI)
	case e.VNI != 0:
		return fmt.Sprintf("%s %d", id, e.VNI)
	case e.VLAN != 0 && e.Port == "":
		return fmt.Sprintf("%s vlan %d", e.Device, e.VLAN)
	default:
		return cmp.Or(e.Name.Short(), string(e.Port), e.Device)
	}
}

// FlowSample is what the fast path carries at one moment.
type FlowSample struct {
	Time  time.Time
	Flows []maps.Flow
}

// SampleFlows reads the maps under pinPath.
func SampleFlows(pinPath string) (FlowSample, error) {
	inspector, err := loader.Inspect(pinPath)
	if err != nil {
		return FlowSample{}, err
	}
	defer inspector.Close()
	flows, err := inspector.Flows()
	return FlowSample{time.Now(), flows}, err
}

// identity is equal for one flow in two samples.
type identity struct {
	maps.Probe
	dscp uint8
	zone model.Zone
}

func identityOf(flow maps.Flow) identity {
	if flow.Connection == nil {
		return identity{Probe: flow.Probe, dscp: flow.DSCP}
	}
	// What is known of a connection's MACs and peer may change.
	return identity{Probe: maps.Probe{Protocol: flow.Protocol, Source: flow.Source, Destination: flow.Destination}, zone: flow.Connection.Zone}
}

// Growth yields each flow of now twice: with the Packets and Bytes that it has gained since before, and as it is.
func Growth(before, now FlowSample) iter.Seq2[maps.Flow, maps.Flow] {
	return func(yield func(gain, whole maps.Flow) bool) {
		earlier := map[identity]*maps.Flow{}
		for i, flow := range before.Flows {
			earlier[identityOf(flow)] = &before.Flows[i]
		}
		for _, flow := range now.Flows {
			gain := flow
			// With fewer packets than before, the flow has left the cache and come back.
			if old := earlier[identityOf(flow)]; old != nil && old.Packets <= flow.Packets {
				gain.Packets, gain.Bytes = flow.Packets-old.Packets, flow.Bytes-min(old.Bytes, flow.Bytes)
			}
			if !yield(gain, flow) {
				return
			}
		}
	}
}

// Talkers lists the flows of now with their rates since before, the busiest first. ports give devices their names.
func Talkers(before, now FlowSample, ports []admin.Port) []Talker {
	seconds, endAt := now.Time.Sub(before.Time).Seconds(), flowEnds(ports)

	talkers := make([]Talker, 0, len(now.Flows))
	for gain, flow := range Growth(before, now) {
		talker := Talker{
			From: endAt(flow.Input), To: endAt(flow.Output), Protocol: flow.Protocol.Name(),
			Source: flow.Source, Destination: flow.Destination, Routed: flow.Routed, Packets: flow.Packets, Bytes: flow.Bytes,
			PacketsPerSecond: float64(gain.Packets) / seconds, BitsPerSecond: 8 * float64(gain.Bytes) / seconds,
		}
		if flow.Protocol == model.AnyProtocol {
			talker.SourceMAC, talker.DestinationMAC = flow.SourceMAC, flow.DestinationMAC
		}
		if c := flow.Connection; c != nil {
			talker.Connection = &Connection{stateNames[c.State], flow.Reply, c.HandedOver, c.Age.Seconds(), c.Idle.Seconds()}
		}
		if flow.Routed {
			talker.NewSource, talker.NewSourcePort = changed(flow.Source, flow.NewSource)
			talker.NewDestination, talker.NewDestinationPort = changed(flow.Destination, flow.NewDestination)
		}
		talkers = append(talkers, talker)
	}
	slices.SortFunc(talkers, func(a, b Talker) int {
		return cmp.Or(cmp.Compare(b.BitsPerSecond, a.BitsPerSecond), cmp.Compare(b.Bytes, a.Bytes),
			a.Source.Compare(b.Source), a.Destination.Compare(b.Destination))
	})
	return talkers
}

// changed returns the parts of after that differ from before, and zero for the others.
func changed(before, after netip.AddrPort) (address netip.Addr, port uint16) {
	if after.Addr() != before.Addr() {
		address = after.Addr()
	}
	if after.Port() != before.Port() {
		port = after.Port()
	}
	return address, port
}

// flowEnds returns a function that names places.
func flowEnds(ports []admin.Port) func(maps.Place) FlowEnd {
	portOn := map[FlowEnd]admin.Port{}
	for _, port := range ports {
		portOn[FlowEnd{Device: port.GuestDevice(), VLAN: port.TrunkVLAN}] = port
	}
	names := map[maps.Ifindex]string{}
	devices, _ := net.Interfaces() // Without names, numbers will do.
	for _, device := range devices {
		names[maps.Ifindex(device.Index)] = device.Name
	}
	return func(place maps.Place) FlowEnd {
		if place.Ifindex == 0 {
			return FlowEnd{Tunnel: place.Tunnel, Peer: place.Peer, VNI: place.Segment}
		}
		end := FlowEnd{Device: cmp.Or(names[place.Ifindex], fmt.Sprintf("if%d", place.Ifindex)), VLAN: place.Segment}
		port := portOn[end]
		end.Port, end.Name = port.ID, port.Name
		return end
	}
}
