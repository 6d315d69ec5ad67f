// Package capture samples the frames that pass a device.
package capture

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

const (
	// headLength has room for a tag, and for the headers of IP and TCP with all their options.
	headLength = 144
	// maxFrames bounds what a sampler keeps, however many frames come.
	maxFrames = 4096
	// bufferSize has room for a burst of segmentation-offloaded frames, which are accounted whole.
	bufferSize = 2 << 20
)

// Frame is the start of a frame.
type Frame struct {
	Head   []byte
	Length int
	// VLAN is that of a tag which the kernel has kept apart from the frame.
	VLAN uint16
	// Outgoing says that the device has sent the frame, and ForOthers that it has received one for another's MAC.
	Outgoing, ForOthers bool
}

// Sample is a random part of some frames.
type Sample struct {
	Frames []Frame
	// Weight is how many frames a second each stands for.
	Weight float64
}

// Sampler takes a Sample. The kernel draws the lots, so a frame that is not taken costs a few instructions.
type Sampler struct {
	file   *os.File
	socket syscall.RawConn
	oneIn  uint32
	began  time.Time
	frames chan []Frame
}

// Device begins to sample one in so many of the frames that a device sends and receives. It fails with unix.ENODEV if the
// device has gone.
func Device(index int, oneIn uint32) (*Sampler, error) { return start(index, oneIn) }

// Arrivals is Device for what all devices of the calling thread's namespace receive.
func Arrivals(oneIn uint32) (*Sampler, error) { return start(0, oneIn) }

func start(index int, oneIn uint32) (*Sampler, error) {
	// Without a protocol, the socket gets nothing before it has its filter.
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open a packet socket: %w", err)
	}
	s := &Sampler{file: os.NewFile(uintptr(fd), "packet socket"), oneIn: oneIn, frames: make(chan []Frame, 1)}
	if s.socket, err = s.file.SyscallConn(); err == nil {
		err = bind(fd, index, oneIn)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("sample packets: %w", err), s.file.Close())
	}
	s.began = time.Now()
	go func() { s.frames <- s.read() }()
	return s, nil
}

func bind(fd, index int, oneIn uint32) error {
	program, err := bpf.Assemble([]bpf.Instruction{
		bpf.LoadExtension{Num: bpf.ExtRand},
		bpf.JumpIf{Cond: bpf.JumpGreaterThan, Val: math.MaxUint32 / oneIn, SkipTrue: 1},
		bpf.RetConstant{Val: headLength},
		bpf.RetConstant{},
	})
	if err != nil {
		return err
	}
	filter := unix.SockFprog{Len: uint16(len(program)), Filter: (*unix.SockFilter)(unsafe.Pointer(&program[0]))}
	err = errors.Join(
		unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &filter),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, bufferSize),
		unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_AUXDATA, 1),
	)
	if err == nil && index == 0 {
		err = unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1)
	}
	if err != nil {
		return err
	}
	every := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	return unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: every, Ifindex: index})
}

// read ends at the socket's deadline.
func (s *Sampler) read() (frames []Frame) {
	head, control := make([]byte, headLength), make([]byte, unix.CmsgSpace(int(unsafe.Sizeof(unix.TpacketAuxdata{}))))
	_ = s.socket.Read(func(fd uintptr) (done bool) {
		for len(frames) < maxFrames {
			n, _, _, from, err := unix.Recvmsg(int(fd), head, control, 0)
			link, received := from.(*unix.SockaddrLinklayer)
			if err != nil || !received {
				return false // The queue is empty, or the device is down.
			}
			aux := (*unix.TpacketAuxdata)(unsafe.Pointer(&control[unix.CmsgLen(0)]))
			frames = append(frames, Frame{
				Head: bytes.Clone(head[:n]), Length: int(aux.Len), VLAN: aux.Vlan_tci & 0x0fff,
				Outgoing: link.Pkttype == unix.PACKET_OUTGOING, ForOthers: link.Pkttype == unix.PACKET_OTHERHOST,
			})
		}
		return true
	})
	return frames
}

// Take ends the sample, and may be called once. The frames that were drawn but found no room add to the others' weight.
func (s *Sampler) Take() (Sample, error) {
	deadlineErr := s.file.SetReadDeadline(time.Now())
	sample := Sample{Frames: <-s.frames}
	var (
		drawn    *unix.TpacketStats
		statsErr error
	)
	err := s.socket.Control(func(fd uintptr) {
		drawn, statsErr = unix.GetsockoptTpacketStats(int(fd), unix.SOL_PACKET, unix.PACKET_STATISTICS)
	})
	if err = errors.Join(deadlineErr, statsErr, err); err != nil {
		return Sample{}, fmt.Errorf("sample packets: %w", err)
	}
	sample.Weight = float64(s.oneIn) * float64(drawn.Packets) / float64(max(len(sample.Frames), 1)) / time.Since(s.began).Seconds()
	return sample, nil
}

// Close waits for the kernel for tens of milliseconds, so close many at once.
func (s *Sampler) Close() { _ = s.file.Close() }
