package loader

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"shunt/bpf"
	"shunt/maps"
)

// streamsFor returns the size of the map "streams". Idle connections keep their streams, but not their flows.
func streamsFor(flows uint32) uint32 { return min(max(4*flows, 1<<13), 1<<20) }

// Streams is the programs' table of TCP connections. It stays readable after its pin has gone, and does not depend on
// the build that made it.
type Streams struct {
	pinPath string
	pin     os.FileInfo
	memory  []byte
}

// OpenStreams returns ErrNotLoaded if no table is pinned.
func OpenStreams(pinPath string) (*Streams, error) {
	pin, err := os.Stat(filepath.Join(pinPath, bpf.ShuntMapStreams))
	if err != nil {
		return nil, fmt.Errorf("%w under %s", ErrNotLoaded, pinPath)
	}
	kernel, err := openPinned(pinPath, bpf.ShuntMapStreams)
	if err != nil {
		return nil, err
	}
	defer kernel.Close()
	if kernel.ValueSize() != uint32(unsafe.Sizeof(bpf.ShuntStream{})) {
		return nil, errOtherBuild
	}
	memory, err := unix.Mmap(kernel.FD(), 0, int(kernel.MaxEntries()*kernel.ValueSize()), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("read the map %s: %w", bpf.ShuntMapStreams, err)
	}
	return &Streams{pinPath: pinPath, pin: pin, memory: memory}, nil
}

// Close lets go of the table, and ends the life of its views.
func (s *Streams) Close() { _ = unix.Munmap(s.memory) }

// Pinned reports whether the table is still the one under the pin path.
func (s *Streams) Pinned() bool {
	pin, err := os.Stat(filepath.Join(s.pinPath, bpf.ShuntMapStreams))
	return err == nil && os.SameFile(pin, s.pin)
}

// Detached reports whether an operator has taken the programs from their devices, so that the table stands still.
func (s *Streams) Detached() bool {
	killSwitch, err := openPinned(s.pinPath, bpf.ShuntMapKillSwitch)
	if err != nil {
		return false
	}
	defer killSwitch.Close()
	mode, err := readMode(killSwitch)
	return err == nil && mode == Detached
}

// StreamView is the table as the programs write it.
type StreamView []bpf.ShuntStream

// View returns the table. It is mapped into memory, which makes a pass over it a matter of milliseconds.
func (s *Streams) View() StreamView {
	return unsafe.Slice((*bpf.ShuntStream)(unsafe.Pointer(&s.memory[0])), len(s.memory)/int(unsafe.Sizeof(bpf.ShuntStream{})))
}

// Connections yields each open connection with its index.
func (v StreamView) Connections(yield func(int, maps.Connection) bool) {
	now := monotonic()
	for index := v.nextOpen(0); index < len(v); index = v.nextOpen(index + 1) {
		if v.leads(index) && !yield(index, v.decode(index, now)) {
			return
		}
	}
}

// nextOpen calls nothing, which makes it several times quicker over an empty table than its caller's loop would be.
//
//go:noinline
func (v StreamView) nextOpen(index int) int {
	for index < len(v) && !maps.IsOpen(&v[index]) {
		index++
	}
	return index
}

// Connection returns the open connection that is at an index now.
func (v StreamView) Connection(index int) (connection maps.Connection, open bool) {
	if !v.leads(index) {
		return maps.Connection{}, false
	}
	return v.decode(index, monotonic()), true
}

// leads reports whether a stream is the first of two that answer each other.
func (v StreamView) leads(index int) bool {
	if !maps.IsOpen(&v[index]) {
		return false
	}
	peer := int(v[index].Peer)
	return index < peer && peer < len(v) && maps.IsOpen(&v[peer]) && int(v[peer].Peer) == index
}

func (v StreamView) decode(index int, now time.Duration) maps.Connection {
	// A program may have changed the peer since it was checked.
	return maps.DecodeConnection(&v[index], &v[int(v[index].Peer)%len(v)], now)
}

// markStreamsStale comes before detached programs are attached again.
func markStreamsStale(pinPath string) error {
	streams, err := OpenStreams(pinPath)
	if errors.Is(err, ErrNotLoaded) || errors.Is(err, errOtherBuild) {
		return nil
	}
	if err != nil {
		return err
	}
	defer streams.Close()
	view := streams.View()
	for i := range view {
		view[i].Flags |= uint8(bpf.ShuntStreamFlagSTREAM_STALE)
	}
	return nil
}
