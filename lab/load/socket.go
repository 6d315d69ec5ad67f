package load

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// socket is a non-blocking descriptor that Go's poller does not know, so that a packet's arrival wakes no thread.
type socket int

const closed socket = -1

// pair is the two ends of a flow.
type pair struct{ client, server socket }

var closedPair = pair{closed, closed}

func (p *pair) close() {
	p.client.close()
	p.server.close()
}

// newSocket returns a socket of the target's IP version.
func newSocket(kind int, target netip.AddrPort) (socket, error) {
	family := unix.AF_INET
	if target.Addr().Is6() {
		family = unix.AF_INET6
	}
	fd, err := unix.Socket(family, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return socket(fd), err
}

// bind takes the target's address, so that answers come from it. Behind NAT it takes every address.
func (s socket) bind(target netip.AddrPort) error {
	err := unix.Bind(int(s), sockaddr(target))
	if errors.Is(err, unix.EADDRNOTAVAIL) && target.Addr().Is4() {
		return unix.Bind(int(s), &unix.SockaddrInet4{Port: int(target.Port())})
	}
	return err
}

func (s socket) connect(to netip.AddrPort) error {
	return unix.Connect(int(s), sockaddr(to))
}

func sockaddr(endpoint netip.AddrPort) unix.Sockaddr {
	if endpoint.Addr().Is6() {
		return &unix.SockaddrInet6{Addr: endpoint.Addr().As16(), Port: int(endpoint.Port())}
	}
	return &unix.SockaddrInet4{Addr: endpoint.Addr().As4(), Port: int(endpoint.Port())}
}

func (s socket) read(buffer []byte) (int, error)  { return s.transfer(unix.SYS_READ, buffer) }
func (s socket) write(buffer []byte) (int, error) { return s.transfer(unix.SYS_WRITE, buffer) }

// transfer does not tell Go's scheduler of the call, which would otherwise start other threads if it took long.
func (s socket) transfer(call uintptr, buffer []byte) (int, error) {
	size, _, errno := unix.RawSyscall(call, uintptr(s), uintptr(unsafe.Pointer(&buffer[0])), uintptr(len(buffer)))
	if errno != 0 {
		return 0, errno
	}
	return int(size), nil
}

// writeTo is write for an IPv4 socket that is not connected.
func (s socket) writeTo(buffer []byte, to netip.AddrPort) error {
	address := unix.RawSockaddrInet4{Family: unix.AF_INET, Addr: to.Addr().As4()}
	binary.BigEndian.PutUint16((*[2]byte)(unsafe.Pointer(&address.Port))[:], to.Port())
	if _, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(s), uintptr(unsafe.Pointer(&buffer[0])), uintptr(len(buffer)),
		0, uintptr(unsafe.Pointer(&address)), unix.SizeofSockaddrInet4); errno != 0 {
		return errno
	}
	return nil
}

// answer sends the next datagram back.
func (s socket) answer(buffer []byte) error {
	size, from, err := unix.Recvfrom(int(s), buffer, 0)
	if err != nil {
		return err
	}
	return unix.Sendto(int(s), buffer[:size], 0, from)
}

func (s *socket) close() {
	if *s != closed {
		_ = unix.Close(int(*s))
		*s = closed
	}
}

func yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
