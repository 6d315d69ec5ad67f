package loader

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"shunt/agent/linux/conntrack"
	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

const (
	// handOverAge is the age from which TCP is handed over. With the agent's interval on top, that is within a second.
	handOverAge = 750 * time.Millisecond
	// restTime is how long a connection is silent before data that it has not acknowledged counts as lost.
	restTime = 2 * time.Second
	// longestSweep is how long a pass over the whole table takes, unless conntrack's timeouts have been shortened.
	longestSweep = 20 * time.Second
	// graceTime is far longer than a program takes over a packet.
	graceTime = 5 * time.Millisecond
	// batchSize bounds the connections that wait to be written.
	batchSize = 1024
)

func timeoutIn(state maps.State, t conntrack.Timeouts) time.Duration {
	switch state {
	case maps.Closed:
		return t.TimeWait
	case maps.Reset:
		return t.Closed
	case maps.SynSent:
		return t.SynSent
	case maps.SynReceived:
		return t.SynReceived
	case maps.Established:
		return t.Established
	case maps.HalfClosed:
		return t.CloseWait
	case maps.UDPUnreplied, maps.UDPReplied:
		return t.UDP
	case maps.UDPStream:
		return t.UDPStream
	default:
		return 0
	}
}

var conntrackStates = [bpf.ShuntStateSTATES]conntrack.TCPState{
	maps.Closed: conntrack.TimeWait, maps.Reset: conntrack.Closed, maps.SynSent: conntrack.SynSent,
	maps.SynReceived: conntrack.SynReceived, maps.Established: conntrack.Established, maps.HalfClosed: conntrack.CloseWait,
}

// HandOver writes opened connections into the conntrack of the namespace in which it is first used, and keeps the
// entries true. It belongs to one goroutine.
//
// UDP and established TCP stay in the table afterwards. TCP that is handed over in any other state is released: the
// table forgets it, and conntrack sees the rest for itself.
type HandOver struct {
	*Connections
	// routers says that it looks after the zones of routers, in their namespaces, and not after those of networks.
	routers  bool
	Timeouts conntrack.Timeouts
	table    conntrack.Table
	// swept is the next bucket of the pass over the table.
	swept   int
	pending []write
	// changed counts the connections that moved on while they were written, and err is the first failure.
	changed int
	err     error
}

type write struct {
	slot
	timeout time.Duration
	release bool
	tries   int
	// into is the zone of the node's conntrack that it is written into, and next the one after that.
	into, next model.Zone
}

// Close ends the use of conntrack and of the table.
func (h *HandOver) Close() {
	h.table.Close()
	h.Connections.Close()
}

// left returns the time that conntrack's entry would have left, had it seen every packet.
func (h *HandOver) left(c maps.Opened) time.Duration {
	timeout := timeoutIn(c.State, h.Timeouts)
	if c.State == maps.Established && c.Idle >= min(restTime, h.sweepTime()) {
		if c.Unanswered {
			timeout = min(timeout, h.Timeouts.Unacknowledged)
		}
		if c.WindowClosed {
			timeout = min(timeout, h.Timeouts.Retransmitting)
		}
	}
	return timeout - c.Idle
}

func (h *HandOver) sweepTime() time.Duration {
	t := h.Timeouts
	return max(min(longestSweep, t.Established/4, t.Unacknowledged/4, t.Retransmitting/4, t.UDP, t.UDPStream/4), time.Second/4)
}

// keep queues a connection that is to stay in the table if it can. A UDP entry gets time for two more sweeps, so that
// a busy one need not be written in each.
func (h *HandOver) keep(s slot) {
	w := write{slot: s, timeout: h.left(s.Opened)}
	w.release = s.PickedUp || s.Protocol == model.TCP && (h.routers || s.State != maps.Established)
	if s.Protocol == model.UDP {
		w.timeout += 2 * h.sweepTime()
	}
	h.queue(w)
}

func (h *HandOver) queue(w write) {
	h.pending = append(h.pending, w)
	if len(h.pending) >= batchSize {
		h.flush()
	}
}

// needsAgent leaves out what has closed before conntrack heard of it.
func needsAgent(status bpf.ShuntStatus) bool {
	return isOpen(status) || isTracked(status) || bpf.ShuntStatusFlag(status.Flags)&bpf.ShuntStatusFlagSTATUS_BOUND != 0
}

func isTracked(status bpf.ShuntStatus) bool {
	return bpf.ShuntStatusFlag(status.Flags)&(bpf.ShuntStatusFlagSTATUS_HANDED_OVER|bpf.ShuntStatusFlagSTATUS_PICKED_UP) != 0
}

func (h *HandOver) looksAfter(zone model.Zone) bool { return maps.IsRouterZone(zone) == h.routers }

