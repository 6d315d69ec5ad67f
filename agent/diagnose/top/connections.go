package top

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"shunt/agent/linux/conntrack"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
	"shunt/agent/ovs"
	"shunt/agent/set"
)

// followConntrack counts the connections that the kernel's conntrack begins to track, for ports and in routers.
func (n *node) followConntrack(context.Context) (func() error, error) {
	var ends []func()
	follow := func(ns *netns.Namespace, talkersOf func(conntrack.Entry) []*talker) {
		var arrivals *conntrack.Arrivals
		counts, began := map[*talker]float64{}, time.Now()
		err := ns.Do(func() (err error) {
			arrivals, err = conntrack.FollowArrivals(func(entry conntrack.Entry) {
				for _, t := range talkersOf(entry) {
					counts[t]++
				}
			})
			return err
		})
		if err != nil {
			n.warn(err)
			return
		}
		ends = append(ends, func() {
			seconds := time.Since(began).Seconds()
			n.warn(arrivals.Close())
			for t, count := range counts {
				t.addConnections(count / seconds)
			}
		})
	}
	if zones := n.zones(); len(zones.owners) > 0 && !n.switchTracks() {
		follow(netns.Current, func(e conntrack.Entry) []*talker {
			return zones.between(e.Zone, e.Original.Source.Addr(), e.Reply.Source.Addr())
		})
	}
	for r, ns := range n.namespaces {
		only := []*talker{&r.talker}
		follow(ns, func(conntrack.Entry) []*talker { return only })
	}
	return func() error {
		all(ends)
		return nil
	}, nil
}

// switchTracks reports whether the ports' connections are in the userspace datapath's own table.
func (n *node) switchTracks() bool {
	return n.status.Datapath != model.KernelDatapath && n.wiring.Settings.HasFirewall() && n.wiring.Settings.Firewall != model.HybridFirewall
}

// countSwitchConnections compares two dumps of that table, which tells nobody of a new entry.
func (n *node) countSwitchConnections(ctx context.Context) (func() error, error) {
	zones := n.zones()
	if len(zones.owners) == 0 || !n.switchTracks() {
		return nil, nil
	}
	settings := n.wiring.Settings.OVS
	table := ovs.NewSwitchd(settings).Conntrack(settings.IntegrationBridge, n.status.Datapath)
	read := func(ctx context.Context) ([]ovs.Connection, error) { return table.Dump(ctx, 0) }
	end, err := between(ctx, read, func(before, after []ovs.Connection, seconds float64) {
		var old set.Of[ovs.Connection]
		old.Add(before...)
		for _, c := range after {
			if old.Has(c) {
				continue
			}
			for _, t := range zones.between(model.Zone(c.Zone), c.Source, c.Destination) {
				t.addConnections(1 / seconds)
			}
		}
	})
	if err != nil && !errors.Is(err, context.Canceled) {
		n.warn(fmt.Errorf("the ports' new connections are missing: %w", err))
		return nil, nil
	}
	return end, err
}

// zones finds the ports of a conntrack entry.
type zones struct {
	owners map[zoneAddress]*talker
	// ranges has the ports with an address pair for more than one address.
	ranges map[model.Zone][]*port
}

type zoneAddress struct {
	zone    model.Zone
	address netip.Addr
}

func (n *node) zones() zones {
	z := zones{map[zoneAddress]*talker{}, map[model.Zone][]*port{}}
	for _, id := range set.Sorted(n.ports) {
		p := n.ports[id]
		for i, source := range p.sources {
			switch key := (zoneAddress{p.zone, source.Prefix.Addr()}); {
			case p.zone == 0:
			case !source.Prefix.IsSingleIP():
				z.ranges[p.zone] = append(z.ranges[p.zone], p)
			case z.owners[key] == nil || i < len(p.Addresses):
				z.owners[key] = &p.talker
			}
		}
	}
	return z
}

// between returns the ports at the ends of a connection. A range such as 0.0.0.0/0 covers its neighbours' peers too, so
// it counts only where no port has either address.
func (z zones) between(zone model.Zone, source, destination netip.Addr) (ends []*talker) {
	for _, address := range []netip.Addr{source, destination} {
		if t := z.owners[zoneAddress{zone, address}]; t != nil {
			ends = append(ends, t)
		}
	}
	covers := func(s model.AddressPair) bool { return s.Prefix.Contains(source) || s.Prefix.Contains(destination) }
	for _, p := range z.ranges[zone] {
		if ends == nil && slices.ContainsFunc(p.sources, covers) {
			ends = append(ends, &p.talker)
		}
	}
	return ends
}
