package conntrack

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// arrivalsBuffer has room for some thousands of entries.
const arrivalsBuffer = 8 << 20

// ErrTooManyArrivals says that the kernel has made entries faster than it could tell of them.
var ErrTooManyArrivals = errors.New("conntrack has not told of all new connections")

// Arrivals follows the entries that packets make. Unlike a dump, it costs nothing for those that are there already.
type Arrivals struct {
	socket *nl.NetlinkSocket
	ended  chan error
}

// FollowArrivals shows see each new entry of the calling thread's namespace, on a goroutine of its own, until Close.
func FollowArrivals(see func(Entry)) (*Arrivals, error) {
	socket, err := nl.Subscribe(unix.NETLINK_NETFILTER, unix.NFNLGRP_CONNTRACK_NEW)
	if err != nil {
		return nil, fmt.Errorf("follow new connections: %w", err)
	}
	if events, readErr := readNumber("events"); readErr == nil && events == 0 {
		err = errors.New("nf_conntrack_events is 0")
	} else {
		err = socket.SetReceiveBufferSize(arrivalsBuffer, true)
	}
	if err != nil {
		socket.Close()
		return nil, fmt.Errorf("follow new connections: %w", err)
	}
	a := &Arrivals{socket, make(chan error, 1)}
	go func() { a.ended <- a.follow(see) }()
	return a, nil
}

func (a *Arrivals) follow(see func(Entry)) (overrun error) {
	for {
		messages, _, err := a.socket.Receive()
		if errors.Is(err, unix.ENOBUFS) {
			overrun = ErrTooManyArrivals
		} else if err != nil {
			return overrun
		}
		for _, message := range messages {
			// An entry that a program has written, as at a hand-over, comes with that program's number.
			if message.Header.Pid == 0 && len(message.Data) >= nl.SizeofNfgenmsg {
				see(decodeEntry(message.Data[0], message.Data[nl.SizeofNfgenmsg:]))
			}
		}
	}
}

// Close returns after the last call of see. Its only error is ErrTooManyArrivals.
func (a *Arrivals) Close() error {
	a.socket.Close()
	return <-a.ended
}
