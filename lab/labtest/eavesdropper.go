package labtest

import (
	"bytes"
	"errors"
	"net/netip"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"shunt/lab"
)

// An Eavesdropper has room for so many frames, each with a header of the kernel's.
const eavesdroppedFrames, eavesdroppedFrameSize = 1 << 15, 2048

// Eavesdropper keeps the frames that cross one of a lab's networks. The kernel copies each into a ring as it passes. A
// socket's queue would not do: it shares a packet's pages with the receiver, whose kernel decrypts ESP in place.
type Eavesdropper struct {
	t    T
	ring []byte
}

// Eavesdrop listens until the test ends. The network is named as for Lab.Wiretap.
func (t T) Eavesdrop(l *lab.Lab, network string) *Eavesdropper {
	t.Helper()
	conn := Value(l.Wiretap(network))(t)
	t.Cleanup(func() { conn.Close() })
	const size, blockSize = eavesdroppedFrames * eavesdroppedFrameSize, 1 << 16
	layout := unix.TpacketReq{Block_size: blockSize, Block_nr: size / blockSize, Frame_size: eavesdroppedFrameSize, Frame_nr: eavesdroppedFrames}
	e := &Eavesdropper{t: t}
	var ringErr, mapErr error
	t.Must(Value(conn.SyscallConn())(t).Control(func(fd uintptr) {
		ringErr = errors.Join(unix.SetsockoptInt(int(fd), unix.SOL_PACKET, unix.PACKET_VERSION, unix.TPACKET_V2),
			unix.SetsockoptTpacketReq(int(fd), unix.SOL_PACKET, unix.PACKET_RX_RING, &layout))
		e.ring, mapErr = unix.Mmap(int(fd), 0, size, unix.PROT_READ, unix.MAP_SHARED)
	}))
	t.Must(errors.Join(ringErr, mapErr))
	t.Cleanup(func() { t.Must(unix.Munmap(e.ring)) })
	return e
}

// count fails the test if frames may have been lost.
func (e *Eavesdropper) count(wanted func(frame []byte) bool) (count int) {
	e.t.Helper()
	for rest := e.ring; len(rest) > 0; rest = rest[eavesdroppedFrameSize:] {
		header := (*unix.Tpacket2Hdr)(unsafe.Pointer(&rest[0]))
		if atomic.LoadUint32(&header.Status)&unix.TP_STATUS_USER == 0 {
			return count
		}
		if wanted(rest[header.Mac:][:header.Snaplen]) {
			count++
		}
	}
	e.t.Fatalf("more than %d frames have crossed the network", eavesdroppedFrames)
	return count
}

// Count returns how many frames so far hold the bytes.
func (e *Eavesdropper) Count(part []byte) int {
	return e.count(func(frame []byte) bool { return bytes.Contains(frame, part) })
}

// CountTo returns how many frames so far are IPv4 packets for the address.
func (e *Eavesdropper) CountTo(address netip.Addr) int {
	const etherType, destination = 12, 30
	return e.count(func(frame []byte) bool {
		return len(frame) > destination && bytes.HasPrefix(frame[etherType:], []byte{8, 0}) && bytes.HasPrefix(frame[destination:], address.AsSlice())
	})
}
