package top

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"

	"shunt/agent/admin"
	"shunt/agent/linux/netdev"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

func (n *node) countDrops(ctx context.Context) (func() error, error) {
	if len(n.ports) == 0 {
		return nil, nil
	}
	read := func(ctx context.Context) (admin.PortDrops, error) {
		return admin.Ask[admin.PortDrops](ctx, n.runDir, admin.L2, admin.TopicDrops)
	}
	return between(ctx, read, func(before, after admin.PortDrops, seconds float64) {
		for id, p := range n.ports {
			p.drops = map[model.DropReason]float64{}
			for reason, count := range after[id] {
				if rate := perSecond(before[id][reason], count, seconds); rate > 0 {
					p.drops[reason] = rate
				}
			}
		}
	})
}

// countRouterDrops reads the namespaces. The fast path drops only what is over a limit, and counts that for the node.
func (n *node) countRouterDrops(ctx context.Context) (func() error, error) {
	read := func(context.Context) (map[*router]uint64, error) {
		drops := map[*router]uint64{}
		for r, ns := range n.namespaces {
			count, err := dropsIn(ns)
			if err != nil {
				return nil, fmt.Errorf("read the drops of router %s: %w", r.Label(), err)
			}
			drops[r] += count
		}
		return drops, nil
	}
	return between(ctx, read, func(before, after map[*router]uint64, seconds float64) {
		for r, count := range after {
			r.drops = perSecond(before[r], count, seconds)
		}
	})
}

// dropsIn adds up what a namespace could not route, and what its rate limits have dropped.
func dropsIn(ns *netns.Namespace) (count uint64, _ error) {
	var ipv4, ipv6 []byte
	readErr := ns.Do(func() (err error) {
		ipv6, _ = os.ReadFile("/proc/thread-self/net/snmp6") // A kernel without IPv6 lacks it.
		ipv4, err = os.ReadFile("/proc/thread-self/net/snmp")
		return err
	})
	qdiscs, err := netdev.Consistent(func() ([]netlink.Qdisc, error) { return ns.QdiscList(nil) })
	for _, qdisc := range qdiscs {
		if s := qdisc.Attrs().Statistics; s != nil && s.Queue != nil {
			count += uint64(s.Queue.Drops)
		}
	}
	return count + unrouted(string(ipv4), string(ipv6)), errors.Join(readErr, err)
}

// routingFailures are the counters of IP's MIB that stand for a packet which was neither forwarded nor delivered.
var routingFailures = []string{"InHdrErrors", "InAddrErrors", "InNoRoutes", "InDiscards", "OutDiscards", "InTooBigErrors"}

// unrouted reads the files snmp, which begins with a line of names and one of values, and snmp6, which has pairs.
func unrouted(ipv4, ipv6 string) (count uint64) {
	add := func(name, value string) {
		if n, err := strconv.ParseUint(value, 10, 64); err == nil && slices.Contains(routingFailures, name) {
			count += n
		}
	}
	heading, rest, _ := strings.Cut(ipv4, "\n")
	names, values := strings.Fields(heading), strings.Fields(rest)
	for i := range min(len(names), len(values)) {
		// IPv4 has no counter of its own for a packet that is too big.
		add(strings.Replace(names[i], "FragFails", "InTooBigErrors", 1), values[i])
	}
	for line := range strings.Lines(ipv6) {
		if pair := strings.Fields(line); len(pair) == 2 {
			add(strings.TrimPrefix(pair[0], "Ip6"), pair[1])
		}
	}
	return count
}
