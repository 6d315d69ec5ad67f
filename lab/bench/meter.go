package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/vishvananda/netlink"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/load"
)

const (
	setUpTimeout = 3 * time.Minute
	// maskPeriod is a little more than the 4 s after which the kernel datapath sorts its masks by use.
	maskPeriod = 4300 * time.Millisecond
	// trickleGap is the pause between the few operations that keep a flow alive while it ages.
	trickleGap = 100 * time.Millisecond
	// mixWindow is how long a mix runs.
	mixWindow = 10 * time.Second
	// firstPort starts the range that the topology's security group allows.
	firstPort = 5000
	// crowdPort starts the part of it that is left to the crowds.
	crowdPort = 5500
	// crowdSpread is the time between two renewals of a lease. A crowd whose flows begin evenly over it has as many
	// renewals in one slice as in the next, so the median includes them.
	crowdSpread = model.DefaultLease * 3 / 4
)

// A path is what carries a workload's packets.
type path string

const (
	shuntPath path = "shunt"
	ovsPath   path = "ovs"
	wirePath  path = "wire"
)

// meter measures workloads on a cluster.
type meter struct {
	cluster *lab.Cluster
	options Options
	path    path
	// flows counts the measurements. Each has its own port, so that it inherits no connection or lease.
	flows uint16
	// crowd, if it is not nil, is open with crowdSize warm flows. They take longer to open than to measure, so they
	// stay for the next workload.
	crowd     *load.Generator
	crowdSize int
}

type measurement struct {
	// cost is per operation.
	cost       float64
	operations uint64
	counters
}

// A schedule says how a flow is measured: it ages with next to no traffic, and then runs flat out in slices.
//
// The cost is that of the median slice. The daemons' periodic checks are not per packet, and in a short mean they would
// weigh on whichever path happened to be measured just then. A mix has one long slice, so that they all count.
type schedule struct {
	warmUp, age, slice time.Duration
	// pause comes before each slice. A daemon's check that is under way ends in it, and so spoils one short slice at most.
	pause  time.Duration
	slices int
}

func (m *meter) scheduleOf(w workload) schedule {
	s := schedule{warmUp: 100 * time.Millisecond, slice: model.DefaultLease / 20, slices: 20}
	// Counts repeat far better than times. An emulator is slow only while it is busy, so ageing is cheap and slices
	// are dear. But the share of a crowd's packets that renew a lease depends on their rate.
	if m.options.Unit == Instructions && (w.pattern != load.Crowd || m.path != shuntPath) {
		s = schedule{warmUp: 20 * time.Millisecond, slice: 16 * time.Millisecond, pause: trickleGap, slices: 7}
	}
	if w.pattern == load.Mix {
		s.slice, s.slices = mixWindow, 1
	}
	switch {
	case m.path == shuntPath && w.pattern == load.Mix:
		s.age = model.DefaultLease
	case m.path == shuntPath:
		// A flow has to renew its lease to keep its hit rate.
		s.age = model.DefaultLease - s.slice*time.Duration(s.slices)
	case m.path == ovsPath && m.cluster.Datapath == model.KernelDatapath:
		s.age = maskPeriod
	}
	return s
}

func (m *meter) measure(ctx context.Context, w workload) (got measurement, err error) {
	if w.flows == 0 || w.flows != m.crowdSize {
		if err := m.startAfresh(ctx, w); err != nil {
			return got, err
		}
	}
	if w.pattern == load.Crowd {
		return m.run(ctx, w, m.crowd)
	}
	m.flows++
	way := w.route(m.cluster).path(firstPort + m.flows)
	way.Crowd = m.crowd
	if w.unconfirmed && m.path != wirePath {
		defer func() { err = errors.Join(err, m.removeSurprise(ctx)) }()
		if err := m.addSurprise(ctx, way.Target.Port()); err != nil {
			return got, err
		}
	}
	if w.metered && m.path != wirePath {
		if err := m.setLabels(ctx, billing()); err != nil {
			return got, err
		}
		defer func() { err = errors.Join(err, m.stopMetering(ctx, got.operations)) }()
	}
	if w.firewalled && m.path != wirePath {
		remove, addErr := m.addFirewall(ctx, w)
		if addErr != nil {
			return got, addErr
		}
		defer func() { err = errors.Join(err, remove()) }()
	}
	if w.logged && m.path != wirePath {
		stop, startErr := m.startLogging(ctx)
		if startErr != nil {
			return got, startErr
		}
		defer func() { err = errors.Join(err, stop()) }()
	}
	generator, err := load.Open(ctx, w.pattern, way)
	if err != nil {
		return got, err
	}
	defer generator.Close()
	return m.run(ctx, w, generator)
}

