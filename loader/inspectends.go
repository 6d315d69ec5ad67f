package loader

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"time"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// ends finds where a connection enters and leaves the node. The table does not say: it has only addresses, and the
// generations of the ports or segments that have allowed the connection.
type ends struct {
	byGeneration map[uint32]*liveInput
	byZone       map[model.Zone][]*liveInput
	// heard has what flows through tunnels have shown of far addresses, and paths what paths have shown of far ends.
	heard map[farAddress]sighting
	paths map[[2]uint32]sighting
	lease time.Duration
	// routed has the routed paths, in every zone in which their connections have entries. Only one of those has the flow.
	routed map[routedPair]*maps.Flow
}

type routedPair struct {
	zone     model.Zone
	from, to netip.Addr
}

// liveInput is a port or a segment that is not suspended.
type liveInput struct {
	place      maps.Place
	generation uint32
	// device is nil for a segment.
	device *bpf.ShuntDevice
}

type farAddress struct {
	tunnel model.NetworkType
	vni    model.SegmentID
	addr   netip.Addr
}

type sighting struct {
	peer netip.Addr
	mac  model.MAC
	age  time.Duration
}

func (i *Inspector) readEnds(cached cache) (*ends, error) {
	e := &ends{
		byGeneration: map[uint32]*liveInput{}, byZone: map[model.Zone][]*liveInput{},
		heard: map[farAddress]sighting{}, paths: map[[2]uint32]sighting{}, lease: cached.lease, routed: map[routedPair]*maps.Flow{},
	}
	add := func(attachment bpf.ShuntAttachment, place maps.Place, device *bpf.ShuntDevice) {
		if generation := cached.generations[attachment.Slot]; generation != 0 {
			a, zone := &liveInput{place, generation, device}, model.Zone(attachment.Zone)
			e.byGeneration[generation], e.byZone[zone] = a, append(e.byZone[zone], a)
		}
	}
	err := errors.Join(
		scan(i.kernel[bpf.ShuntMapDevices], func(key bpf.ShuntAttachmentKey, device *bpf.ShuntDevice) {
			add(device.Attachment, maps.DecodeAttachmentKey(key), new(*device))
		}),
		scan(i.kernel[bpf.ShuntMapSegments], func(key bpf.ShuntAttachmentKey, segment *bpf.ShuntAttachment) {
			add(*segment, maps.DecodeAttachmentKey(key), nil)
		}),
	)
	now := monotonic()
	for _, entry := range slices.Concat(cached.leased, cached.lapsed) {
		e.learn(&entry, maps.Since(entry.ConfirmedAt, now))
	}
	for _, entry := range cached.leased {
		if entry.Plan.Hops > 0 && maps.HasConnections(&entry) {
			e.learnRouted(&entry)
		}
	}
	return e, err
}

func (e *ends) learnRouted(path *bpf.ShuntFlow) {
	flow := maps.DecodeFlow(path)
	for i, zone := range maps.ZonesOfPath(path) {
		// A floating IP stands as its fixed address.
		pair := routedPair{zone, flow.Source.Addr(), flow.NewDestination.Addr()}
		if e.routed[pair] = nil; i == 0 {
			e.routed[pair] = &flow
		}
	}
}

func (e *ends) learn(entry *bpf.ShuntFlow, age time.Duration) {
	flow, plan := maps.DecodeFlow(entry), &entry.Plan
	seen, far := sighting{flow.Input.Peer, flow.SourceMAC, age}, farAddress{flow.Input.Tunnel, flow.Input.Segment, flow.Source.Addr()}
	between := [2]uint32{plan.Input.Generation, plan.Output.Generation}
	if !seen.peer.IsValid() {
		seen, far = sighting{flow.Output.Peer, flow.DestinationMAC, age}, farAddress{flow.Output.Tunnel, flow.Output.Segment, flow.Destination.Addr()}
		between[0], between[1] = between[1], between[0]
	}
	if !seen.peer.IsValid() || flow.Routed {
		return
	}
	if flow.Protocol != model.AnyProtocol {
		if other, known := e.heard[far]; !known || age < other.age {
			e.heard[far] = seen
		}
		return
	}
	// Of several paths, only what they have in common is known to hold for a connection.
	if other, known := e.paths[between]; known {
		if other.peer != seen.peer {
			seen.peer = netip.Addr{}
		}
		if other.mac != seen.mac {
			seen.mac = model.MAC{}
		}
	}
	e.paths[between] = seen
}

