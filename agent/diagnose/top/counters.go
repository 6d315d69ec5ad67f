package top

import (
	"context"
	"fmt"
	"net"

	"github.com/vishvananda/netlink"

	"shunt/agent/linux/netdev"
	"shunt/agent/ovs"
)

// traffic is what a talker has sent and received in all, as the node's side of its devices has counted it.
type traffic = map[*talker]ovs.PortCount

func (n *node) countDevices(ctx context.Context) (func() error, error) {
	return between(ctx, n.readDevices, func(before, after traffic, seconds float64) {
		for t, now := range after {
			if old, known := before[t]; known {
				t.update(func() {
					t.sent = Rate{perSecond(old.RxBytes, now.RxBytes, seconds), perSecond(old.RxPackets, now.RxPackets, seconds)}
					t.received = Rate{perSecond(old.TxBytes, now.TxBytes, seconds), perSecond(old.TxPackets, now.TxPackets, seconds)}
				})
			}
		}
	})
}

func (n *node) readDevices(ctx context.Context) (traffic, error) {
	links, err := netdev.Consistent(netlink.LinkList)
	if err != nil {
		return nil, fmt.Errorf("read the devices' counters: %w", err)
	}
	byIndex := map[int]*netlink.LinkStatistics{}
	for _, link := range links {
		byIndex[link.Attrs().Index] = link.Attrs().Statistics
	}
	read, elsewhere := traffic{}, map[string]*port{}
	for _, p := range n.ports {
		if s := byIndex[p.index]; s != nil {
			read[&p.talker] = ovs.PortCount{RxPackets: s.RxPackets, TxPackets: s.TxPackets, RxBytes: s.RxBytes, TxBytes: s.TxBytes}
		} else if p.shown {
			elsewhere[p.Device] = p
		}
	}
	for r, ns := range n.namespaces {
		links, err := netdev.Consistent(ns.LinkList)
		if err != nil {
			return nil, fmt.Errorf("read the counters of router %s: %w", r.Label(), err)
		}
		sum := read[&r.talker]
		for _, link := range links {
			if s := link.Attrs().Statistics; s != nil && link.Attrs().Flags&net.FlagLoopback == 0 {
				sum.TxPackets, sum.TxBytes = sum.TxPackets+s.RxPackets, sum.TxBytes+s.RxBytes
			}
		}
		read[&r.talker] = sum
	}
	if len(elsewhere) == 0 {
		return read, nil
	}
	// A port without a device here has no hooks, so OVS sees all of its packets.
	counts, err := ovs.NewSwitchd(n.wiring.Settings.OVS).PortCounts(ctx, n.status.Datapath)
	n.warn(err)
	for device, p := range elsewhere {
		if count, known := counts[device]; known {
			read[&p.talker] = count
		}
	}
	return read, nil
}
