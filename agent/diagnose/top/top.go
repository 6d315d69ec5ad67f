// Package top measures who sends and receives how much on this node, on the fast path and the slow one.
//
// It adds nothing to the packets' way while it does not run. Totals come from the counters of the devices, which both
// paths pass. Connections come from a random sample of the same packets, and from the fast path's maps for what goes
// around the place of the sample. New connections come from conntrack and the fast path's table, and drops from the agent.
package top

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"shunt/agent/backoff"
)

// Request says what to measure.
type Request struct {
	RunDir string
	// Port and Router narrow the report to what they name, as admin.FindPort and admin.FindRouter take it.
	Port, Router string
	Order        Order
	// Connections is how many to list for each port and router.
	Connections int
	Interval    time.Duration
}

// A gauge begins to measure something. The function that it returns ends that, and adds the outcome to the node's
// talkers.
type gauge func(context.Context) (end func() error, err error)

// glance is how long the traffic is watched to choose how much of it to sample.
const glance = 100 * time.Millisecond

// Measure takes a little longer than the interval.
func Measure(ctx context.Context, request Request) (*Report, error) {
	n, err := readNode(ctx, request)
	if err != nil {
		return nil, err
	}
	defer n.close()
	if err := measure(ctx, glance, n.countDevices); err != nil {
		return nil, err
	}
	err = measure(ctx, request.Interval, n.countDrops, n.countRouterDrops, n.countSwitchConnections, n.readFastPath,
		n.followConntrack, n.sampleFrames, n.countDevices)
	if err != nil {
		return nil, err
	}
	return n.report(request), nil
}

// measure runs gauges side by side. Each keeps its own time, so a slow one distorts no other.
func measure(ctx context.Context, interval time.Duration, gauges ...gauge) error {
	var group errgroup.Group
	for _, begin := range gauges {
		group.Go(func() error {
			end, err := begin(ctx)
			if end == nil {
				return err
			}
			if err == nil {
				backoff.Sleep(ctx, interval)
			}
			return errors.Join(err, end())
		})
	}
	err := group.Wait()
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}

// between returns the gauge that reads something twice.
func between[T any](ctx context.Context, read func(context.Context) (T, error), note func(before, after T, seconds float64)) (func() error, error) {
	began := time.Now()
	before, err := read(ctx)
	if err != nil {
		return nil, err
	}
	return func() error {
		seconds := time.Since(began).Seconds()
		after, err := read(ctx)
		if err == nil {
			note(before, after, seconds)
		}
		return err
	}, nil
}

// perSecond is zero for a counter that has begun anew.
func perSecond(before, after uint64, seconds float64) float64 {
	return float64(after-min(before, after)) / seconds
}

// all calls the functions at once. Most wait for the kernel.
func all(functions []func()) {
	var running sync.WaitGroup
	for _, f := range functions {
		running.Go(f)
	}
	running.Wait()
}

func (n *node) report(request Request) *Report {
	r := &Report{Ports: []Port{}, Routers: []Router{}, Warnings: slices.Compact(slices.Sorted(slices.Values(n.warnings)))}
	for _, p := range n.ports {
		if p.shown {
			r.Ports = append(r.Ports, p.report(request))
		}
	}
	for _, router := range n.routers {
		if router.shown {
			r.Routers = append(r.Routers, router.report(request))
		}
	}
	r.sort(request.Order)
	return r
}
