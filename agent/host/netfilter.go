package host

import (
	"encoding/binary"
	"fmt"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// netfilterSocket opens a socket when it is first needed, and keeps it: closing one takes longer than a request.
type netfilterSocket struct{ sockets map[int]*nl.SocketHandle }

func (s *netfilterSocket) close() {
	for _, handle := range s.sockets {
		handle.Close()
	}
}

// execute calls visit, which may be nil, with each message of the reply. visit must not use the socket.
func (s *netfilterSocket) execute(request *nl.NetlinkRequest, visit func(family uint8, reply attributes)) error {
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

func netfilterRequest(subsystem, command, flags int, family uint8, data ...*nl.RtAttr) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(subsystem<<8|command, flags)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family, Version: nl.NFNETLINK_V0})
	for _, attribute := range data {
		request.AddData(attribute)
	}
	return request
}

// attributes is a sequence of netlink attributes.
type attributes []byte

// all yields each attribute's type, without its flags, and its value.
func (a attributes) all(yield func(kind int, value attributes) bool) {
	for len(a) >= unix.NLA_HDRLEN {
		length, kind := int(binary.NativeEndian.Uint16(a)), binary.NativeEndian.Uint16(a[2:])
		if length < unix.NLA_HDRLEN || length > len(a) || !yield(int(kind&nl.NLA_TYPE_MASK), a[unix.NLA_HDRLEN:length]) {
			return
		}
		a = a[min(len(a), (length+unix.NLA_ALIGNTO-1)&^(unix.NLA_ALIGNTO-1)):]
	}
}

// get returns the value of an attribute, or nil.
func (a attributes) get(wanted int) attributes {
	for kind, value := range a.all {
		if kind == wanted {
			return value
		}
	}
	return nil
}

// number reads the value as a big-endian integer. That of a missing attribute is zero.
func (a attributes) number() (n uint32) {
	for _, b := range a {
		n = n<<8 | uint32(b)
	}
	return n
}