// startAfresh ends the connections of earlier workloads, which would make conntrack dearer for this one, and opens its
// crowd if it has one.
func (m *meter) startAfresh(ctx context.Context, w workload) (err error) {
	m.closeCrowd()
	if err := m.flushConntrack(ctx); err != nil || w.flows == 0 {
		return err
	}
	way := w.route(m.cluster).path(crowdPort)
	way.Flows, way.Spread = w.flows, crowdSpread
	if m.crowd, err = load.Open(ctx, load.Crowd, way); err != nil {
		return err
	}
	m.crowdSize = w.flows
	// A flow is warm once it has been answered and has sent again.
	for sent := 0; sent <= w.flows; {
		sample, err := m.crowd.Run(ctx, 50*time.Millisecond)
		if err != nil {
			return err
		}
		sent += sample.Operations
	}
	return nil
}

func (m *meter) closeCrowd() {
	if m.crowd != nil {
		m.crowd.Close()
	}
	m.crowd, m.crowdSize = nil, 0
}

func (m *meter) flushConntrack(ctx context.Context) (err error) {
	if m.cluster.Datapath != model.KernelDatapath {
		return m.appctl(ctx, "dpctl/flush-conntrack")
	}
	// The kernel has one table for all namespaces, and may track the VMs' own connections in it too.
	err = m.cluster.Outside.Netlink.ConntrackTableFlush(netlink.ConntrackTable)
	for _, member := range m.cluster.Members {
		err = errors.Join(err, member.Netlink.ConntrackTableFlush(netlink.ConntrackTable))
	}
	for _, port := range m.cluster.Topology.Ports {
		// A subport has no VM of its own.
		if vm := m.cluster.VM(port.Name); vm != nil {
			err = errors.Join(err, vm.Netlink.ConntrackTableFlush(netlink.ConntrackTable))
		}
	}
	return err
}

// appctl gives each node's ovs-vswitchd a command. On the wire they are frozen, and have nothing to do with the cost.
func (m *meter) appctl(ctx context.Context, command string) error {
	if m.path == wirePath {
		return nil
	}
	for _, member := range m.cluster.Members {
		if _, err := member.Run(ctx, "ovs-appctl", command); err != nil {
			return err
		}
	}
	return nil
}

func (m *meter) run(ctx context.Context, w workload, generator *load.Generator) (got measurement, err error) {
	// When its cache of masks fails, the datapath tries one mask after another. The megaflows of earlier traffic stay
	// for 10 s, and their masks may come first.
	if err := m.appctl(ctx, lab.EmptyCache); err != nil {
		return got, err
	}
	s := m.scheduleOf(w)
	if _, err := generator.Run(ctx, s.warmUp); err != nil {
		return got, err
	}
	for start := time.Now(); time.Since(start) < s.age; time.Sleep(trickleGap) {
		if _, err := generator.Run(ctx, time.Nanosecond); err != nil {
			return got, err
		}
	}
	before, err := m.count(ctx, w)
	if err != nil {
		return got, err
	}
	var costs []float64
	for range s.slices {
		time.Sleep(s.pause)
		sample, err := generator.Run(ctx, s.slice)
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
	if err != nil || m.options.Profiles == "" {
		return got, err
	}
	return got, m.profile(ctx, w, generator, s.slice*time.Duration(s.slices))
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
