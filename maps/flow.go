package maps

import (
	"net/netip"

	"shunt/agent/model"
	"shunt/bpf"
)

// Place is where a packet enters or leaves the node: a device, or a tunnel if Peer is set.
type Place struct {
	Ifindex Ifindex
	// Segment is a tunnel's VNI, or the VLAN id on a physical network's NIC.
	Segment model.SegmentID
	Peer    netip.Addr
}

const vlanIDMask = 0x0fff

func (p Place) entry() bpf.ShuntPlace {
	if p.Peer.IsValid() {
		return bpf.ShuntPlace{Segment: uint32(p.Segment), Peer: AddressOf(p.Peer)}
	}
	return bpf.ShuntPlace{Ifindex: uint32(p.Ifindex), Segment: uint32(p.Segment)}
}

// Probe is one direction of a connection, as it enters the node, and the place where it leaves.
type Probe struct {
	Input, Output             Place
	SourceMAC, DestinationMAC model.MAC
	Protocol                  model.Protocol
	Source, Destination       netip.AddrPort
}

// Explanation says what the fast path makes of a Probe.
type Explanation struct {
	// Miss is the reason, as status counts it, for which the flow stays on the slow path. It is empty if the flow is
	// accelerated as soon as the slow path has let one of its packets through.
	Miss string
	// Leased says that this has happened.
	Leased bool
}

// CompileProbe returns the input of the program shunt_explain.
func CompileProbe(p Probe) bpf.ShuntProbe {
	return bpf.ShuntProbe{
		Output: p.Output.entry(),
		Key: bpf.ShuntFlowKey{
			Input: p.Input.entry(), SourceMac: p.SourceMAC, DestinationMac: p.DestinationMAC,
			Tuple: compileTuple(p.Protocol, p.Source, p.Destination),
		},
	}
}

// DecodeExplanation reads the result of the program shunt_explain.
func DecodeExplanation(outcome bpf.ShuntOutcome) Explanation {
	switch outcome {
	case bpf.ShuntOutcomeHIT:
		return Explanation{Leased: true}
	case bpf.ShuntOutcomeMISS_unconfirmed:
		return Explanation{}
	default:
		return Explanation{Miss: missReasons[outcome-1]}
	}
}

// Flow is an entry of the flow cache.
type Flow struct {
	Probe
	DSCP uint8
	// Routed says that the flow crosses a router, which gives it NewSource and NewDestination.
	Routed                    bool
	NewSource, NewDestination netip.AddrPort
	// Packets and Bytes count the hits since the flow entered the cache.
	Packets, Bytes uint64
}

// DecodeFlow reads an entry of the map "flows".
func DecodeFlow(entry *bpf.ShuntFlow) Flow {
	key, plan := &entry.Key, &entry.Plan
	flow := Flow{
		Probe: Probe{
			Input:     Place{Ifindex: Ifindex(key.Input.Ifindex), Segment: model.SegmentID(key.Input.Segment & vlanIDMask)},
			Output:    Place{Ifindex: Ifindex(plan.Ifindex), Segment: model.SegmentID(plan.VlanTag & vlanIDMask)},
			SourceMAC: key.SourceMac, DestinationMAC: key.DestinationMac, Protocol: model.Protocol(key.Tuple.Protocol),
		},
		DSCP: key.Tuple.Dscp, Routed: plan.Hops > 0, Packets: entry.Packets, Bytes: entry.Bytes,
	}
	flow.Source, flow.Destination = decodeEndpoints(key.Tuple)
	if key.Input.Ifindex == 0 {
		flow.Input = Place{Segment: model.SegmentID(key.Input.Segment), Peer: decodePeer(key.Input.Peer)}
	}
	if plan.Tunnelled {
		flow.Output = Place{Segment: model.SegmentID(plan.Tunnel.Vni), Peer: decodePeer(plan.Tunnel.Destination)}
	}
	if flow.Routed && key.Tuple.Ipv6 {
		flow.NewSource, flow.NewDestination = flow.Source, flow.Destination
	} else if flow.Routed {
		flow.NewSource, flow.NewDestination = decodeEnds(plan.Rewrite.Ends)
	}
	return flow
}
