//go:build e2e

package traffic_test

import (
	"context"
	"fmt"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	measureTime = time.Second
	// rateTolerance covers the headers that a limit counts, and a busy machine.
	rateTolerance = 0.15
	// udpOverhead is what Ethernet, IPv4 and UDP add to a datagram.
	udpOverhead = 42
)

// A load is a stream of UDP frames of one size, offered at several times the rate that should arrive.
type load struct {
	from, to string
	size     int
	// rate is in frames a second.
	rate float64
	// surplus is how many times the rate is offered.
	surplus float64
}

func bandwidthLoad(from, to string, kbps float64) load { return load{from, to, 1250, kbps / 10, 4} }

func (l load) describe(rate float64) string {
	return fmt.Sprintf("%.0f packets/s (%.0f kbit/s)", rate, rate*float64(l.size)*8/1000)
}

// A stream is a load under way.
type stream struct {
	load
	sent, received atomic.Int64
}

func (s *stream) send(ctx context.Context, socket syscall.RawConn) {
	payload := make([]byte, s.size-udpOverhead)
	const longestPause = 50 * time.Millisecond // What a stall has held back beyond this is not made up for.
	last, owed := time.Now(), 0.0
	for pace := time.Tick(2 * time.Millisecond); ctx.Err() == nil; <-pace {
		owed += s.surplus * s.rate * min(time.Since(last), longestPause).Seconds()
		for last = time.Now(); owed >= 1; owed-- {
			// A full queue on the way refuses the datagram, which is offered all the same.
			_ = socket.Control(func(fd uintptr) { _, _ = syscall.Write(int(fd), payload) })
			s.sent.Add(1)
		}
	}
}

func (s *stream) receive(socket net.Conn) {
	for buffer := make([]byte, s.size); ; s.received.Add(1) {
		if _, err := socket.Read(buffer); err != nil {
			return
		}
	}
}

// startStream offers a load on a flow until ctx ends.
func (c cloud) startStream(ctx context.Context, senders *sync.WaitGroup, l load, f *flow) *stream {
	c.Helper()
	socket, err := f.client.(*net.UDPConn).SyscallConn()
	c.Must(err)
	s := &stream{load: l}
	go s.receive(f.server)
	senders.Go(func() { s.send(ctx, socket) })
	return s
}

// measure offers the loads together until, in one period, judge accepts the rates of all. Earlier periods use up
// bursts and fill queues, or fall on a moment when the machine cannot keep up.
func (c cloud) measure(loads []load, judge func(l load, offered, arrived float64) bool) {
	c.Helper()
	ctx, stop := context.WithCancel(c.Deadline())
	var senders sync.WaitGroup
	defer senders.Wait()
	defer stop()
	streams := make([]*stream, len(loads))
	for i, l := range loads {
		streams[i] = c.startStream(ctx, &senders, l, c.connect("udp", c.endpoint(l.from, c.FreshPort()), c.endpoint(l.to, c.FreshPort())))
	}
	var report string
	c.Await(func() error {
		start := time.Now()
		for i := range streams {
			streams[i].sent.Store(0)
			streams[i].received.Store(0)
		}
		time.Sleep(measureTime)
		accepted, seconds := true, time.Since(start).Seconds()
		report = ""
		for i := range streams {
			s := streams[i]
			offered, arrived := float64(s.sent.Load())/seconds, float64(s.received.Load())/seconds
			accepted = accepted && judge(s.load, offered, arrived)
			report += fmt.Sprintf("\n%s to %s: %s offered, %s arrived", s.from, s.to, s.describe(offered), s.describe(arrived))
		}
		if !accepted {
			return fmt.Errorf("the rates are wrong:%s", report)
		}
		return nil
	})
	c.Log(report)
}

// wantUnlimited shows that the path can carry well over the load's rate, for longer than a burst would last.
func (c cloud) wantUnlimited(l load) {
	c.Helper()
	periods := 0
	c.measure([]load{l}, func(l load, _, arrived float64) bool {
		if periods++; arrived < 1.5*l.rate {
			periods = 0
		}
		return periods == 2
	})
}

// wantRates checks that each load arrives at its rate while much more is offered.
func (c cloud) wantRates(loads ...load) {
	c.Helper()
	c.measure(loads, func(l load, offered, arrived float64) bool {
		return offered > 1.5*l.rate && math.Abs(arrived/l.rate-1) < rateTolerance
	})
}
