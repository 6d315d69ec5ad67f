package apply

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netdev"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

// A watch follows an HA router's state by the address that only its primary has.
type watch struct {
	ns      *netns.Namespace
	address netip.Addr
	// events has a message for each IPv4 address that comes or goes. Closing it ends the watch.
	events *os.File
	done   chan struct{}
}

func hasAddress(ns *netns.Namespace, address netip.Addr) (bool, error) {
	all, err := netdev.Consistent(func() ([]netlink.Addr, error) { return ns.AddrList(nil, netlink.FAMILY_V4) })
	if err != nil {
		return false, fmt.Errorf("list addresses: %w", err)
	}
	return slices.ContainsFunc(all, func(a netlink.Addr) bool { return netdev.Addr(a.IP) == address }), nil
}

// startWatching leaves a watch that is still on the right namespace and address. A new one lasts until ctx ends.
func (p *pass) startWatching(ctx context.Context) error {
	address := p.plan.VRRP.Address
	if w := p.watch; w != nil && w.address == address && w.ns.Is(p.NS) {
		return nil
	}
	p.stopWatching()
	ns, err := netns.Open(p.plan.Name)
	if err != nil {
		return err
	}
	w := &watch{ns: ns, address: address, done: make(chan struct{})}
	if err := ns.Do(w.subscribe); err != nil {
		ns.Close()
		return fmt.Errorf("watch the HA state: %w", err)
	}
	p.watch = w
	node, id := p.node, p.id
	node.background.Go(func() {
		defer close(w.done)
		defer ns.Close()
		defer context.AfterFunc(ctx, func() { _ = w.events.Close() })()
		w.run(node, id)
	})
	return nil
}

func (r *Router) stopWatching() {
	if r.watch == nil {
		return
	}
	_ = r.watch.events.Close()
	<-r.watch.done
	r.watch = nil
	r.node.onHAState(r.id, model.HANone)
}

func (w *watch) subscribe() error {
	// A socket that does not block costs a waiting goroutine, and no thread.
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_IPV4_IFADDR}); err != nil {
		return errors.Join(err, unix.Close(fd))
	}
	w.events = os.NewFile(uintptr(fd), "address events")
	return nil
}

// run reads the state anew after each burst of events, so it does not matter if the kernel has dropped some.
func (w *watch) run(node *Node, id model.RouterID) {
	for last := model.HANone; ; {
		var retry time.Time
		primary, err := hasAddress(w.ns, w.address)
		state := model.HABackup
		if primary {
			state = model.HAPrimary
		}
		if err != nil {
			node.log.Warn("cannot read the HA state; trying again", "router", id, "error", err)
			retry = time.Now().Add(time.Second)
		} else if state != last {
			last = state
			node.onHAState(id, state)
		}
		if err := w.awaitEvents(retry); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return
		}
	}
}

// awaitEvents waits for an event, and discards it with all that are queued behind it.
func (w *watch) awaitEvents(deadline time.Time) error {
	conn, err := w.events.SyscallConn()
	if err = errors.Join(err, w.events.SetReadDeadline(deadline)); err != nil {
		return err
	}
	return conn.Read(func(fd uintptr) (heard bool) {
		var discard [1]byte
		for {
			if _, err := unix.Read(int(fd), discard[:]); err != nil && !errors.Is(err, unix.ENOBUFS) {
				return heard
			}
			heard = true
		}
	})
}
