//go:build e2e

package traffic_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"regexp"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"shunt/agent/admin"
	"shunt/lab"
	"shunt/lab/labtest"
)

// A lane is one direction of a UDP flow. Its datagrams carry the number of the round in which they were sent.
type lane struct {
	name     string
	from, to syscall.RawConn
	// nodes is how many nodes each datagram crosses.
	nodes uint64
	// latest is the highest round that has arrived.
	arrived, latest atomic.Uint64
}

func (c cloud) raw(socket any) syscall.RawConn {
	c.Helper()
	raw, err := socket.(syscall.Conn).SyscallConn()
	c.Must(err)
	return raw
}

func (c cloud) lane(from, to net.Conn, nodes uint64) *lane {
	c.Helper()
	return &lane{name: fmt.Sprint(from.LocalAddr(), " to ", to.LocalAddr()), from: c.raw(from), to: c.raw(to), nodes: nodes}
}

func (c cloud) bothWays(flows ...*flow) (lanes []*lane) {
	c.Helper()
	for _, f := range flows {
		lanes = append(lanes, c.lane(f.client, f.server, f.nodes), c.lane(f.server, f.client, f.nodes))
	}
	return lanes
}

// offer never blocks. A full queue or a lost neighbour refuses the packet, which is offered all the same.
func offer(socket syscall.RawConn, packet []byte) {
	_ = socket.Control(func(fd uintptr) { _, _ = syscall.Write(int(fd), packet) })
}

// drain reads what has arrived.
func (l *lane) drain() {
	var datagram [8]byte
	_ = l.to.Control(func(fd uintptr) {
		for {
			if _, err := syscall.Read(int(fd), datagram[:]); err != nil {
				return
			}
			l.arrived.Add(1)
			l.latest.Store(max(l.latest.Load(), binary.BigEndian.Uint64(datagram[:])))
		}
	})
}

// An upcaller sends each frame to another unknown MAC, so that OVS has no cached flow for any of them.
type upcaller struct {
	socket syscall.RawConn
	frame  []byte
}

func (c cloud) upcallers(vms ...string) (all []upcaller) {
	c.Helper()
	for _, name := range vms {
		vm := c.VM(name)
		socket, err := vm.ListenFrames(lab.GuestNIC)
		c.Must(err)
		c.Cleanup(func() { socket.Close() })
		nobody := identity{ip: vm.Addresses[0].Masked().Addr()}
		nobody.mac[0] = 2
		all = append(all, upcaller{c.raw(socket), c.udpFrame(identity4(vm), nobody, 7, 7)})
	}
	return all
}

// A torrent sends on all its lanes and upcallers in turn, as fast as one processor can.
type torrent struct {
	c     cloud
	lanes []*lane
	// round is the one that is being sent.
	round     atomic.Uint64
	upcallers atomic.Pointer[[]upcaller]
	stop      func()
}

func (c cloud) torrent(lanes []*lane) *torrent {
	ctx, cancel := context.WithTimeout(c.Context(), 3*labtest.Patience)
	var sender sync.WaitGroup
	t := &torrent{c: c, lanes: lanes, stop: func() { cancel(); sender.Wait() }}
	t.upcallers.Store(new([]upcaller))
	c.Cleanup(t.stop)
	sender.Go(func() {
		for number := make([]byte, 8); ctx.Err() == nil; {
			binary.BigEndian.PutUint64(number, t.round.Add(1))
			for _, l := range lanes {
				offer(l.from, number)
				l.drain()
			}
			for _, u := range *t.upcallers.Load() {
				copy(u.frame[1:6], number[3:])
				offer(u.socket, u.frame)
			}
		}
	})
	return t
}