// mayNeedReview also leaves out a UDP connection that conntrack has, while neither side is near its end.
func (h *HandOver) mayNeedReview(now time.Duration) filter {
	coarse, margin := maps.Coarse(now), int32(maps.Coarse(2*h.sweepTime()))
	shortest := int32(maps.Coarse(min(h.Timeouts.UDP, h.Timeouts.UDPStream)))
	return func(status bpf.ShuntStatus, c *bpf.ShuntConnection) bool {
		rests := maps.State(status.State) >= maps.UDPUnreplied && bpf.ShuntStatusFlag(status.Flags) == bpf.ShuntStatusFlagSTATUS_HANDED_OVER &&
			int32(coarse-status.Seen) < shortest && int32(c.TrackedUntil-coarse) > margin
		return !rests && needsAgent(status)
	}
}

// review does what one connection calls for.
func (h *HandOver) review(s slot) {
	left, sweep := h.left(s.Opened), h.sweepTime()
	switch youngTCP := s.Protocol == model.TCP && s.IsOpen() && !isTracked(s.status); {
	case !h.looksAfter(s.Zone):
	case left <= 0:
		h.expire(s)
	case youngTCP && s.Age < handOverAge:
		h.markDue(s.bucket)
	case youngTCP || s.Due:
		h.keep(s)
	case !s.HandedOver:
	case s.Protocol == model.UDP:
		if s.Tracked < min(left, 2*sweep) {
			h.keep(s)
		}
	// A busy connection's entry is only kept from running out. It is made exact when the connection comes to rest.
	case s.Tracked < left/2 || s.Idle >= sweep && (s.Tracked-left).Abs() > min(2*sweep, left/8)+time.Second:
		h.keep(s)
	}
}

// expire forgets a connection, unless a packet has just come. Conntrack's entry may have longer to live than it should.
func (h *HandOver) expire(s slot) {
	switch {
	case s.Protocol == model.TCP && (s.PickedUp || s.IsBound() || s.HandedOver && s.Tracked > time.Second):
		h.queue(write{slot: s, timeout: time.Second, release: true})
	case h.swap(s, s.status, bpf.ShuntStatus{}):
		h.uncount(s, s.status)
	default:
		h.changed++
	}
}

func (h *HandOver) uncount(s slot, old bpf.ShuntStatus) {
	if isOpen(old) && !isTracked(old) {
		atomic.AddInt32(&h.zones[s.Zone].Untracked, -1)
	}
}

// dueBuckets returns the half of the bytes that is for its zones.
func (h *HandOver) dueBuckets() []uint64 {
	if h.routers {
		return h.due[len(h.due)/2:]
	}
	return h.due[:len(h.due)/2]
}

func (h *HandOver) markDue(bucket int) { atomic.OrUint64(&h.dueBuckets()[bucket/8], 1<<(bucket%8*8)) }

// Round hands over what is due, and goes over the part of the table that elapsed calls for.
func (h *HandOver) Round(elapsed time.Duration) error {
	now, words := monotonic(), h.dueBuckets()
	wanted := h.mayNeedReview(now)
	for i := nextSet(words, 0); i < len(words); i = nextSet(words, i+1) {
		for bucket, due := i*8, atomic.SwapUint64(&words[i], 0); due != 0; bucket, due = bucket+1, due>>8 {
			if due&0xff != 0 {
				h.visit(bucket, now, wanted, h.review)
			}
		}
	}
	h.flush()
	for range min(len(h.buckets), 1+int(time.Duration(len(h.buckets))*elapsed/h.sweepTime())) {
		h.visit(h.swept, now, wanted, h.review)
		h.swept = (h.swept + 1) & (len(h.buckets) - 1)
	}
	return h.finish()
}

// nextSet returns the index of the next word that has a byte set. The library's search takes many words in one step.
func nextSet(words []uint64, index int) int {
	if index == len(words) {
		return index
	}
	at := bytes.IndexByte(unsafe.Slice((*byte)(unsafe.Pointer(&words[index])), 8*(len(words)-index)), 1)
	if at < 0 {
		return len(words)
	}
	return index + at/8
}

// Release gives conntrack every connection of the zones that are picked, and forgets them. None opens there until the
// zone is trusted again. If it fails, those that conntrack lacks stay in the table.
func (h *HandOver) Release(picked func(model.Zone) bool) error {
	opened := map[model.Zone]uint32{}
	for zone := range model.Zone(len(h.zones)) {
		if h.looksAfter(zone) && picked(zone) {
			opened[zone] = 0
			h.Distrust(zone)
		}
	}
	time.Sleep(graceTime)
	for zone := range opened {
		opened[zone] = atomic.LoadUint32(&h.zones[zone].Opened)
	}
	err := h.releaseEach(picked)
	for zone, count := range opened {
		h.Distrust(zone)
		if err == nil {
			atomic.StoreUint32(&h.zones[zone].Released, count)
		}
	}
	return err
}

func (h *HandOver) releaseEach(picked func(model.Zone) bool) error {
	for range 10 {
		now := monotonic()
		h.changed = 0
		for bucket := range h.buckets {
			h.visit(bucket, now, everyEntry, func(s slot) {
				switch left := h.left(s.Opened); {
				case !h.looksAfter(s.Zone) || !picked(s.Zone):
				// The last ACK of one that has just closed may still be on its way, and a FIN that has had none will come again.
				case left <= 0 || !needsAgent(s.status) && s.Idle > restTime && (s.State != maps.Closed || !s.Unanswered):
					h.expire(s)
				default:
					h.queue(write{slot: s, timeout: left, release: true})
				}
			})
		}
		if err := h.finish(); err != nil || h.changed == 0 {
			return err
		}
	}
	return errors.New("connections keep changing while they are written into conntrack")
}

