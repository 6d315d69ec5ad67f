package maps

import (
	"net/netip"
	"slices"

	"shunt/agent/model"
	"shunt/bpf"
)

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
	// Leased says that this has happened, to the flow or to the path that it needs no new connection to take.
	Leased bool
	// Admission says whether the packet may take its path, or else why not, and PathLeased that the path has a lease.
	Admission  Admission
	PathLeased bool
}

// Admission says whether a packet may take its path. It is zero if nothing opens on its network, if it misses, or if it
// goes by a lease of its own.
type Admission = bpf.ShuntAdmission

// The ways to take a path.
const (
	// Opens is for the first packet of a connection.
	Opens = bpf.ShuntAdmissionADMISSION_OPENS
	// Follows is for the opener of a connection in the table, and Answers for its responder.
	Follows = bpf.ShuntAdmissionADMISSION_FOLLOWS
	Answers = bpf.ShuntAdmissionADMISSION_ANSWERS
	// Stateless needs no connection.
	Stateless = bpf.ShuntAdmissionADMISSION_STATELESS
)

// The reasons why a packet may not take a path.
const (
	OpeningStopped = bpf.ShuntAdmissionADMISSION_STOPPED
	CrossesRouter  = bpf.ShuntAdmissionADMISSION_ROUTED
	NoPaths        = bpf.ShuntAdmissionADMISSION_NO_PATHS
	ZoneNotReady   = bpf.ShuntAdmissionADMISSION_NOT_READY
	MayBeTracked   = bpf.ShuntAdmissionADMISSION_TRACKED
	AnswersUnheard = bpf.ShuntAdmissionADMISSION_UNHEARD
	NoRule         = bpf.ShuntAdmissionADMISSION_NO_RULE
	NoRoom         = bpf.ShuntAdmissionADMISSION_NO_ROOM
	TranslatedUDP  = bpf.ShuntAdmissionADMISSION_TRANSLATED
	Filtered       = bpf.ShuntAdmissionADMISSION_FILTERED
)

// CompileProbe returns the input of the program shunt_explain.
func CompileProbe(p Probe) bpf.ShuntProbe {
	return bpf.ShuntProbe{
		Output: CompilePlace(p.Output),
		Key: bpf.ShuntFlowKey{
			Input: CompilePlace(p.Input), SourceMac: p.SourceMAC, DestinationMac: p.DestinationMAC,
			Tuple: compileTuple(p.Protocol, p.Source, p.Destination),
		},
	}
}

// DecodeExplanation reads the result of the program shunt_explain.
func DecodeExplanation(result uint32) Explanation {
	const leased = bpf.ShuntAdmissionADMISSION_PATH_LEASED
	outcome, admission := bpf.ShuntOutcome(result&0xff), Admission(result>>8)
	e := Explanation{Admission: admission &^ leased, PathLeased: admission&leased != 0}
	// The order is that of the input hooks, which predict nothing for a packet that a lease serves.
	switch {
	case e.PathLeased && (e.Admission == Follows || e.Admission == Answers || e.Admission == Stateless):
		e.Leased = true
	case outcome == bpf.ShuntOutcomeHIT:
		return Explanation{Leased: true}
	case outcome != bpf.ShuntOutcomeMISS_unconfirmed && (!e.PathLeased || e.Admission != Opens):
		return Explanation{Miss: missReasons[outcome-1]}
	}
	return e
}

// Flow is one direction of some traffic that the fast path carries. If its Protocol is zero it is a path, which has
// no ports, and addresses only if it is Routed. An ICMP echo has its identifier and its type for ports.
type Flow struct {
	Probe
	DSCP uint8
	// Routed says that the flow crosses a router, which gives it NewSource and NewDestination.
	Routed                    bool
	NewSource, NewDestination netip.AddrPort
	// Packets and Bytes count the hits since the flow entered the cache.
	Packets, Bytes uint64
	// Connection is set if the flow is in the table of connections and not in the cache, and Reply if it is the
	// responder's. The MACs, and a tunnel's peer, are then zero where they are not known.
	Connection *Opened `json:",omitempty"`
	Reply      bool    `json:",omitempty"`
}

// HasConnections reports whether an entry of the map "flows" is a path whose packets count on their connections.
func HasConnections(entry *bpf.ShuntFlow) bool {
	return bpf.ShuntCheck(entry.Plan.Checks)&bpf.ShuntCheckCHECK_CONNECTION != 0
}

// DecodeFlow reads an entry of the map "flows".
func DecodeFlow(entry *bpf.ShuntFlow) Flow {
	key, plan := &entry.Key, &entry.Plan
	flow := Flow{
		Probe: Probe{
			Input: decodePlace(key.Input), Output: outputOf(plan),
			SourceMAC: key.SourceMac, DestinationMAC: key.DestinationMac, Protocol: model.Protocol(key.Tuple.Protocol),
		},
		DSCP: key.Tuple.Dscp, Routed: plan.Hops > 0, Packets: entry.Packets, Bytes: entry.Bytes,
	}
	if flow.Protocol != model.AnyProtocol {
		flow.Source, flow.Destination = decodeEndpoints(key.Tuple)
	}
	if flow.Protocol == model.Protocol(bpf.ShuntPathKindPATH_ROUTED) {
		flow.Protocol = model.AnyProtocol
	}
	if flow.Routed && key.Tuple.Ipv6 {
		flow.NewSource, flow.NewDestination = flow.Source, flow.Destination
	} else if flow.Routed {
		flow.NewSource, flow.NewDestination = decodeEnds(plan.Rewrite.Ends)
	}
	if flow.Routed && flow.Protocol == model.AnyProtocol {
		return flow.Between(model.AnyProtocol, 0, 0)
	}
	return flow
}

// Between returns a routed path as the flow between two ports of its addresses.
func (f Flow) Between(protocol model.Protocol, source, destination uint16) Flow {
	f.Protocol = protocol
	f.Source, f.NewSource = netip.AddrPortFrom(f.Source.Addr(), source), netip.AddrPortFrom(f.NewSource.Addr(), source)
	f.Destination = netip.AddrPortFrom(f.Destination.Addr(), destination)
	f.NewDestination = netip.AddrPortFrom(f.NewDestination.Addr(), destination)
	return f
}

// ZonesOfPath returns the zones in which the connections on a routed path have their entries. The first has the entry
// that every such connection has.
func ZonesOfPath(entry *bpf.ShuntFlow) []model.Zone {
	zones := []model.Zone{model.Zone(entry.Stream), model.Zone(entry.Stream >> 16)}
	if bpf.ShuntCheck(entry.Plan.Checks)&bpf.ShuntCheckCHECK_ROUTER == 0 {
		return zones[:1]
	}
	return slices.Insert(zones, 0, RouterZone(Slot(entry.Plan.Rewrite.Router.Slot)))
}

func decodeEnds(ends bpf.ShuntEnds) (source, destination netip.AddrPort) {
	return netip.AddrPortFrom(netip.AddrFrom4(ends.Source), ends.SourcePort), netip.AddrPortFrom(netip.AddrFrom4(ends.Destination), ends.DestinationPort)
}
