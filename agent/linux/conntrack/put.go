package conntrack

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"shunt/agent/model"
)

// Connection is what Put writes.
type Connection struct {
	Zone model.Zone
	// Tuple is that of the first packet.
	model.Tuple
	// NewSource and NewDestination are what NAT gives that packet, if anything. They are for IPv4.
	NewSource, NewDestination netip.AddrPort
	// State is for TCP.
	State            TCPState
	Replied, Assured bool
	// ForgetAcks has the entry judge no RST by the ACKs that it has seen so far.
	ForgetAcks bool
	// Timeout is rounded up to whole seconds.
	Timeout time.Duration
	// Known allows Put to change an entry that exists. Otherwise that fails with EEXIST. The kernel sets up NAT only for
	// a new entry, so a translated connection that is Known must exist.
	Known bool
	// Reverses first deletes the entry that runs the other way. Both happen in one system call, since a packet that came
	// between them would make that entry again.
	Reverses bool
}

// Reply returns the tuple of the connection's answers.
func (c Connection) Reply() model.Tuple {
	return model.Tuple{Protocol: c.Protocol, Source: cmp.Or(c.NewDestination, c.Destination), Destination: cmp.Or(c.NewSource, c.Source)}
}

const (
	statusConfirmed = 1 << 3
	// liberal has any sequence number accepted, since the entry knows none, and sackPermitted is for both ends' sake.
	liberal, sackPermitted TCPFlags = 0x08, 0x02
	// closeBegun lets a new SYN replace an entry that has closed.
	closeBegun TCPFlags = 0x04
	// putBatch is few enough requests that the socket has room for an error to each.
	putBatch = 64
)

// Put writes connections, many to a system call, and returns an error or nil for each.
func (t *Table) Put(connections []Connection) []error {
	errs := make([]error, len(connections))
	for first := 0; first < len(connections); first += putBatch {
		end := min(first+putBatch, len(connections))
		if err := t.put(connections[first:end], errs[first:end]); err != nil {
			for i := first; i < end; i++ {
				errs[i] = err
			}
		}
	}
	return errs
}

func (t *Table) put(connections []Connection, errs []error) error {
	if t.writer == nil {
		fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER)
		if err != nil {
			return fmt.Errorf("open a netfilter socket: %w", err)
		}
		t.writer = &writer{fd: fd}
	}
	w := t.writer
	w.buffer = w.buffer[:0]
	for i, c := range connections {
		w.request(uint32(i), c)
	}
	if _, err := unix.Write(w.fd, w.buffer); err != nil {
		return err
	}
	// The kernel has answered by the time that the write returns, and only where it had an objection.
	for reply := w.buffer[:cap(w.buffer)]; ; {
		n, _, err := unix.Recvfrom(w.fd, reply, unix.MSG_DONTWAIT)
		if errors.Is(err, unix.EAGAIN) {
			return nil
		}
		if err != nil {
			return err
		}
		if sequence := binary.NativeEndian.Uint32(reply[8:]); n >= unix.NLMSG_HDRLEN+4 && int(sequence) < len(errs) {
			errs[sequence] = syscall.Errno(-int32(binary.NativeEndian.Uint32(reply[unix.NLMSG_HDRLEN:])))
		}
	}
}

// writer builds requests in place. Building each from attribute values would cost more than the kernel's work on it.
type writer struct {
	fd     int
	buffer []byte
}