// at returns nil if the port or segment has changed since it allowed the connection. A port that is asked about every
// packet leaves no generation, and is known by its address.
func (e *ends) at(zone model.Zone, generation uint32, addr netip.Addr) *liveInput {
	if generation != 0 {
		return e.byGeneration[generation]
	}
	for _, a := range e.byZone[zone] {
		if a.device != nil && (a.device.Zone.Id == 0 || a.device.SeveralMacs) && a.macFor(addr) != (model.MAC{}) {
			return a
		}
	}
	return nil
}

// macFor returns the MAC with which a filtered port may use an address, or zero.
func (a *liveInput) macFor(addr netip.Addr) model.MAC {
	if a.device == nil {
		return model.MAC{}
	}
	for _, source := range a.device.Sources[:a.device.SourceCount] {
		masked := maps.AddressOf(addr)
		for i := range masked {
			masked[i] &= source.Mask[i]
		}
		if source.Ipv6 == addr.Is6() && masked == source.Address {
			return source.Mac
		}
	}
	return model.MAC{}
}

// flowsOf returns the directions of a connection in which the fast path has forwarded packets, unless its ends have
// changed since.
func (e *ends) flowsOf(c maps.Opened) (flows []maps.Flow) {
	addresses := [2]netip.AddrPort{c.Source, c.Destination}
	switched := e.switchedFlowsOf(c)
	for end, packets := range c.Packets {
		from, to := addresses[end], addresses[end^1]
		flow := switched[end]
		if path, routed := e.routed[routedPair{c.Zone, from.Addr(), to.Addr()}]; routed {
			if flow = nil; path != nil {
				flow = new(path.Between(c.Protocol, from.Port(), to.Port()))
				flow.NewSource, flow.Destination = cmp.Or(c.Outside(end), flow.NewSource), cmp.Or(c.Outside(end^1), flow.Destination)
			}
		}
		if flow != nil && packets > 0 {
			flow.Packets, flow.Bytes, flow.Connection, flow.Reply = uint64(packets), c.Bytes[end], &c, end == 1
			flows = append(flows, *flow)
		}
	}
	return flows
}

// switchedFlowsOf returns both directions of a connection as they would be if they were switched, or none.
func (e *ends) switchedFlowsOf(c maps.Opened) (flows [2]*maps.Flow) {
	addresses := [2]netip.AddrPort{c.Source, c.Destination}
	at := [2]*liveInput{e.at(c.Zone, c.Generations[0], c.Source.Addr()), e.at(c.Zone, c.Generations[1], c.Destination.Addr())}
	if at[0] == nil || at[1] == nil {
		return flows
	}
	var places [2]maps.Place
	var macs [2]model.MAC
	for end, a := range at {
		places[end], macs[end] = a.place, a.macFor(addresses[end].Addr())
		if a.place.Ifindex != 0 {
			continue
		}
		seen, known := e.heard[farAddress{a.place.Tunnel, a.place.Segment, addresses[end].Addr()}]
		// The path of a connection that has been idle for longer may have left the cache.
		if !known && c.Idle < e.lease {
			seen = e.paths[[2]uint32{a.generation, at[end^1].generation}]
		}
		places[end].Peer, macs[end] = seen.peer, seen.mac
	}
	for end := range flows {
		flows[end] = &maps.Flow{Probe: maps.Probe{
			Input: places[end], Output: places[end^1], SourceMAC: macs[end], DestinationMAC: macs[end^1],
			Protocol: c.Protocol, Source: addresses[end], Destination: addresses[end^1],
		}}
	}
	return flows
}
