package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/load"
)

const (
	setUpTimeout = 3 * time.Minute
	// warmUp lets OVS install its megaflows, the fast path confirm its flows, and TCP open its window.
	warmUp = 100 * time.Millisecond
	// window is a whole lease, so that a flow has to renew one to keep its hit rate.
	window = model.DefaultLease
	// The cost is the median of this many slices of the window. The daemons' periodic checks are not per packet, and
	// in a mean they would weigh on whichever path happened to be measured just then.
	samples = 20
	// firstPort starts the range that the topology's security group allows.
	firstPort = 5000
	// crowdPort starts the part of it that is left to the crowds.
	crowdPort = 5500
	// crowdSpread is the time between two renewals of a lease. A crowd whose flows begin evenly over it has as many
	// renewals in one slice as in the next, so the median includes them.
	crowdSpread = model.DefaultLease * 3 / 4
)

// meter measures workloads on a cluster, whichever path carries them.
type meter struct {
	cluster  *lab.Cluster
	unit     Unit
	progress io.Writer
	// flows counts the measurements. Each has its own port, so that it inherits no connection or lease.
	flows uint16
}

type measurement struct {
	// cost is per operation.
	cost       float64
	operations uint64
	counters
}

// counters show which way packets took.
type counters struct {
	hits, misses uint64
	// upcalls are packets for which the OVS datapath had no flow.
	upcalls uint64
	// strays are frames that were delivered to VMs outside the workload.
	strays uint64
	// queued are frames that passed the qdisc of the server's tap, which those from native XDP do not.
	queued uint64
}

func (c counters) since(old counters) counters {
	return counters{c.hits - old.hits, c.misses - old.misses, c.upcalls - old.upcalls, c.strays - old.strays, c.queued - old.queued}
}

func (m *meter) measure(ctx context.Context, w workload) (got measurement, err error) {
	// An earlier workload's connections would make conntrack dearer for this one.
	for _, member := range m.cluster.Members {
		if _, err := member.Run(ctx, "ovs-appctl", "dpctl/flush-conntrack"); err != nil {
			return got, err
		}
	}
	m.flows++
	path := w.route(m.cluster).path(firstPort + m.flows)
	if w.pattern == load.Crowd {
		path = w.route(m.cluster).path(crowdPort)
		path.Flows, path.Spread = w.flows, crowdSpread
	}
	if w.unconfirmed {
		defer func() { err = errors.Join(err, m.removeSurprise(ctx)) }()
		if err := m.addSurprise(ctx, path.Target.Port()); err != nil {
			return got, err
		}
	}
	generator, err := load.Open(ctx, w.pattern, path)
	if err != nil {
		return got, err
	}
	defer generator.Close()
	// Every flow of a crowd gets a turn.
	for sent := 0; sent <= w.flows; {
		sample, err := generator.Run(ctx, warmUp)
		if err != nil {
			return got, err
		}
		sent += sample.Operations
	}
	before, err := m.count(ctx, w)
	if err != nil {
		return got, err
	}
	var costs []float64
	for range samples {
		sample, err := generator.Run(ctx, window/samples)
		if err != nil {
			return got, err
		}
		costs = append(costs, sample.Cost())
		got.operations += uint64(sample.Operations)
	}
	slices.Sort(costs)
	got.cost = costs[len(costs)/2]
	after, err := m.count(ctx, w)
	got.counters = after.since(before)
	return got, err
}

// checkConntrackRoom fails if the kernel would evict a crowd's connections. The limit is the whole machine's, so a lab
// leaves it alone.
func (m *meter) checkConntrackRoom(chosen []workload) error {
	largest := slices.MaxFunc(chosen, func(a, b workload) int { return a.flows - b.flows })
	if m.cluster.Datapath != model.KernelDatapath || largest.flows == 0 {
		return nil
	}
	text, err := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_max")
	if err != nil {
		return err
	}
	// The tunnel's own packets may be tracked too.
	needed := 2 * largest.flows
	limit, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err == nil && limit != 0 && limit < needed {
		return fmt.Errorf("%s needs net.netfilter.nf_conntrack_max to be at least %d, not %d", largest.name, needed, limit)
	}
	return err
}

var missedLookups = regexp.MustCompile(`lookups: hit:\d+ missed:(\d+)`)

func (m *meter) count(ctx context.Context, w workload) (c counters, err error) {
	if c.hits, c.misses, err = m.cluster.Counters(ctx); err != nil {
		return c, err
	}
	for _, member := range m.cluster.Members {
		output, err := member.Run(ctx, "ovs-appctl", "dpctl/show")
		if err != nil {
			return c, err
		}
		match := missedLookups.FindStringSubmatch(output)
		if match == nil {
			return c, fmt.Errorf("dpctl/show on %s gives no count of missed look-ups: %q", member.Name, output)
		}
		missed, err := strconv.ParseUint(match[1], 10, 64)
		if err != nil {
			return c, err
		}
		c.upcalls += missed
	}
	if w.site.direct {
		if c.queued, err = queuedAt(w.route(m.cluster).server); err != nil {
			return c, err
		}
	}
	for _, port := range m.cluster.Topology.Ports {
		if port.Name == w.client || port.Name == w.server {
			continue
		}
		vm := m.cluster.VM(port.Name)
		device, err := vm.Node.Link(vm.Device)
		if err != nil {
			return c, err
		}
		// A tap that nobody relays fills up, and then drops.
		c.strays += device.Attrs().Statistics.TxPackets + device.Attrs().Statistics.TxDropped
	}
	return c, nil
}
