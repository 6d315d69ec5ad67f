// Package load sends measured traffic between two places in a lab.
//
// One thread plays the client, the server and the relays of their taps, with calls that never block. On the kernel
// datapath each call carries its packet all the way, so the CPU neither idles nor switches tasks, and elapsed time is
// the work done.
package load

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"shunt/lab"
)

// Pattern is a kind of traffic. Each has its own idea of an operation.
type Pattern int

// The patterns.
const (
	// Datagrams is one UDP flow of 64-byte frames. An operation is a datagram that the server has read.
	Datagrams Pattern = iota
	// Requests is one TCP connection. An operation is a one-byte request and its one-byte response.
	Requests
	// Bulk is one TCP connection. An operation is BulkBytes that the server has read.
	Bulk
	// Connections opens a TCP connection for each operation, makes one request on it, and closes it.
	Connections
	// Crowd is Datagrams in Path.Flows flows that take turns. They use the target's port and one more for each 512.
	Crowd
	// Queries opens a UDP socket for each operation, sends a query, reads its answer, and closes the socket.
	Queries
	// Mix is a server's traffic. An operation is one of Connections, two of Queries, a request on each of ten open
	// connections, twenty datagrams of Path.Crowd, and one of Bulk.
	Mix
	// Pings is one ping over IPv4. An operation is an echo request and its reply.
	Pings
)

// BulkBytes is the size of one operation of Bulk.
const BulkBytes = 64 << 10

const (
	// stallTimeout is how long a flow may make no progress.
	stallTimeout = 20 * time.Second
	// spinLimit is how long to wait for a packet with the CPU busy. Longer waits still count as elapsed time.
	spinLimit = 10 * time.Millisecond
)

var errTimeout = errors.New("nothing arrived in time")

// Path is where traffic goes.
type Path struct {
	Client, Server *lab.Namespace
	// Target is the IPv4 address that the client sends to.
	Target netip.AddrPort
	// Polled are the VMs on the path whose taps must be relayed.
	Polled []*lab.VM
	// Flows is the size of a Crowd, and Spread the least time over which its flows begin.
	Flows  int
	Spread time.Duration
	// Crowd is the open Crowd whose flows a Mix sends in. The Mix does not close it.
	Crowd *Generator
}

// Sample is what one stretch of traffic achieved.
type Sample struct {
	Operations int
	Elapsed    time.Duration
}

// Cost returns the nanoseconds per operation.
func (s Sample) Cost() float64 { return float64(s.Elapsed) / float64(s.Operations) }

// Rate returns the operations per second.
func (s Sample) Rate() float64 { return float64(s.Operations) / s.Elapsed.Seconds() }

// Generator is an open flow of one pattern.
type Generator struct {
	path Path
	// step does a few operations and returns how many were completed.
	step func(context.Context) (int, error)
	// listener takes connections, and resolver answers queries. They and flow's sockets may be closed.
	listener, resolver socket
	flow               pair
	// pool and bulk are the lasting connections of a Mix.
	pool   []pair
	bulk   pair
	crowd  crowd
	buffer []byte
}

// Open sets a flow up. It returns once a packet has passed in each direction.
func Open(ctx context.Context, pattern Pattern, path Path) (*Generator, error) {
	g := &Generator{path: path, listener: closed, resolver: closed, flow: closedPair, bulk: closedPair, buffer: make([]byte, bulkBurst)}
	open := g.openStream
	switch pattern {
	case Datagrams:
		open, g.step = g.openDatagrams, g.sendDatagrams
	case Requests:
		g.step = g.request
	case Bulk:
		g.step = g.sendBulk
	case Connections:
		g.step = g.reconnect
	case Crowd:
		open, g.step = g.openCrowd, g.sendCrowd
	case Queries:
		open, g.step = g.openQueries, g.query
	case Pings:
		open, g.step = g.openPings, g.ping
	case Mix:
		open, g.step = g.openMix, g.sendMix
	}
	if err := path.Client.Do(func() error { return open(ctx) }); err != nil {
		g.Close()
		return nil, fmt.Errorf("reach %s from %s: %w", path.Target, path.Client.Name, err)
	}
	return g, nil
}

// Run sends as fast as it can for a little over the given time, which must not be zero.
func (g *Generator) Run(ctx context.Context, duration time.Duration) (sample Sample, err error) {
	err = g.path.Client.Do(func() error {
		for start := time.Now(); sample.Elapsed < duration; sample.Elapsed = time.Since(start) {
			done, err := g.step(ctx)
			if err != nil {
				return err
			}
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			sample.Operations += done
		}
		if sample.Operations == 0 {
			return errTimeout
		}
		return nil
	})
	if err != nil {
		return Sample{}, fmt.Errorf("send to %s from %s: %w", g.path.Target, g.path.Client.Name, err)
	}
	return sample, nil
}

// Close ends the flow.
func (g *Generator) Close() {
	g.flow.close()
	g.bulk.close()
	for i := range g.pool {
		g.pool[i].close()
	}
	g.listener.close()
	g.resolver.close()
	g.crowd.close()
	for g.relay() {
		yield()
	}
}

func (g *Generator) relay() (moved bool) {
	for _, vm := range g.path.Polled {
		moved = vm.Relay() || moved
	}
	return moved
}

// poll relays the taps and repeats call until it stops returning EAGAIN.
func (g *Generator) poll(ctx context.Context, timeout time.Duration, call func() error) error {
	var since time.Time
	for {
		moved := g.relay()
		if err := call(); !errors.Is(err, unix.EAGAIN) {
			return err
		}
		if moved {
			continue
		}
		if since.IsZero() {
			since = time.Now()
		}
		switch waited := time.Since(since); {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case waited > timeout:
			return errTimeout
		case waited > spinLimit:
			time.Sleep(time.Millisecond)
		default:
			// The packet is with ovs-vswitchd or ksoftirqd, which may need this CPU.
			yield()
		}
	}
}

// receive returns the size of the next read from s.
func (g *Generator) receive(ctx context.Context, s socket, timeout time.Duration) (size int, err error) {
	err = g.poll(ctx, timeout, func() (err error) {
		size, err = s.read(g.buffer)
		return err
	})
	return size, err
}
