package loader

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"
	"unsafe"

	"shunt/bpf"
	"shunt/maps"
)

// streamsFor returns the size of the map "streams". Idle connections keep their streams, but not their flows.
func streamsFor(flows uint32) uint32 { return min(max(4*flows, 1<<13), 1<<20) }

// streamRun is the number of streams for which the map "stream_runs" has one word.
const streamRun = uint32(bpf.ShuntStreamRunSTREAM_RUN)

// Streams is the programs' table of TCP connections. It stays readable after its pin has gone, and does not depend on
// the build that made it.
type Streams struct {
	pinPath string
	pin     os.FileInfo
	view    StreamView
	mappings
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
	runs, err := openPinned(pinPath, bpf.ShuntMapStreamRuns)
	if err != nil {
		return nil, err
	}
	defer runs.Close()
	s := &Streams{pinPath: pinPath, pin: pin}
	var errs [2]error
	s.view.streams, errs[0] = mapArray[bpf.ShuntStream](&s.mappings, kernel)
	s.view.runs, errs[1] = mapArray[uint64](&s.mappings, runs)
	if err := errors.Join(errs[:]...); err != nil {
		s.Close()
		return nil, fmt.Errorf("read the map %s: %w", bpf.ShuntMapStreams, err)
	}
	return s, nil
}

// Close lets go of the table, and ends the life of its views.
func (s *Streams) Close() { s.unmap() }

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
type StreamView struct {
	streams []bpf.ShuntStream
	runs    []uint64
}

// View returns the table. It is mapped into memory, which makes a pass over it a matter of milliseconds.
func (s *Streams) View() StreamView { return s.view }

// Connections yields each open connection with its index.
func (v StreamView) Connections(yield func(int, maps.Connection) bool) {
	now := monotonic()
	for run := range v.runs {
		if atomic.LoadUint64(&v.runs[run]) == 0 || !v.inUse(run) {
			continue
		}
		for index := run * int(streamRun); index < (run+1)*int(streamRun); index++ {
			if v.leads(index) && !yield(index, v.decode(index, now)) {
				return
			}
		}
	}
}

// inUse reports whether a run has an open stream, and takes its mark away if not. A program marks it after making one.
func (v StreamView) inUse(run int) bool {
	hasOpen := func() bool {
		streams := v.streams[run*int(streamRun):][:streamRun]
		for i := range streams {
			if maps.IsOpen(&streams[i]) {
				return true
			}
		}
		return false
	}
	if hasOpen() {
		return true
	}
	atomic.StoreUint64(&v.runs[run], 0)
	if !hasOpen() {
		return false
	}
	atomic.StoreUint64(&v.runs[run], 1)
	return true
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
	if !maps.IsOpen(&v.streams[index]) {
		return false
	}
	peer := int(v.streams[index].Peer)
	return index < peer && peer < len(v.streams) && maps.IsOpen(&v.streams[peer]) && int(v.streams[peer].Peer) == index
}

func (v StreamView) decode(index int, now time.Duration) maps.Connection {
	// A program may have changed the peer since it was checked.
	return maps.DecodeConnection(&v.streams[index], &v.streams[int(v.streams[index].Peer)%len(v.streams)], now)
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
	view := streams.view.streams
	for i := range view {
		view[i].Flags |= uint8(bpf.ShuntStreamFlagSTREAM_STALE)
	}
	return nil
}