// awaitFast waits for a stretch in which every lane delivers, and nearly all that arrives has hit on every node.
func (t *torrent) awaitFast() {
	t.c.Helper()
	const stretch = 500
	t.c.Await(func() error {
		before := t.c.hits()
		for _, l := range t.lanes {
			l.arrived.Store(0)
		}
		t.awaitRound(t.round.Load() + stretch)
		var packets uint64
		for _, l := range t.lanes {
			if l.arrived.Load() < stretch/2 {
				return fmt.Errorf("%s: %d datagrams have arrived in %d rounds", l.name, l.arrived.Load(), stretch)
			}
			packets += l.arrived.Load() * l.nodes
		}
		if hits := t.c.hits() - before; hits < packets*9/10 {
			return fmt.Errorf("%d hits for %d packets; node1 has %+v", hits, packets, t.c.lastStatus())
		}
		return nil
	})
}

func (t *torrent) awaitRound(round uint64) {
	t.c.Helper()
	t.c.Await(func() error {
		if now := t.round.Load(); now < round {
			return fmt.Errorf("the torrent is at round %d, short of %d", now, round)
		}
		return nil
	})
}

var missedLookups = regexp.MustCompile(`missed:(\d+)`)

func (c cloud) upcalls(member *lab.Member) int {
	c.Helper()
	report := c.Command(member.Namespace, "ovs-appctl", "dpctl/show")
	match := missedLookups.FindStringSubmatch(report)
	if match == nil {
		c.Fatalf("OVS counts no missed look-ups:\n%s", report)
	}
	count, err := strconv.Atoi(match[1])
	c.Must(err)
	return count
}

// floodFrom has VMs flood OVS on every node with upcalls, and shows that the lanes stay fast. It lets them become so
// first: the kernel datapath has one queue of upcalls for all ports, and may then have no room for a new flow.
func (t *torrent) floodFrom(vms ...string) {
	c := t.c
	c.Helper()
	t.awaitFast()
	t.upcallers.Store(new(c.upcallers(vms...)))
	for _, member := range c.Members {
		before := c.upcalls(member)
		c.Await(func() error {
			if count := c.upcalls(member) - before; count < 2000 {
				return fmt.Errorf("%s has had only %d upcalls", member.Name, count)
			}
			return nil
		})
	}
	t.awaitFast()
}

// A reporter asks one agent how far it has followed its source.
type reporter func(context.Context) (admin.Sync, error)

func (c cloud) switchReporters() (all []reporter) {
	for _, member := range c.Members {
		all = append(all, func(ctx context.Context) (admin.Sync, error) {
			status, err := member.SwitchStatus(ctx)
			return status.Sync, err
		})
	}
	return all
}

// wantCut checks that nothing arrives that was sent after the agents had reported change, a new topology, as applied.
// It asks them far more often than the lab does, so as to leave them no time to catch up with their word.
func (t *torrent) wantCut(agents []reporter, change func()) {
	c := t.c
	c.Helper()
	ctx := c.Deadline()
	var group errgroup.Group
	reportedIn := make([]uint64, len(agents))
	for i, ask := range agents {
		before, err := ask(ctx)
		c.Must(err)
		group.Go(func() error {
			for poll := time.Tick(2 * time.Millisecond); ctx.Err() == nil; <-poll {
				if now, err := ask(ctx); err != nil || now.InSync && now.Revision > before.Revision {
					reportedIn[i] = t.round.Load()
					return err
				}
			}
			return errors.New("an agent has not reported the change")
		})
	}
	change()
	c.Must(group.Wait())
	var reported uint64
	for _, round := range reportedIn {
		reported = max(reported, round)
	}
	t.awaitRound(reported + 2000)
	t.stop()
	for _, member := range c.Members {
		// The answer shows that OVS has had time for its queues. A purge of its cache can crash a busy OVS 3.1.
		c.Command(member.Namespace, "ovs-appctl", "revalidator/wait")
	}
	for _, l := range t.lanes {
		if l.drain(); l.latest.Load() > reported {
			c.Errorf("%s: round %d arrived, but the change was reported in round %d", l.name, l.latest.Load(), reported)
		}
	}
}
