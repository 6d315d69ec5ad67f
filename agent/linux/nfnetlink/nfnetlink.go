// Package nfnetlink carries the requests to conntrack, ipset and nftables that no library has a function for.
package nfnetlink

import (
	"encoding/binary"
	"fmt"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Socket opens a socket in the namespace of its first request, and keeps it: closing one takes longer than a request.
type Socket struct{ sockets map[int]*nl.SocketHandle }

// Close may be called on a socket that was never used.
func (s *Socket) Close() {
	for _, handle := range s.sockets {
		handle.Close()
	}
}

// Execute calls visit, which may be nil, with each message of the reply. visit must not use the socket.
func (s *Socket) Execute(request *nl.NetlinkRequest, visit func(family uint8, reply Attributes)) error {
	if s.sockets == nil {
		socket, err := nl.Subscribe(unix.NETLINK_NETFILTER)
		if err != nil {
			return fmt.Errorf("open a netfilter socket: %w", err)
		}
		s.sockets = map[int]*nl.SocketHandle{unix.NETLINK_NETFILTER: {Socket: socket}}
	}
	request.Sockets = s.sockets
	return request.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
		if visit != nil && len(message) >= nl.SizeofNfgenmsg {
			visit(message[0], message[nl.SizeofNfgenmsg:])
		}
		return true
	})
}

// Request begins a request to one of netfilter's subsystems.
func Request(subsystem, command, flags int, family uint8, data ...*nl.RtAttr) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(subsystem<<8|command, flags)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family, Version: nl.NFNETLINK_V0})
	for _, attribute := range data {
		request.AddData(attribute)
	}
	return request
}

// Attributes is a sequence of netlink attributes.
type Attributes []byte

// All yields each attribute's type, without its flags, and its value.
func (a Attributes) All(yield func(kind int, value Attributes) bool) {
	for len(a) >= unix.NLA_HDRLEN {
		length, kind := int(binary.NativeEndian.Uint16(a)), binary.NativeEndian.Uint16(a[2:])
		if length < unix.NLA_HDRLEN || length > len(a) || !yield(int(kind&nl.NLA_TYPE_MASK), a[unix.NLA_HDRLEN:length]) {
			return
		}
		a = a[min(len(a), (length+unix.NLA_ALIGNTO-1)&^(unix.NLA_ALIGNTO-1)):]
	}
}

// Get returns the value of an attribute, or nil.
func (a Attributes) Get(wanted int) Attributes {
	for kind, value := range a.All {
		if kind == wanted {
			return value
		}
	}
	return nil
}

// Number reads the value as a big-endian integer. That of a missing attribute is zero.
func (a Attributes) Number() (n uint32) {
	for _, b := range a {
		n = n<<8 | uint32(b)
	}
	return n
}
