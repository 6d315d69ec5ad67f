// Package bench measures what a packet costs over a bare wire, through Open vSwitch, and through the fast path.
package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"shunt/agent/model"
	"shunt/lab"
)

const logLines = 10

// Options say what to measure.
type Options struct {
	// Binary is the absolute path of the shunt whose agents are measured.
	Binary string
	// Only names the workloads to run. If it is empty, all run.
	Only []string
	// Half, if it is 1 or 2, leaves out the other half of the workloads. The halves share no cluster.
	Half int
	Unit Unit
	// Profiles, if it is set, is a folder that gets a profile of each measurement. It needs perf.
	Profiles string
	// Progress gets a line for each measurement, and the end of the daemons' logs if one fails.
	Progress io.Writer
}

// Run builds clusters, measures the workloads on them and removes them.
func Run(ctx context.Context, options Options) (*Report, error) {
	chosen, err := choose(options.Only)
	if err != nil {
		return nil, err
	}
	if options.Half < 0 || options.Half > 2 {
		return nil, fmt.Errorf("there is no half %d; choose 1 or 2", options.Half)
	}
	chosen = slices.DeleteFunc(chosen, func(w workload) bool { return options.Half != 0 && w.site.half() != options.Half })
	if len(chosen) == 0 {
		return nil, fmt.Errorf("none of the chosen workloads is in half %d", options.Half)
	}
	if err := requirePrograms(chosen, options.Profiles != ""); err != nil {
		return nil, err
	}
	var system unix.Utsname
	if err := unix.Uname(&system); err != nil {
		return nil, err
	}
	report := &Report{Kernel: unix.ByteSliceToString(system.Release[:]), Unit: options.Unit}
	for _, s := range sites {
		if here := slices.DeleteFunc(slices.Clone(chosen), func(w workload) bool { return w.site != s }); len(here) > 0 {
			if err := report.add(ctx, s, here, options); err != nil {
				return nil, err
			}
		}
	}
	report.finish()
	return report, nil
}

// add measures the workloads of one site.
func (r *Report) add(ctx context.Context, s *site, chosen []workload, options Options) error {
	l, err := lab.New()
	if err != nil {
		return err
	}
	defer l.Close()
	fmt.Fprintf(options.Progress, "building two nodes for %d measurements\n", 3*len(chosen))
	var results []Result
	cluster, err := s.deploy(ctx, l, options.Binary, slices.ContainsFunc(chosen, func(w workload) bool { return w.logged }))
	if err == nil {
		results, err = (&meter{cluster: cluster, options: options}).measureAll(ctx, chosen)
	}
	if err != nil && ctx.Err() == nil {
		l.WriteLogs(options.Progress, logLines)
	}
	r.Datapath, r.Results = l.Datapath, append(r.Results, results...)
	return err
}

// measureAll takes the three paths in turn, so that the programs are detached only once.
func (m *meter) measureAll(ctx context.Context, chosen []workload) ([]Result, error) {
	if err := m.checkConntrackRoom(chosen); err != nil {
		return nil, err
	}
	shunt, err := m.measureEach(ctx, shuntPath, chosen, m.measureShunt)
	if err != nil {
		return nil, err
	}
	if err := m.cluster.Shunt(ctx, "fastpath", "detach"); err != nil {
		return nil, err
	}
	ovs, err := m.measureEach(ctx, ovsPath, chosen, m.measureOVS)
	if err != nil {
		return nil, err
	}
	if err := m.freezeDaemons(); err != nil {
		return nil, err
	}
	bare, err := m.measureEach(ctx, wirePath, chosen, m.measureWire)
	if err != nil {
		return nil, err
	}
	results := make([]Result, len(chosen))
	for i, w := range chosen {
		results[i] = newResult(w.name, bare[i].cost, ovs[i].cost, shunt[i].cost, shunt[i].hitRate())
	}
	return results, nil
}

func (m *meter) measureEach(
	ctx context.Context, on path, chosen []workload, measure func(context.Context, workload) (measurement, error),
) ([]measurement, error) {
	m.path = on
	defer m.closeCrowd()
	var all []measurement
	for _, w := range chosen {
		got, err := measure(ctx, w)
		if err != nil {
			return nil, fmt.Errorf("measure %s on %s: %w", w.name, on, err)
		}
		fmt.Fprintf(m.options.Progress, "%-18s  %-5s  %7.0f %s%s\n", w.name, on, got.cost, m.options.Unit, got.remark())
		all = append(all, got)
	}
	return all, nil
}

// freezeDaemons stops the agents and Open vSwitch for good. A wire needs neither, and their work would otherwise count
// as a part of its cost, and so not as overhead.
func (m *meter) freezeDaemons() (err error) {
	for _, member := range m.cluster.Members {
		for _, daemon := range []*lab.Process{member.L2.Process, member.L3.Process, member.VSwitchd, member.OVSDB} {
			if daemon != nil {
				err = errors.Join(err, daemon.Signal(syscall.SIGSTOP))
			}
		}
	}
	return err
}

func (m *meter) measureShunt(ctx context.Context, w workload) (measurement, error) {
	got, err := m.measure(ctx, w)
	if err != nil {
		return got, err
	}
	var complaint string
	switch {
	case w.limited && m.cluster.Datapath != model.KernelDatapath:
		// The result says so by its hits.
	case got.hits+got.misses < got.operations:
		complaint = "the fast path did not see every packet"
	case w.site.direct && m.cluster.Datapath == model.KernelDatapath && w.native != (got.queued < got.operations/10):
		complaint = fmt.Sprintf("%d packets came by TC", got.queued)
	case w.unconfirmed && got.hits > 0:
		complaint = "the fast path was hit"
	case got.hits < w.leastHits(got.operations):
		complaint = "the fast path was not hit"
	}
	if complaint != "" {
		return got, fmt.Errorf("%s: %d hits and %d misses in %d operations", complaint, got.hits, got.misses, got.operations)
	}
	return got, nil
}

func (m *meter) measureOVS(ctx context.Context, w workload) (measurement, error) {
	got, err := m.measure(ctx, w)
	// VMs and routers also send a few frames of their own, such as router solicitations.
	tolerated := 100 + got.operations/100
	switch {
	case err != nil:
		return got, err
	case got.hits+got.misses > 0:
		return got, fmt.Errorf("the fast path saw %d packets although it is detached", got.hits+got.misses)
	case got.upcalls > tolerated:
		return got, fmt.Errorf("OVS is not in steady state: %d upcalls in %d operations", got.upcalls, got.operations)
	case got.strays > tolerated:
		return got, fmt.Errorf("OVS floods: other VMs got %d frames in %d operations", got.strays, got.operations)
	}
	return got, nil
}

func (m *meter) measureWire(ctx context.Context, w workload) (got measurement, err error) {
	var bare wire
	if err = bare.lay(w.route(m.cluster)); err == nil {
		got, err = m.measure(ctx, w)
	}
	return got, errors.Join(err, bare.remove())
}
