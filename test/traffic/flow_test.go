//go:build e2e

package traffic_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

// A flow is a TCP connection, or a pair of connected UDP sockets, with both of its ends in the test's hands.
type flow struct {
	name           string
	client, server net.Conn
	// nodes is how many nodes each packet crosses.
	nodes    uint64
	messages atomic.Int64
}

// An endpoint is a socket's place.
type endpoint struct {
	vm   *lab.VM
	addr netip.AddrPort
}

func (c cloud) endpoint(vm string, port uint16) endpoint {
	return endpoint{c.VM(vm), netip.AddrPortFrom(c.VM(vm).IPv4(), port)}
}

// open connects the client to a server over IPv4. Nothing has been sent but the handshake.
func (c cloud) open(network, server string) *flow {
	c.Helper()
	return c.connect(network, c.endpoint("client", c.FreshPort()), c.endpoint(server, c.FreshPort()))
}

// openAll opens TCP and UDP from the client to each server.
func (c cloud) openAll() (flows []*flow) {
	c.Helper()
	for _, server := range servers {
		flows = append(flows, c.open("tcp", server), c.open("udp", server))
	}
	return flows
}

// open6 is open over IPv6.
func (c cloud) open6(network, server string) *flow {
	c.Helper()
	at := func(vm string) endpoint {
		return endpoint{c.VM(vm), netip.AddrPortFrom(c.VM(vm).IPv6(), c.FreshPort())}
	}
	return c.connect(network, at("client"), at(server))
}

// openAll6 is openAll over IPv6.
func (c cloud) openAll6() (flows []*flow) {
	c.Helper()
	for _, server := range servers {
		flows = append(flows, c.open6("tcp", server), c.open6("udp", server))
	}
	return flows
}

func (c cloud) connect(network string, client, server endpoint) *flow {
	c.Helper()
	f := &flow{name: fmt.Sprintf("%s from %s to %s", network, client.vm.Port, server.vm.Port), nodes: 1}
	if client.vm.Node != server.vm.Node {
		f.nodes = 2
	}
	if network == "udp" {
		f.client, f.server = c.dial(network, client, server), c.dial(network, server, client)
		return f
	}
	var listener net.Listener
	c.Must(server.vm.Do(func() (err error) {
		config := net.ListenConfig{KeepAlive: -1}
		config.SetMultipathTCP(false)
		listener, err = config.Listen(c.Context(), network, server.addr.String())
		return err
	}))
	defer listener.Close()
	f.client = c.dial(network, client, server)
	c.Must(listener.(*net.TCPListener).SetDeadline(time.Now().Add(labtest.Patience)))
	var err error
	f.server, err = listener.Accept()
	c.Must(err)
	c.Cleanup(func() { f.server.Close() })
	return f
}

// dial turns keep-alives off, because they would refresh the conntrack entries of idle connections.
func (c cloud) dial(network string, from, to endpoint) (conn net.Conn) {
	c.Helper()
	dialer := &net.Dialer{KeepAlive: -1, LocalAddr: net.TCPAddrFromAddrPort(from.addr)}
	if network == "udp" {
		dialer.LocalAddr = net.UDPAddrFromAddrPort(from.addr)
	}
	ctx := c.Deadline()
	var err error
	c.Await(func() error {
		// A socket that was just closed holds its port until its last segment is acknowledged.
		if conn, err = from.vm.DialWith(ctx, dialer, network, to.addr.String()); errors.Is(err, syscall.EADDRINUSE) {
			return err
		}
		return nil
	})
	c.Must(err)
	c.Cleanup(func() { conn.Close() })
	return conn
}

// send writes a message that no other flow, and no other moment of this one, would.
func (f *flow) send(from net.Conn) ([]byte, error) {
	message := fmt.Appendf(nil, "%-60s%8d", f.name, f.messages.Add(1))
	_, err := from.Write(message)
	return message, err
}

func (f *flow) receive(at net.Conn, want []byte) error {
	got := make([]byte, len(want))
	if err := at.SetReadDeadline(time.Now().Add(labtest.Patience)); err != nil {
		return err
	}
	if _, err := io.ReadFull(at, got); err != nil {
		return fmt.Errorf("%q was lost: %w", want, err)
	}
	if !bytes.Equal(got, want) {
		return fmt.Errorf("got %q instead of %q", got, want)
	}
	return nil
}

