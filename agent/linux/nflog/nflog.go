// Package nflog receives the packets that iptables rules log with the target NFLOG.
package nflog

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netns"
	"shunt/agent/linux/nfnetlink"
)

// These are from linux/netfilter/nfnetlink_log.h.
const (
	messagePacket, messageConfig                                 = 0, 1
	configCommand, configMode, configTimeout                     = 1, 2, 4
	commandBind, copyPacket                                      = 1, 2
	packetHeader, packetPayload, packetPrefix, packetLinkHeaders = 1, 9, 10, 16
)

const (
	// snapLength has room for the headers of IP and TCP with all their options.
	snapLength = 192
	// delay is how many hundredths of a second the kernel may hold a packet back, to send several at once.
	delay = 2
	// batchSize is the most that the kernel sends at once.
	batchSize = 8192
)

// Packet is the start of a packet that a rule has logged.
type Packet struct {
	// Prefix is the rule's --nflog-prefix.
	Prefix string
	// Frame begins with the Ethernet header that the packet came in with. Its MACs are zero if the kernel gave none.
	Frame []byte
}

// A Reader holds one group of a namespace. It keeps the namespace alive until it is closed.
type Reader struct{ socket *os.File }

// Listen fails if another socket holds the group.
func Listen(ns *netns.Namespace, group uint16) (*Reader, error) {
	var r Reader
	err := ns.Do(func() error {
		// A socket that does not block costs a waiting goroutine, and no thread.
		fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_NETFILTER)
		if err != nil {
			return err
		}
		if err := bind(fd, group); err != nil {
			return errors.Join(err, unix.Close(fd))
		}
		r.socket = os.NewFile(uintptr(fd), "logged packets")
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("listen to NFLOG group %d: %w", group, err)
	}
	return &r, nil
}

func bind(fd int, group uint16) error {
	order := binary.BigEndian
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_ULOG<<8|messageConfig, unix.NLM_F_ACK)
	request.AddData(&nl.Nfgenmsg{Version: nl.NFNETLINK_V0, ResId: binary.NativeEndian.Uint16(order.AppendUint16(nil, group))})
	request.AddData(nl.NewRtAttr(configCommand, []byte{commandBind}))
	request.AddData(nl.NewRtAttr(configMode, append(order.AppendUint32(nil, snapLength), copyPacket, 0)))
	request.AddData(nl.NewRtAttr(configTimeout, order.AppendUint32(nil, delay)))
	if _, err := unix.Write(fd, request.Serialize()); err != nil {
		return err
	}
	// The kernel has answered before the write returns, but a packet may have come first.
	for buffer := make([]byte, batchSize); ; {
		n, err := unix.Read(fd, buffer)
		if err != nil {
			return err
		}
		if n < unix.NLMSG_HDRLEN+4 || binary.NativeEndian.Uint16(buffer[4:]) != unix.NLMSG_ERROR {
			continue
		}
		if code := int32(binary.NativeEndian.Uint32(buffer[unix.NLMSG_HDRLEN:])); code != 0 {
			return unix.Errno(-code)
		}
		return nil
	}
}

// Close ends Run, and frees the group.
func (r *Reader) Close() { _ = r.socket.Close() }

// Run calls hear with each packet, and lost whenever the kernel has dropped some for want of room. It returns nil once
// the reader is closed.
func (r *Reader) Run(hear func(Packet), lost func()) error {
	for buffer := make([]byte, batchSize); ; {
		n, err := r.socket.Read(buffer)
		switch {
		case errors.Is(err, os.ErrClosed):
			return nil
		case errors.Is(err, unix.ENOBUFS):
			lost()
			continue
		case err != nil:
			return err
		}
		messages, err := syscall.ParseNetlinkMessage(buffer[:n])
		if err != nil {
			lost()
		}
		for _, message := range messages {
			if message.Header.Type == unix.NFNL_SUBSYS_ULOG<<8|messagePacket && len(message.Data) >= nl.SizeofNfgenmsg {
				hear(decode(message.Data[nl.SizeofNfgenmsg:]))
			}
		}
	}
}

func decode(attributes nfnetlink.Attributes) Packet {
	var macs [12]byte
	var etherType [2]byte
	copy(macs[:], attributes.Get(packetLinkHeaders))
	copy(etherType[:], attributes.Get(packetHeader))
	return Packet{
		Prefix: string(bytes.TrimRight(attributes.Get(packetPrefix), "\x00")),
		Frame:  slices.Concat(macs[:], etherType[:], []byte(attributes.Get(packetPayload))),
	}
}
