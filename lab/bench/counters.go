package bench

import (
	"context"
	"fmt"
	"regexp"
	"strconv"

	"shunt/lab"
)

// counters show which way packets took.
type counters struct {
	hits, misses uint64
	// Of its look-ups, the OVS datapath found a flow for matches, and none for upcalls. The kernel's tried so many
	// masks for them.
	matches, upcalls, masks uint64
	// strays are frames that were delivered to VMs outside the workload.
	strays uint64
	// queued are frames that passed the qdisc of the server's tap, which those from native XDP do not.
	queued uint64
}

func (c counters) since(old counters) counters {
	return counters{
		hits: c.hits - old.hits, misses: c.misses - old.misses,
		matches: c.matches - old.matches, upcalls: c.upcalls - old.upcalls, masks: c.masks - old.masks,
		strays: c.strays - old.strays, queued: c.queued - old.queued,
	}
}

// remark gives the figure that explains most of a path's cost, for the end of a line of progress.
func (c counters) remark() string {
	switch {
	case c.hits+c.misses > 0:
		return fmt.Sprintf(", %.1f%% hits", 100*c.hitRate())
	case c.masks > 0:
		return fmt.Sprintf(", %.2f masks per look-up", float64(c.masks)/float64(c.matches+c.upcalls))
	}
	return ""
}

func (c counters) hitRate() float64 { return float64(c.hits) / float64(c.hits+c.misses) }

// The userspace datapath has no line on masks.
var datapathCounts = regexp.MustCompile(`lookups: hit:(\d+) missed:(\d+)(?s:.*?masks: hit:(\d+))?`)

func (c *counters) addDatapath(ctx context.Context, member *lab.Member) error {
	output, err := member.Run(ctx, "ovs-appctl", "dpctl/show")
	if err != nil {
		return err
	}
	match := datapathCounts.FindStringSubmatch(output)
	if match == nil {
		return fmt.Errorf("dpctl/show on %s gives no count of look-ups: %q", member.Name, output)
	}
	for i, total := range []*uint64{&c.matches, &c.upcalls, &c.masks} {
		count, err := strconv.ParseUint("0"+match[i+1], 10, 64)
		if err != nil {
			return err
		}
		*total += count
	}
	return nil
}

func (m *meter) count(ctx context.Context, w workload) (c counters, err error) {
	if m.path == wirePath {
		return c, nil
	}
	if c.hits, c.misses, err = m.cluster.Counters(ctx); err != nil {
		return c, err
	}
	if m.path == ovsPath {
		for _, member := range m.cluster.Members {
			if err := c.addDatapath(ctx, member); err != nil {
				return c, err
			}
		}
	}
	if w.site.direct {
		if c.queued, err = queuedAt(w.route(m.cluster).server); err != nil {
			return c, err
		}
	}
	for _, port := range m.cluster.Topology.Ports {
		// A subport has no VM of its own.
		vm := m.cluster.VM(port.Name)
		if vm == nil || port.Name == w.client || port.Name == w.server {
			continue
		}
		device, err := vm.Node.Link(vm.Device)
		if err != nil {
			return c, err
		}
		// A tap that nobody relays fills up, and then drops.
		c.strays += device.Attrs().Statistics.TxPackets + device.Attrs().Statistics.TxDropped
	}
	return c, nil
}
