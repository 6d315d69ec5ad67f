package labtest

import (
	"bytes"
	"net/netip"
	"sync"

	"shunt/lab"
)

// Eavesdropper keeps the frames that cross one of a lab's networks.
type Eavesdropper struct {
	mu     sync.Mutex
	frames [][]byte
}

// Eavesdrop listens until the test ends. The network is named as for Lab.Wiretap.
func (t T) Eavesdrop(l *lab.Lab, network string) *Eavesdropper {
	t.Helper()
	conn, err := l.Wiretap(network)
	t.Must(err)
	e := new(Eavesdropper)
	var reading sync.WaitGroup
	reading.Go(func() {
		buffer := make([]byte, 1<<16)
		for n, _, err := conn.ReadFrom(buffer); err == nil; n, _, err = conn.ReadFrom(buffer) {
			e.mu.Lock()
			e.frames = append(e.frames, bytes.Clone(buffer[:n]))
			e.mu.Unlock()
		}
	})
	t.Cleanup(func() {
		conn.Close()
		reading.Wait()
	})
	return e
}

// Count returns how many frames so far hold the bytes.
func (e *Eavesdropper) Count(part []byte) (count int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, frame := range e.frames {
		if bytes.Contains(frame, part) {
			count++
		}
	}
	return count
}

// CountTo returns how many frames so far are IPv4 packets for the address.
func (e *Eavesdropper) CountTo(address netip.Addr) (count int) {
	const etherType, destination = 12, 30
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, frame := range e.frames {
		if len(frame) > destination && bytes.HasPrefix(frame[etherType:], []byte{8, 0}) && bytes.HasPrefix(frame[destination:], address.AsSlice()) {
			count++
		}
	}
	return count
}