// carry sends one message and waits for it. Over UDP it therefore fails if any packet is lost or doubled.
func (f *flow) carry(from, to net.Conn) error {
	message, err := f.send(from)
	if err != nil {
		return fmt.Errorf("%s: %w", f.name, err)
	}
	return f.receive(to, message)
}

// exchange makes a number of round trips.
func (f *flow) exchange(rounds int) error {
	for range rounds {
		if err := f.carry(f.client, f.server); err != nil {
			return err
		}
		if err := f.carry(f.server, f.client); err != nil {
			return err
		}
	}
	return nil
}

// pending returns what has arrived on conn and has not been read.
func (c cloud) pending(conn net.Conn) []byte {
	c.Helper()
	raw, err := conn.(syscall.Conn).SyscallConn()
	c.Must(err)
	buffer, size := make([]byte, 1024), 0
	c.Must(raw.Control(func(fd uintptr) { size, _, err = syscall.Recvfrom(int(fd), buffer, syscall.MSG_PEEK) }))
	if errors.Is(err, syscall.EAGAIN) {
		return nil
	}
	c.Must(err)
	return buffer[:size]
}

var hitCounter = regexp.MustCompile(`"hits": *(\d+)`)

// hits sums the nodes' counters. Where the agent is dead it reads the pinned map.
func (c cloud) hits() (sum uint64) {
	c.Helper()
	for _, member := range c.Members {
		if member.L2.Process != nil {
			sum += c.Status(member).FastPath.Hits
			continue
		}
		perCPU := hitCounter.FindAllStringSubmatch(c.dumpMap(member, "counters"), -1)
		if len(perCPU) == 0 {
			c.Fatal("bpftool shows no hit counter")
		}
		for _, match := range perCPU {
			hits, err := strconv.ParseUint(match[1], 10, 64)
			c.Must(err)
			sum += hits
		}
	}
	return sum
}

func (c cloud) dumpMap(member *lab.Member, name string) string {
	c.Helper()
	return c.Command(member.Namespace, "bpftool", "map", "dump", "pinned", model.DefaultPinPath+"/"+name)
}

// batch is the number of round trips by which a flow's path is judged.
const batch = 50

// wantFast waits until each flow, on its own, hits in both directions on every node. Renewals may miss.
func (c cloud) wantFast(flows ...*flow) {
	c.Helper()
	for _, f := range flows {
		c.Await(func() error {
			before := c.hits()
			c.Must(f.exchange(batch))
			if hits, packets := c.hits()-before, 2*batch*f.nodes; hits < packets*9/10 {
				return fmt.Errorf("%s: %d hits for %d packets; node1 has %+v", f.name, hits, packets, c.lastStatus())
			}
			return nil
		})
	}
}

// lastStatus helps to explain a failure.
func (c cloud) lastStatus() any {
	status, err := c.Members[0].SwitchStatus(c.Context())
	if err != nil {
		return err
	}
	return status.FastPath
}

// wantSlow checks that the flows work, and that none of their packets hits.
func (c cloud) wantSlow(flows ...*flow) {
	c.Helper()
	before := c.hits()
	for _, f := range flows {
		c.Must(f.exchange(batch))
	}
	if hits := c.hits() - before; hits != 0 {
		c.Fatalf("%d packets took the fast path", hits)
	}
}

// during keeps the flows busy from before action until after it, and fails if one of them notices.
func (c cloud) during(flows []*flow, action func()) {
	c.Helper()
	ctx, stop := context.WithTimeout(c.Context(), 3*labtest.Patience)
	defer stop()
	var group errgroup.Group
	for _, f := range flows {
		c.Must(f.exchange(1))
		group.Go(func() error {
			// The pace leaves the agents some CPU under emulation.
			for pace := time.Tick(5 * time.Millisecond); ctx.Err() == nil; <-pace {
				if err := f.exchange(1); err != nil {
					return err
				}
			}
			return f.exchange(5)
		})
	}
	action()
	stop()
	c.Must(group.Wait())
}

// barrier returns when packets that were sent between two VMs before it have had every chance to arrive: several
// round trips have passed in each direction since.
func (c cloud) barrier(a, b *lab.VM) {
	c.Helper()
	f := c.connect("udp", c.endpoint(string(a.Port), 7), c.endpoint(string(b.Port), 7))
	defer f.client.Close()
	defer f.server.Close()
	c.Must(f.exchange(5))
}

// opened sums the nodes' counts of connections that have opened in the fast path.
func (c cloud) opened() (sum uint64) {
	c.Helper()
	for _, member := range c.Members {
		sum += c.Status(member).FastPath.Opening.Opened
	}
	return sum
}