func (h *HandOver) finish() (err error) {
	h.flush()
	err, h.err = h.err, nil
	return err
}

func (w write) connection() conntrack.Connection {
	return conntrack.Connection{
		Zone: w.into, Tuple: w.Tuple, State: conntrackStates[w.State], Timeout: w.timeout, Known: w.HandedOver,
		Replied: w.State != maps.SynSent && w.State != maps.UDPUnreplied,
		Assured: w.State == maps.Established || w.State == maps.HalfClosed || w.State == maps.UDPStream,
	}
}

func (h *HandOver) flush() {
	if h.routers {
		h.flushIntoRouters()
	} else {
		h.flushIntoZones()
	}
	h.pending = h.pending[:0]
}

// put stores connections, and records that conntrack has them.
func (h *HandOver) put(table *conntrack.Table, writes []write, connection func(write) conntrack.Connection, resolve func(*write) error) {
	now := monotonic()
	for _, w := range h.store(table, writes, connection, resolve) {
		if !w.IsBound() {
			h.buckets[w.bucket].Connection[w.way].TrackedUntil = maps.Coarse(now + w.timeout)
		}
		h.record(w)
	}
}

// store writes connections into a table, and returns those that are there. resolve is for one that meets an entry.
func (h *HandOver) store(table *conntrack.Table, writes []write, connection func(write) conntrack.Connection, resolve func(*write) error) (stored []write) {
	connections := make([]conntrack.Connection, len(writes))
	for i, w := range writes {
		connections[i] = connection(w)
	}
	for i, err := range table.Put(connections) {
		w := writes[i]
		if errors.Is(err, unix.EEXIST) || errors.Is(err, unix.EBUSY) || errors.Is(err, unix.ENOENT) {
			err = resolve(&w)
		}
		if err != nil {
			h.err = cmp.Or(h.err, fmt.Errorf("give conntrack the connection from %s to %s: %w", w.Source, w.Destination, err))
			continue
		}
		stored = append(stored, w)
	}
	return stored
}

// resolve deals with an entry that conntrack has already. No UDP connection opens while conntrack may have it, and a
// whole handshake proves that a TCP one is new, so the table is right. The exception is a SYN that has gone
// unanswered, which may be a stray in a connection of conntrack's.
func (h *HandOver) resolve(w *write) error {
	entry, found, err := h.table.Get(w.into, w.Tuple)
	want := w.connection()
	switch {
	case err != nil:
		return err
	case !found:
	case entry.State == conntrack.Established && !want.Assured && !w.HandedOver:
		w.release = true
		return nil
	case entry.Original != w.Tuple:
		if err := h.table.Delete(entry); err != nil {
			return err
		}
	default:
		// Conntrack never forgets either.
		want.Replied, want.Assured = want.Replied || entry.Replied, want.Assured || entry.Assured
	}
	want.Known = true
	return h.table.Put([]conntrack.Connection{want})[0]
}

// record notes in the table that conntrack has a connection. One that has moved on meanwhile is due again.
func (h *HandOver) record(w write) {
	const handedOver, due = uint8(bpf.ShuntStatusFlagSTATUS_HANDED_OVER), uint8(bpf.ShuntStatusFlagSTATUS_DUE)
	for {
		old := h.status(w.bucket, w.way)
		if old.Tag != w.status.Tag || maps.State(old.State) < maps.Closed {
			return
		}
		// A packet may have revived a connection that was written as about to expire.
		moved := old.State != w.status.State || old.Seen != w.status.Seen && w.Idle >= min(restTime, h.sweepTime())
		next := old
		switch {
		case moved:
			next.Flags |= handedOver | due
		case w.release:
			next = bpf.ShuntStatus{}
		default:
			next.Flags = next.Flags&^due | handedOver
		}
		if !h.swap(w.slot, old, next) {
			continue
		}
		h.uncount(w.slot, old)
		if moved {
			h.changed++
			h.markDue(w.bucket)
		}
		return
	}
}

// releaseAll also closes the table.
func releaseAll(c *Connections) error {
	h := HandOver{Connections: c}
	defer h.Close()
	if c.opening.Hint == 0 {
		return nil
	}
	var err error
	h.Timeouts, err = conntrack.ReadTimeouts()
	if err == nil {
		err = h.Release(func(model.Zone) bool { return true })
	}
	if err != nil {
		return fmt.Errorf("hand the open connections over to conntrack: %w", err)
	}
	return releaseRouters(&HandOver{Connections: c, routers: true, Timeouts: h.Timeouts})
}

// HandOverAll gives conntrack every connection that the programs under pinPath have opened, whichever build they are
// of. It needs no agent, and does nothing if no programs are loaded.
func HandOverAll(pinPath string) error {
	c, err := OpenConnections(pinPath)
	if errors.Is(err, ErrNotLoaded) {
		return nil
	}
	if err != nil {
		return err
	}
	return releaseAll(c)
}