func (w *writer) request(sequence uint32, c Connection) {
	flags, family, status := uint16(unix.NLM_F_REQUEST|unix.NLM_F_CREATE), uint8(unix.AF_INET), uint32(statusConfirmed)
	if !c.Known {
		flags |= unix.NLM_F_EXCL
	} else if c.NewSource.IsValid() || c.NewDestination.IsValid() {
		flags &^= unix.NLM_F_CREATE
	}
	if c.Source.Addr().Is6() {
		family = unix.AF_INET6
	}
	if c.Replied {
		status |= statusSeenReply
	}
	if c.Assured {
		status |= statusAssured
	}
	if c.Reverses {
		start := w.begin(nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_REQUEST, putBatch, family) // Its failure is no connection's.
		w.tuple(nl.CTA_TUPLE_ORIG, family, c.Reply())
		w.number(nl.CTA_ZONE, uint32(c.Zone), 2)
		w.end(start)
	}
	start := w.begin(nl.IPCTNL_MSG_CT_NEW, flags, sequence, family)
	w.tuple(nl.CTA_TUPLE_ORIG, family, c.Tuple)
	w.tuple(nl.CTA_TUPLE_REPLY, family, model.Tuple{Protocol: c.Protocol, Source: c.Destination, Destination: c.Source})
	if !c.Known {
		w.nat(ctaNATSource, c.NewSource)
		w.nat(ctaNATDestination, c.NewDestination)
	}
	w.number(nl.CTA_ZONE, uint32(c.Zone), 2)
	w.number(nl.CTA_TIMEOUT, uint32((c.Timeout+time.Second-1)/time.Second), 4)
	w.number(nl.CTA_STATUS, status, 4)
	if c.Protocol == model.TCP {
		info, tcp := w.open(nl.CTA_PROTOINFO), w.open(nl.CTA_PROTOINFO_TCP)
		set := byte(liberal | sackPermitted)
		if c.State > Established {
			set |= byte(closeBegun)
		}
		mask := set
		if c.ForgetAcks {
			mask |= byte(ChecksResets)
		}
		w.attribute(nl.CTA_PROTOINFO_TCP_STATE, byte(c.State))
		w.attribute(nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, set, mask)
		w.attribute(nl.CTA_PROTOINFO_TCP_FLAGS_REPLY, set, mask)
		w.close(tcp)
		w.close(info)
	}
	w.end(start)
}

// begin writes the headers of a request, and returns what end needs.
func (w *writer) begin(command, flags uint16, sequence uint32, family uint8) (start int) {
	start = len(w.buffer)
	w.buffer = append(w.buffer, make([]byte, unix.NLMSG_HDRLEN+nl.SizeofNfgenmsg)...)
	header := w.buffer[start:]
	binary.NativeEndian.PutUint16(header[4:], unix.NFNL_SUBSYS_CTNETLINK<<8|command)
	binary.NativeEndian.PutUint16(header[6:], flags)
	binary.NativeEndian.PutUint32(header[8:], sequence)
	header[unix.NLMSG_HDRLEN] = family
	return start
}

func (w *writer) end(start int) {
	binary.NativeEndian.PutUint32(w.buffer[start:], uint32(len(w.buffer)-start))
}

func (w *writer) tuple(kind int, family uint8, t model.Tuple) {
	source, destination := addressKinds(family)
	from, to, skip := t.Source.Addr().As16(), t.Destination.Addr().As16(), 0
	if family == unix.AF_INET {
		skip = 12
	}
	tuple, addresses := w.open(kind), w.open(nl.CTA_TUPLE_IP)
	w.attribute(source, from[skip:]...)
	w.attribute(destination, to[skip:]...)
	w.close(addresses)
	ports := w.open(nl.CTA_TUPLE_PROTO)
	w.attribute(nl.CTA_PROTO_NUM, byte(t.Protocol))
	w.number(nl.CTA_PROTO_SRC_PORT, uint32(t.Source.Port()), 2)
	w.number(nl.CTA_PROTO_DST_PORT, uint32(t.Destination.Port()), 2)
	w.close(ports)
	w.close(tuple)
}

// nat asks for one address and one port, unless there is no address.
func (w *writer) nat(kind int, to netip.AddrPort) {
	const lowestAddress, portRange, lowestPort = 1, 3, 1
	if !to.IsValid() {
		return
	}
	nat := w.open(kind)
	w.attribute(lowestAddress, to.Addr().AsSlice()...)
	ports := w.open(portRange)
	w.number(lowestPort, uint32(to.Port()), 2)
	w.close(ports)
	w.close(nat)
}

func (w *writer) attribute(kind int, value ...byte) {
	w.buffer = binary.NativeEndian.AppendUint32(w.buffer, uint32(kind)<<16|uint32(unix.NLA_HDRLEN+len(value)))
	w.buffer = append(w.buffer, value...)
	for len(w.buffer)%unix.NLA_ALIGNTO != 0 {
		w.buffer = append(w.buffer, 0)
	}
}

// number writes the last size bytes of a big-endian integer.
func (w *writer) number(kind int, value uint32, size int) {
	var bytes [4]byte
	binary.BigEndian.PutUint32(bytes[:], value)
	w.attribute(kind, bytes[len(bytes)-size:]...)
}

// open begins a nested attribute, and returns what close needs.
func (w *writer) open(kind int) (start int) {
	w.attribute(kind | unix.NLA_F_NESTED)
	return len(w.buffer) - unix.NLA_HDRLEN
}

func (w *writer) close(start int) {
	binary.NativeEndian.PutUint16(w.buffer[start:], uint16(len(w.buffer)-start))
}
