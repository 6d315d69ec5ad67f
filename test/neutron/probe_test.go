//go:build e2e

package neutron

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"shunt/lab"
	"shunt/lab/labtest"
)

const (
	probePort = 7000
	// silence is how long a probe waits before it takes itself for dropped.
	silence = 2 * time.Second
)

func probeAddress(ip netip.Addr) netip.AddrPort { return netip.AddrPortFrom(ip, probePort) }

// serve answers TCP on probePort. UDP is left to sinks.
func (s site) serve(ns *lab.Namespace, name string) {
	s.Helper()
	s.Serve(ns, name, probePort, "tcp")
}

func (s site) dial(from *lab.Namespace, to netip.AddrPort) (*labtest.Probe, error) {
	return s.Probe(from, "tcp", to.String(), silence)
}

// reach waits until an address leads to the named server, which must see the connection come from source.
func (s site) reach(from *lab.Namespace, to netip.AddrPort, server string, source netip.Addr) (c *labtest.Probe) {
	s.Helper()
	s.AwaitThat(fmt.Sprintf("%s reaches %s", from.Name, to), func() (err error) {
		if c, err = s.dial(from, to); err != nil {
			return err
		}
		return errors.Join(labtest.Equal(c.Server, fmt.Sprint(server, ":", probePort)), labtest.Equal(c.Source.Addr(), source))
	})
	return c
}

func (s site) talk(from, to *vm) *labtest.Probe {
	s.Helper()
	return s.reach(from.Namespace, probeAddress(to.ip), to.id, from.ip)
}

// awaitCut waits until an open connection has stopped, and then expects that no new one gets through.
func (s site) awaitCut(from *lab.Namespace, c *labtest.Probe) {
	s.Helper()
	s.AwaitThat("the connection is cut", func() error {
		if c.ExchangeWithin(silence) == nil {
			return errors.New("it still carries traffic")
		}
		return nil
	})
	s.expectBlocked(from, netip.MustParseAddrPort(c.RemoteAddr().String()))
}

func (s site) expectBlocked(from *lab.Namespace, to netip.AddrPort) {
	s.Helper()
	if _, err := s.dial(from, to); err == nil {
		s.Fatalf("%s reaches %s", from.Name, to)
	}
}

// sink counts the datagrams that reach probePort in a namespace and answers each.
type sink struct{ early, late atomic.Int64 }

// A flow's datagrams are marked as one or the other, so that a test can tell when they were sent.
const early, late = "e", "l"

func (s site) addSink(ns *lab.Namespace) *sink {
	s.Helper()
	conn := labtest.Value(ns.ListenPacket("udp4", fmt.Sprint(":", probePort)))(s)
	s.Cleanup(func() { conn.Close() })
	k := new(sink)
	go func() {
		buffer := make([]byte, 1)
		for {
			_, from, err := conn.ReadFrom(buffer)
			if err != nil {
				return
			}
			if string(buffer) == late {
				k.late.Add(1)
			} else {
				k.early.Add(1)
			}
			_, _ = conn.WriteTo(buffer, from) // The sender notices a lost answer.
		}
	}()
	return k
}

// flow is one UDP 5-tuple towards a sink. Unlike TCP it hides no loss.
type flow struct{ net.Conn }

func (s site) openFlow(from *lab.Namespace, to netip.Addr) flow {
	s.Helper()
	f := flow{labtest.Value(from.Dial(s.Context(), "udp4", probeAddress(to).String()))(s)}
	s.Cleanup(func() { f.Close() })
	s.AwaitThat("the flow is answered", func() error { return f.send(silence) })
	return f
}

// send waits for the answer.
func (f flow) send(limit time.Duration) error {
	if err := f.SetDeadline(time.Now().Add(limit)); err != nil {
		return err
	}
	if _, err := f.Write([]byte(early)); err != nil {
		return err
	}
	_, err := f.Read(make([]byte, 1))
	return err
}

func (f flow) Exchange() error { return f.send(patience / 4) }

// withoutLoss keeps a datagram of each flow under way while disturb runs, and fails if one is not answered.
func (s site) withoutLoss(disturb func(), flows ...flow) {
	s.Helper()
	var sent int
	var lost error
	stop := s.Background(func(ctx context.Context) {
		pace := time.NewTicker(2 * time.Millisecond)
		defer pace.Stop()
		for ; ctx.Err() == nil && lost == nil; <-pace.C {
			lost = flows[sent%len(flows)].Exchange()
			sent++
		}
	})
	disturb()
	stop()
	if lost != nil || sent < len(flows) {
		s.Fatalf("datagram %d was lost: %v", sent, lost)
	}
}

// keepSending sends on a flow, answered or not, until the returned function is called.
func (s site) keepSending(f flow) (stop func()) {
	s.Must(f.SetDeadline(time.Time{}))
	return s.Background(func(ctx context.Context) {
		pace := time.NewTicker(2 * time.Millisecond)
		defer pace.Stop()
		for ; ctx.Err() == nil; <-pace.C {
			_, _ = f.Write([]byte(early)) // It fails only on an ICMP error, which a change of route may cause.
		}
	})
}
