package top

import (
	"context"
	"fmt"
	"slices"
	"time"

	"shunt/agent/admin"
	"shunt/agent/diagnose"
	"shunt/agent/model"
	"shunt/loader"
	"shunt/maps"
)

// closedMargin is how much longer than the interval a connection is listed after it has closed. One that the second
// reading lists but the first did not would count whole.
const closedMargin = time.Second

// readFastPath adds the flows that the fast path has carried, and the connections that have opened there.
func (n *node) readFastPath(context.Context) (func() error, error) {
	if !n.status.FastPath.Enabled {
		return nil, nil
	}
	inspector, err := loader.Inspect(n.wiring.PinPath)
	if err != nil {
		n.warn(fmt.Errorf("accelerated connections are missing: %w", err))
		return nil, nil
	}
	before := diagnose.FlowSample{Time: time.Now()}
	before.Flows, err = inspector.RecentFlows(2 * closedMargin)
	return func() (err error) {
		defer inspector.Close()
		after := diagnose.FlowSample{Time: time.Now()}
		interval := after.Time.Sub(before.Time)
		after.Flows, err = inspector.RecentFlows(interval + closedMargin)
		places := n.places()
		for flow := range diagnose.Growth(before, after) {
			places.add(flow, interval)
		}
		return err
	}, err
}

// places says who is where the fast path's flows begin and end.
type places struct {
	ports    map[maps.Place]*port
	networks []admin.WiredNetwork
	// legs has the routers' ports by their MACs, and routerOn a router of each network.
	legs     map[model.MAC][]leg
	routerOn map[model.NetworkID]*router
}

func (n *node) places() places {
	at := places{ports: map[maps.Place]*port{}, networks: n.wiring.Networks, legs: map[model.MAC][]leg{}, routerOn: map[model.NetworkID]*router{}}
	for _, p := range n.ports {
		if p.index != 0 {
			at.ports[maps.Place{Ifindex: maps.Ifindex(p.index), Segment: p.TrunkVLAN}] = p
		}
	}
	for _, l := range n.legs {
		at.legs[l.MAC], at.routerOn[l.Network] = append(at.legs[l.MAC], l), l.router
	}
	return at
}

// add counts a flow whose Packets and Bytes are those of the interval.
func (at places) add(flow maps.Flow, interval time.Duration) {
	if flow.Packets == 0 {
		return
	}
	seconds := interval.Seconds()
	entering := model.Tuple{Protocol: flow.Protocol, Source: flow.Source, Destination: flow.Destination}
	leaving := entering
	if flow.Routed {
		leaving.Source, leaving.Destination = flow.NewSource, flow.NewDestination
	}
	count := func(t *talker, tuple model.Tuple, sent bool) {
		// A path stands for connections that such samples tell apart.
		if flow.Protocol != model.AnyProtocol || !t.samplesHits {
			t.addFlow(tuple, sent, seen{fast: Rate{float64(flow.Bytes) / seconds, float64(flow.Packets) / seconds}})
		}
		if flow.Connection != nil && !flow.Reply && flow.Connection.Age < interval {
			t.addConnections(1 / seconds)
		}
	}
	if p := at.ports[flow.Input]; p != nil {
		count(&p.talker, entering, true)
	}
	if p := at.ports[flow.Output]; p != nil {
		count(&p.talker, leaving, false)
	}
	if r := at.routerOf(flow); r != nil {
		count(&r.talker, entering, false)
	}
}

// routerOf returns nil for a flow that is switched.
func (at places) routerOf(flow maps.Flow) *router {
	if !flow.Routed {
		return nil
	}
	// A tenant may choose the MAC that another's router has.
	for _, l := range at.legs[flow.DestinationMAC] {
		if at.isOn(flow.Input, l.Network) {
			return l.router
		}
	}
	// What comes to a distributed router's floating IP is addressed to a namespace that routers share.
	if p := at.ports[flow.Output]; p != nil {
		return at.routerOn[p.Network]
	}
	return nil
}

func (at places) isOn(place maps.Place, network model.NetworkID) bool {
	if p := at.ports[place]; p != nil {
		return p.Network == network
	}
	return slices.ContainsFunc(at.networks, func(n admin.WiredNetwork) bool {
		return n.ID == network && n.Segment.ID == place.Segment && (n.Segment.Type == place.Tunnel || place.Tunnel == "" && !n.Segment.Type.Tunnelled())
	})
}
