//go:build e2e

package traffic_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"regexp"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

// Conntrack sees only a few packets of an accelerated connection. These are the ways in which that could kill one, or
// keep a dead one for days.
func TestConntrack(t *testing.T) {
	c := newCloud(t, "", lab.Options{L2Population: true, Lease: longLease, BeforeAgents: shortenTimeouts})
	c.step("an RST arrives after 2 GiB", cloud.lateReset)
	c.step("reset connections do not pile up", cloud.resetsExpire)
	c.step("idle and reused connections resume from either end", cloud.idleConnections)
}

// shortenTimeouts makes an entry that waits for a bypassed ACK die in seconds, unless the agent sees to it.
func shortenTimeouts(cluster *lab.Cluster) error {
	if cluster.Datapath != model.KernelDatapath {
		return nil // The userspace datapath has no such timeouts.
	}
	for _, member := range cluster.Members {
		for _, name := range []string{"unacknowledged", "max_retrans"} {
			if err := member.Sysctl("net/netfilter/nf_conntrack_tcp_timeout_"+name, "12"); err != nil {
				return err
			}
		}
	}
	return nil
}

// idleTime outlasts a lease, the shortened timeouts, and the entry of a connection that is taken to have been reset.
const idleTime = 16 * time.Second

func (c cloud) idleConnections() {
	// The client's last word of the handshake earns its direction a lease. The server's greeting then passes
	// conntrack, and its ACK does not.
	greeted := func(f *flow) *flow {
		before := c.hits()
		c.Must(f.carry(f.server, f.client))
		c.Await(func() error {
			if c.hits() == before {
				return fmt.Errorf("%s: the ACK of the greeting has not taken the fast path", f.name)
			}
			return nil
		})
		return f
	}
	var clientResumes, serverResumes []*flow
	for _, server := range servers {
		clientResumes = append(clientResumes, greeted(c.open("tcp", server)))
		serverResumes = append(serverResumes, greeted(c.open("tcp", server)),
			greeted(c.reused(server, c.closeInOrder)), greeted(c.reused(server, c.reset)))
	}
	time.Sleep(idleTime)
	for _, f := range serverResumes {
		c.Must(f.carry(f.server, f.client))
		c.Must(f.exchange(1))
	}
	for _, f := range clientResumes {
		c.Must(f.exchange(1))
	}
}

// reused returns the third connection on one 5-tuple. The first two were accelerated until end ended them.
func (c cloud) reused(server string, end func(*flow)) *flow {
	from, to := c.endpoint("client", c.FreshPort()), c.endpoint(server, c.FreshPort())
	for range 2 {
		f := c.connect("tcp", from, to)
		c.wantFast(f)
		end(f)
	}
	f := c.connect("tcp", from, to)
	f.name = "reused " + f.name
	return f
}

// closeInOrder has the server close first, so that the client's port is free at once.
func (c cloud) closeInOrder(f *flow) {
	c.Helper()
	c.Must(f.server.Close())
	if _, err := f.client.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		c.Fatalf("%s: the FIN did not arrive: %v", f.name, err)
	}
	c.Must(f.client.Close())
}

func (c cloud) reset(f *flow) {
	c.Helper()
	c.Must(f.client.(*net.TCPConn).SetLinger(0))
	c.Must(f.client.Close())
	if _, err := f.server.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
		c.Fatalf("%s: the RST did not arrive: %v", f.name, err)
	}
	c.Must(f.server.Close())
}

var conntrackTimeout = regexp.MustCompile(`timeout=(\d+)`)

// longLived counts the entries, on all nodes, for connections to a port that would stay for over two minutes.
func (c cloud) longLived(port uint16) (count uint64) {
	c.Helper()
	for _, member := range c.Members {
		for _, entry := range c.conntrack(member, port) {
			if match := conntrackTimeout.FindStringSubmatch(entry); match != nil {
				seconds, err := strconv.Atoi(match[1])
				c.Must(err)
				if seconds > 120 {
					count++
				}
			}
		}
	}
	return count
}

func (c cloud) resetsExpire() {
	port := c.FreshPort()
	var flows []*flow
	var entries uint64
	for _, server := range servers {
		for range 5 {
			f := c.connect("tcp", c.endpoint("client", c.FreshPort()), c.endpoint(server, port))
			c.wantFast(f)
			flows, entries = append(flows, f), entries+f.nodes
		}
	}
	// One that has opened in the fast path reaches conntrack after a second.
	c.AwaitThat("the open connections have their entries", func() error { return labtest.Equal(c.longLived(port), entries) })
	for _, f := range flows {
		c.reset(f)
	}
	c.awaitNoneLongLived(port)
}

func (c cloud) awaitNoneLongLived(port uint16) {
	c.Helper()
	c.Await(func() error {
		if left := c.longLived(port); left > 0 {
			return fmt.Errorf("%d entries of reset connections are here to stay", left)
		}
		return nil
	})
}

// A craftedEnd is one end of a TCP connection that exists only on the wire.
type craftedEnd struct {
	*wire
	identity
	port uint16
	next uint32
	peer *craftedEnd
}

func (e *craftedEnd) transmit(segment layers.TCP, payload string) {
	e.c.Helper()
	segment.SrcPort, segment.DstPort = layers.TCPPort(e.port), layers.TCPPort(e.peer.port)
	segment.Seq, segment.Window = e.next, 65535
	if segment.ACK {
		segment.Ack = e.peer.next
	}
	frame := e.c.ipFrame(e.identity, e.peer.identity, layers.IPProtocolTCP, &segment, gopacket.Payload(payload))
	if segment.SYN {
		// No path has this DSCP, so the connection is conntrack's. One that had opened would take the tests' leaps in its
		// sequence numbers for strays.
		frame = e.c.withDSCP(frame, e.ip, guestDSCP)
	}
	e.wantPassed(frames{fmt.Sprintf("segment %d (SYN %t, RST %t)", e.next, segment.SYN, segment.RST): frame})
	e.next += uint32(len(payload))
	if segment.SYN {
		e.next++
	}
}

func (c cloud) craftedEnd(from, to string) *craftedEnd {
	vm := c.VM(from)
	c.Must(vm.Sysctl("net/ipv4/ip_forward", "0"))
	return &craftedEnd{wire: c.wire(from, to), identity: identity{vm.MAC, c.pairAddress(vm)}, port: c.FreshPort(), next: 1000}
}

func (c cloud) lateReset() {
	for _, name := range servers {
		client, server := c.craftedEnd("client", name), c.craftedEnd(name, "client")
		client.peer, server.peer = server, client
		client.transmit(layers.TCP{SYN: true}, "")
		server.transmit(layers.TCP{SYN: true, ACK: true}, "")
		roundTrip := func() {
			client.transmit(layers.TCP{ACK: true}, "data")
			server.transmit(layers.TCP{ACK: true}, "")
		}
		roundTrip()
		roundTrip()

		const steps, stride = 9, 1 << 28 // 2.25 GiB.
		before := c.hits()
		for range steps {
			client.next += stride
			roundTrip()
		}
		want := uint64(2 * steps)
		if client.from.Node != client.to.Node {
			want *= 2
		}
		if hits := c.hits() - before; hits < want {
			c.Fatalf("%d of %d packets took the fast path, so conntrack has seen some of the 2 GiB", hits, want)
		}
		client.transmit(layers.TCP{RST: true, ACK: true}, "")
		c.awaitNoneLongLived(server.port)
	}
}
