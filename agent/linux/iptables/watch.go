package iptables

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netns"
	"shunt/agent/linux/nfnetlink"
)

// legacyPoll is how often a Watch looks at legacy tables, which send no events.
const legacyPoll = time.Second

// A Watch tells when the rules of a namespace have changed. It keeps the namespace alive until it is closed.
type Watch struct {
	socket *os.File
	legacy bool
	// layout is that of a legacy filter table when it was last looked at.
	layout legacyInfo
}

// legacyInfo is the kernel's struct ipt_getinfo.
type legacyInfo struct {
	name                [32]byte
	validHooks          uint32
	hookEntry, hookEnds [5]uint32
	entries, size       uint32
}

// usesNftables says where the installed iptables keeps its rules.
var usesNftables = sync.OnceValue(func() bool {
	version, _, _ := netns.Current.Run(context.Background(), "", "iptables-save", "--version") // Save names a failure.
	return strings.Contains(version, "(nf_tables)")
})

// NewWatch begins to watch a namespace.
func NewWatch(ns *netns.Namespace) (*Watch, error) {
	w := &Watch{legacy: !usesNftables()}
	domain, protocol := unix.AF_NETLINK, unix.NETLINK_NETFILTER
	if w.legacy {
		domain, protocol = unix.AF_INET, unix.IPPROTO_RAW
	}
	err := ns.Do(func() error {
		// A socket that does not block costs a waiting goroutine, and no thread.
		fd, err := unix.Socket(domain, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, protocol)
		if err != nil {
			return err
		}
		if w.legacy {
			w.layout = readLegacy(uintptr(fd))
		} else if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: 1 << (unix.NFNLGRP_NFTABLES - 1)}); err != nil {
			return errors.Join(err, unix.Close(fd))
		}
		w.socket = os.NewFile(uintptr(fd), "iptables events")
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("watch the iptables rules: %w", err)
	}
	return w, nil
}

// Close makes Await fail.
func (w *Watch) Close() { _ = w.socket.Close() }

// Await returns when a rule may have changed in a chain whose name begins with prefix. Of legacy tables, it sees any
// change to the size of the IPv4 filter table, and no other.
func (w *Watch) Await(prefix string) error {
	conn, err := w.socket.SyscallConn()
	if err != nil {
		return err
	}
	if !w.legacy {
		return conn.Read(func(fd uintptr) bool { return drainEvents(int(fd), prefix) })
	}
	for before := w.layout; w.layout == before; {
		if err := w.socket.SetReadDeadline(time.Now().Add(legacyPoll)); err != nil {
			return err
		}
		// This socket receives nothing, so the read only waits.
		if err := conn.Read(func(uintptr) bool { return false }); !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
		if err := conn.Control(func(fd uintptr) { w.layout = readLegacy(fd) }); err != nil {
			return err
		}
	}
	return nil
}

// readLegacy returns the zero value if the table cannot be read.
func readLegacy(fd uintptr) legacyInfo {
	const getInfo = 64 // IPT_SO_GET_INFO
	var info legacyInfo
	copy(info.name[:], "filter")
	size := uint32(unsafe.Sizeof(info))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.IPPROTO_IP, getInfo, uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return legacyInfo{}
	}
	return info
}

// drainEvents reports whether one of those that are queued is about such a chain, or some have been lost.
func drainEvents(fd int, prefix string) (changed bool) {
	for buffer := make([]byte, 1<<15); ; {
		n, err := unix.Read(fd, buffer)
		if errors.Is(err, unix.ENOBUFS) {
			changed = true
			continue
		} else if err != nil {
			return changed
		}
		events, err := syscall.ParseNetlinkMessage(buffer[:n])
		changed = changed || err != nil
		for _, event := range events {
			if kind := event.Header.Type & 0xff; (kind == unix.NFT_MSG_NEWRULE || kind == unix.NFT_MSG_DELRULE) && len(event.Data) >= nl.SizeofNfgenmsg {
				chain := nfnetlink.Attributes(event.Data[nl.SizeofNfgenmsg:]).Get(unix.NFTA_RULE_CHAIN)
				changed = changed || strings.HasPrefix(string(chain), prefix)
			}
		}
	}
}
