package diagnose

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/loader"
	"shunt/maps"
)

// Talker is a flow that has a fast-path lease. Its JSON names are a public interface.
type Talker struct {
	From        FlowEnd        `json:"from"`
	To          FlowEnd        `json:"to"`
	Protocol    string         `json:"protocol"`
	Source      netip.AddrPort `json:"source"`
	Destination netip.AddrPort `json:"destination"`
	Routed      bool           `json:"routed"`
	// These are set where a router changes the address or the port.
	NewSource          netip.Addr `json:"new_source,omitzero"`
	NewSourcePort      uint16     `json:"new_source_port,omitzero"`
	NewDestination     netip.Addr `json:"new_destination,omitzero"`
	NewDestinationPort uint16     `json:"new_destination_port,omitzero"`

	Packets          uint64  `json:"packets"`
	Bytes            uint64  `json:"bytes"`
	PacketsPerSecond float64 `json:"packets_per_second"`
	BitsPerSecond    float64 `json:"bits_per_second"`
}

// FlowEnd is where a flow enters or leaves the node: a port, a physical network's NIC, or a tunnel.
type FlowEnd struct {
	Port   model.PortID    `json:"port,omitempty"`
	Device string          `json:"device,omitempty"`
	VLAN   model.SegmentID `json:"vlan,omitempty"`
	Peer   netip.Addr      `json:"peer,omitzero"`
	VNI    model.SegmentID `json:"vni,omitempty"`
}

func (e FlowEnd) String() string {
	switch {
	case e.Peer.IsValid():
		return fmt.Sprintf("%s vni %d", e.Peer, e.VNI)
	case e.VLAN != 0:
		return fmt.Sprintf("%s vlan %d", e.Device, e.VLAN)
	default:
		return cmp.Or(string(e.Port), e.Device)
	}
}

// FlowSample is the flow cache at one moment.
type FlowSample struct {
	Time  time.Time
	Flows []maps.Flow
}

// SampleFlows reads the flow cache under pinPath.
func SampleFlows(pinPath string) (FlowSample, error) {
	inspector, err := loader.Inspect(pinPath)
	if err != nil {
		return FlowSample{}, err
	}
	defer inspector.Close()
	flows, err := inspector.Flows()
	return FlowSample{time.Now(), flows}, err
}

// Talkers lists the flows of now with their rates since before, the busiest first. ports give devices their names.
func Talkers(before, now FlowSample, ports []admin.Port) []Talker {
	type identity struct {
		maps.Probe
		dscp uint8
	}
	earlier := map[identity]maps.Flow{}
	for _, flow := range before.Flows {
		earlier[identity{flow.Probe, flow.DSCP}] = flow
	}
	seconds, endAt := now.Time.Sub(before.Time).Seconds(), flowEnds(ports)

	talkers := make([]Talker, 0, len(now.Flows))
	for _, flow := range now.Flows {
		old := earlier[identity{flow.Probe, flow.DSCP}]
		if old.Packets > flow.Packets {
			old = maps.Flow{} // The flow left the cache and came back.
		}
		talker := Talker{
			From: endAt(flow.Input), To: endAt(flow.Output), Protocol: "udp",
			Source: flow.Source, Destination: flow.Destination, Routed: flow.Routed, Packets: flow.Packets, Bytes: flow.Bytes,
			PacketsPerSecond: float64(flow.Packets-old.Packets) / seconds,
			BitsPerSecond:    8 * float64(flow.Bytes-min(old.Bytes, flow.Bytes)) / seconds,
		}
		if flow.Protocol == model.TCP {
			talker.Protocol = "tcp"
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
	portOn := map[string]model.PortID{}
	for _, port := range ports {
		portOn[port.Device] = port.ID
	}
	names := map[maps.Ifindex]string{}
	devices, _ := net.Interfaces() // Without names, numbers will do.
	for _, device := range devices {
		names[maps.Ifindex(device.Index)] = device.Name
	}
	return func(place maps.Place) FlowEnd {
		if place.Peer.IsValid() {
			return FlowEnd{Peer: place.Peer, VNI: place.Segment}
		}
		device := cmp.Or(names[place.Ifindex], fmt.Sprintf("if%d", place.Ifindex))
		return FlowEnd{Port: portOn[device], Device: device, VLAN: place.Segment}
	}
}
