package top

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"

	"shunt/agent/model"
)

// talker gathers what is measured of a port or a router. The gauges write it side by side.
type talker struct {
	// shown says that the request asks for it.
	shown bool
	// samplesHits says that its samples have the packets of the fast path too.
	samplesHits bool

	mu sync.Mutex
	// sent and received are from the devices' counters. A router only receives.
	sent, received Rate
	flows          map[flow]seen
	// newConnections are those that conntrack or the fast path have begun to track, and syns those that samples show.
	newConnections, syns float64
}

// flow is one direction of a connection. Its tuple is zero for what is not IP.
type flow struct {
	model.Tuple
	sent bool
}

// seen is a flow's rate in the samples, and in the fast path's maps.
type seen struct{ sampled, fast Rate }

func (t *talker) update(change func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	change()
}

func (t *talker) addFlow(tuple model.Tuple, sent bool, more seen) {
	if !tuple.Protocol.HasPorts() {
		tuple.Source, tuple.Destination = netip.AddrPortFrom(tuple.Source.Addr(), 0), netip.AddrPortFrom(tuple.Destination.Addr(), 0)
	}
	t.update(func() {
		if t.flows == nil {
			t.flows = map[flow]seen{}
		}
		old := t.flows[flow{tuple, sent}]
		t.flows[flow{tuple, sent}] = seen{old.sampled.plus(more.sampled), old.fast.plus(more.fast)}
	})
}

func (t *talker) addConnections(rate float64) { t.update(func() { t.newConnections += rate }) }

// rateOf returns a flow's rate on both paths.
func (t *talker) rateOf(s seen) Rate {
	switch {
	case !t.samplesHits:
		return s.sampled.plus(s.fast)
	case s.fast.Packets > s.sampled.Packets:
		return s.fast // The sample has missed it, as it does all that native XDP forwards.
	default:
		return s.sampled
	}
}

// busiest joins the directions of each connection, and returns the first few.
func (t *talker) busiest(request Request) []Connection {
	type pair struct {
		// Each has the direction of the key first.
		rates [2]Rate
		fast  float64
	}
	pairs := map[model.Tuple]pair{}
	for f, s := range t.flows {
		direction := 0
		if f.Source.Compare(f.Destination) > 0 {
			direction, f.Source, f.Destination = 1, f.Destination, f.Source
		}
		p := pairs[f.Tuple]
		p.rates[direction], p.fast = p.rates[direction].plus(t.rateOf(s)), p.fast+s.fast.Packets
		pairs[f.Tuple] = p
	}
	connections := make([]Connection, 0, len(pairs))
	for tuple, p := range pairs {
		if p.rates[1].Bytes > p.rates[0].Bytes {
			tuple.Source, tuple.Destination = tuple.Destination, tuple.Source
		}
		c := Connection{
			Protocol: tuple.Protocol.Name(), Rate: p.rates[0].plus(p.rates[1]),
			Source: tuple.Source.Addr(), SourcePort: tuple.Source.Port(), Destination: tuple.Destination.Addr(), DestinationPort: tuple.Destination.Port(),
		}
		if !c.Source.IsValid() {
			c.Protocol = "other"
		}
		c.Accelerated = p.fast > c.Packets/2
		connections = append(connections, c)
	}
	slices.SortFunc(connections, func(a, b Connection) int {
		return cmp.Or(request.Order.compare(Load{Rate: a.Rate}, Load{Rate: b.Rate}), a.Source.Compare(b.Source), cmp.Compare(a.SourcePort, b.SourcePort))
	})
	return connections[:min(len(connections), request.Connections)]
}

func (p *port) report(request Request) Port {
	r := Port{ID: p.ID, Name: p.Name, Addresses: p.Addresses, Sent: p.sent, Received: p.received, DropReasons: p.drops}
	if p.TrunkDevice != "" && p.index != 0 {
		// A trunk's ports share one device and its counters.
		r.Sent, r.Received = Rate{}, Rate{}
		for f, s := range p.flows {
			if f.sent {
				r.Sent = r.Sent.plus(p.rateOf(s))
			} else {
				r.Received = r.Received.plus(p.rateOf(s))
			}
		}
	}
	r.Load = Load{Rate: r.Sent.plus(r.Received), NewConnections: p.newConnections, Connections: p.busiest(request)}
	if p.zone == 0 {
		r.NewConnections = p.syns
	}
	for _, rate := range p.drops {
		r.Drops += rate
	}
	return r
}

func (r *router) report(request Request) Router {
	load := Load{Rate: r.received, NewConnections: r.newConnections, Drops: r.drops, Connections: r.busiest(request)}
	for _, s := range r.flows {
		load.Rate = load.plus(s.fast)
	}
	return Router{r.ID, r.Name, load}
}
