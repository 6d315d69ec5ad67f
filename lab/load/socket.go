package load

import (
	"errors"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// socket is a non-blocking descriptor that Go's poller does not know, so that a packet's arrival wakes no thread.
type socket int

const closed socket = -1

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

func (s *socket) close() {
	if *s != closed {
		_ = unix.Close(int(*s))
		*s = closed
	}
}

func yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
