//go:build e2e

package traffic_test

import (
	"encoding/binary"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/mdlayher/packet"
	"golang.org/x/sys/unix"

	"shunt/agent/model"
	"shunt/lab"
)

// A lookout is where frames are sent and seen: in a VM, in the outside, or on one of the lab's networks.
type lookout struct {
	name string
	// mac is zero on a network.
	mac  model.MAC
	conn *packet.Conn
}

// A sighting is a frame at a lookout.
type sighting struct {
	at *lookout
	anatomy
}

// tenants returns the frame without the tunnel that it may be in.
func (s sighting) tenants() anatomy {
	if s.at.name != lab.UnderlayNIC {
		return s.anatomy
	}
	inner, _ := s.inner()
	return inner
}

// A watch files what all lookouts see under the packets' numbers.
type watch struct {
	mu     sync.Mutex
	seen   map[uint16][]sighting
	latest time.Time
	// news tells a waiter that seen has changed.
	news chan struct{}
}

// add records what conn receives until the test ends.
func (w *watch) add(c cloud, name string, mac model.MAC, conn *packet.Conn) *lookout {
	c.Helper()
	raw, err := conn.SyscallConn()
	c.Must(err)
	c.Must(raw.Control(func(fd uintptr) {
		err = errors.Join(unix.SetsockoptInt(int(fd), unix.SOL_PACKET, unix.PACKET_AUXDATA, 1),
			unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 4<<20))
	}))
	c.Must(err)
	at := &lookout{name, mac, conn}
	var reading sync.WaitGroup
	reading.Go(func() {
		frame, control := make([]byte, 4096), make([]byte, 128)
		// The read ends when conn is closed.
		_ = raw.Read(func(fd uintptr) bool {
			for {
				size, controlSize, _, _, err := unix.Recvmsg(int(fd), frame, control, 0)
				if err != nil {
					return false
				}
				w.record(at, retagged(frame[:size], control[unix.CmsgLen(0):controlSize]))
			}
		})
	})
	c.Cleanup(func() { conn.Close(); reading.Wait() })
	return at
}

// retagged returns a copy of a frame, with the VLAN tag that the kernel took out of it on arrival.
func retagged(frame, auxiliary []byte) []byte {
	var data unix.TpacketAuxdata
	var tag []byte
	if _, err := binary.Decode(auxiliary, binary.NativeEndian, &data); err == nil && data.Status&unix.TP_STATUS_VLAN_VALID != 0 {
		tag = binary.BigEndian.AppendUint32(nil, uint32(data.Vlan_tpid)<<16|uint32(data.Vlan_tci))
	}
	return slices.Concat(frame[:12], tag, frame[12:])
}

func (w *watch) record(at *lookout, frame []byte) {
	outer, ok := dissect(frame)
	numbered := outer
	if ok && at.name == lab.UnderlayNIC {
		numbered, ok = outer.inner()
	}
	if !ok || numbered.number() == 0 {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.seen[numbered.number()] = append(w.seen[numbered.number()], sighting{at, outer})
	w.latest = time.Now()
	select {
	case w.news <- struct{}{}:
	default:
	}
}

// take returns and forgets the sightings of a packet.
func (w *watch) take(number uint16) []sighting {
	w.mu.Lock()
	defer w.mu.Unlock()
	defer delete(w.seen, number)
	return w.seen[number]
}

// arrival waits for a packet to reach a lookout, and returns its sightings so far. The last is that arrival.
func (w *watch) arrival(number uint16, at *lookout, limit time.Duration) (route []sighting, arrived bool) {
	for timeout := time.After(limit); ; {
		route = append(route, w.take(number)...)
		if i := slices.IndexFunc(route, func(s sighting) bool { return s.at == at && s.destinationMAC() == at.mac }); i >= 0 {
			route[i], route[len(route)-1] = route[len(route)-1], route[i]
			return route, true
		}
		select {
		case <-w.news:
		case <-timeout:
			return nil, false
		}
	}
}

// settle returns when no numbered packet has been seen for a while.
func (w *watch) settle(quiet time.Duration) {
	for left := quiet; left > 0; {
		time.Sleep(left)
		w.mu.Lock()
		left = quiet - time.Since(w.latest)
		w.mu.Unlock()
	}
}
