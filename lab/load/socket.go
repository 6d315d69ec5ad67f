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

func newSocket(kind int) (socket, error) {
	fd, err := unix.Socket(unix.AF_INET, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return socket(fd), err
}

// bind takes the target's address, so that answers come from it. Behind NAT it takes every address.
func (s socket) bind(target netip.AddrPort) error {
	err := unix.Bind(int(s), &unix.SockaddrInet4{Addr: target.Addr().As4(), Port: int(target.Port())})
	if errors.Is(err, unix.EADDRNOTAVAIL) {
		return unix.Bind(int(s), &unix.SockaddrInet4{Port: int(target.Port())})
	}
	return err
}

func (s socket) connect(to netip.AddrPort) error {
	return unix.Connect(int(s), &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())})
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
