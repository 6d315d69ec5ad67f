//go:build e2e

package traffic_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"shunt/agent/model"
	"shunt/lab"
	"shunt/lab/labtest"
)

const (
	transferTime = 10 * time.Second
	// maxTransfer bounds a transfer on a fast machine.
	maxTransfer = 64 << 30
	// patternSize is a prime, so that a segment in the wrong place cannot hold the right bytes.
	patternSize = 1_000_003
)

// ignoreStalls keeps a sender from taking a busy machine for a lossy network. It still repeats what is lost or
// overtaken.
func (c cloud) ignoreStalls(vm *lab.VM) {
	c.Must(vm.Sysctl("net/ipv4/tcp_early_retrans", "0"))
	for _, address := range vm.Addresses {
		// The metric is that of the route which came with the address.
		metric := map[model.Family]string{model.IPv4: "0", model.IPv6: "256"}[model.FamilyOf(address.Addr())]
		c.Command(vm.Namespace, "ip", "route", "replace", address.Masked().String(), "dev", lab.GuestNIC, "metric", metric, "rto_min", "5s")
	}
}

// bulkTransfer is given a VM at which the data must pass in packets larger than its MTU.
func (c cloud) bulkTransfer(f *flow, unsegmentedAt string) {
	counters := func() *netlink.LinkStatistics {
		return labtest.Value(c.VM(unsegmentedAt).Link(lab.GuestNIC))(c).Attrs().Statistics
	}
	before := counters()
	hitsBefore, missesBefore, err := c.Counters(c.Deadline())
	c.Must(err)
	size, err := transfer(f)
	c.Must(err)
	hits, misses, err := c.Counters(c.Deadline())
	c.Must(err)
	hits, misses = hits-hitsBefore, misses-missesBefore
	repeated := c.tcpInfo(f.client).Total_retrans
	c.Logf("%d MiB, %d hits, %d misses, %d retransmissions", size>>20, hits, misses, repeated)

	if hits*100 <= (hits+misses)*99 {
		c.Errorf("only %d of %d packets hit; node1 has %+v", hits, hits+misses, c.lastStatus())
	}
	// The userspace datapath has no segmentation offload, and its packet sockets overflow under load.
	if c.Datapath == model.KernelDatapath {
		if repeated != 0 {
			c.Errorf("%d segments were sent again", repeated)
		}
		after, mtu := counters(), labtest.Value(c.VM(unsegmentedAt).Link(lab.GuestNIC))(c).Attrs().MTU
		received := (after.RxBytes - before.RxBytes) / (after.RxPackets - before.RxPackets)
		sent := (after.TxBytes - before.TxBytes) / (after.TxPackets - before.TxPackets)
		if max(received, sent) <= uint64(mtu) {
			c.Errorf("%s has received packets of %d bytes and sent ones of %d, so segmentation offload was not in use", unsegmentedAt, received, sent)
		}
	}
}

// transfer sends a pattern from client to server for transferTime, and checks every byte.
func transfer(f *flow) (size int, err error) {
	pattern := make([]byte, patternSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(pattern)
	end := time.Now().Add(transferTime)
	if err := errors.Join(f.client.SetDeadline(end.Add(labtest.Patience)), f.server.SetDeadline(end.Add(labtest.Patience))); err != nil {
		return 0, err
	}
	var sender errgroup.Group
	sent := 0
	sender.Go(func() error {
		for ; time.Now().Before(end) && sent < maxTransfer; sent += len(pattern) {
			if _, err := f.client.Write(pattern); err != nil {
				return err
			}
		}
		return f.client.(*net.TCPConn).CloseWrite()
	})
	for got := make([]byte, len(pattern)); ; size += len(pattern) {
		if _, err := io.ReadFull(f.server, got); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return size, fmt.Errorf("after %d bytes: %w", size, err)
		}
		if !bytes.Equal(got, pattern) {
			return size, fmt.Errorf("the data after byte %d is damaged", size)
		}
	}
	if err := sender.Wait(); err != nil || sent != size {
		return size, errors.Join(err, fmt.Errorf("%d of %d bytes arrived", size, sent))
	}
	return size, nil
}

func (c cloud) tcpInfo(conn net.Conn) (info *unix.TCPInfo) {
	c.Helper()
	raw, err := conn.(*net.TCPConn).SyscallConn()
	c.Must(err)
	c.Must(raw.Control(func(fd uintptr) { info, err = unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO) }))
	c.Must(err)
	return info
}

func (c cloud) bulkTransfers() {
	c.ignoreStalls(c.VM("client"))
	for _, server := range servers {
		c.step(server, func(c cloud) { c.bulkTransfer(c.open("tcp", server), server) })
	}
}
