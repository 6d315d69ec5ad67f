package maps

import (
	"crypto/sha256"
	"encoding/binary"
	"time"

	"shunt/agent/model"
	"shunt/bpf"
)

const (
	// streamWindow is STREAM_WINDOW.
	streamWindow = 1 << 22
	// bulk is far enough below 2 GiB that a stream needs a while from one to the other.
	bulk = 1 << 28
	// coarseShift is COARSE_SHIFT.
	coarseShift = 24
)

// Since returns how long ago the programs took a coarse time. now is read from CLOCK_MONOTONIC.
func Since(coarse uint32, now time.Duration) time.Duration {
	return time.Duration(max(0, int32(uint32(now>>coarseShift)-coarse))) << coarseShift
}

// RouterKey names a router in the maps, whichever agent wrote them. It is never zero.
type RouterKey uint32

// KeyOfRouter returns a router's key.
func KeyOfRouter(id model.RouterID) RouterKey {
	sum := sha256.Sum256([]byte(id))
	return RouterKey(max(1, binary.BigEndian.Uint32(sum[:])))
}

// Connection is what the programs have seen of an accelerated TCP connection, on both paths.
type Connection struct {
	// ID tells it from other connections, and from earlier ones with the same tuple.
	ID uint64
	// Progress differs whenever a segment has told something new.
	Progress   uint64
	Directions [2]Direction
	// Idle is the time since the last segment. It may be up to one lease too long.
	Idle time.Duration
	// Finishing says that an end has sent a FIN, and Reset that one has sent an RST.
	Finishing, Reset bool
	// Strays counts the FINs and RSTs whose sequence numbers did not fit.
	Strays uint32
	// Unanswered says that data has been sent again and is still not acknowledged. Data that was sent only once does
	// not count: its ACK has more likely come by a device without hooks.
	Unanswered bool
	// WindowClosed says that an end has acknowledged everything and takes no more.
	WindowClosed bool
	// Bulk says that a direction has carried hundreds of megabytes.
	Bulk bool
}

// Direction is one direction of a connection, as it enters the node.
type Direction struct {
	model.Tuple
	// Zone is that of the kernel's conntrack in which its port's firewall tracks it, or zero.
	Zone model.Zone
	// Router is the router that it crosses, or zero.
	Router RouterKey
}

// IsOpen reports whether an entry of the map "streams" is in use, by a connection that has not been closed in order.
func IsOpen(stream *bpf.ShuntStream) bool {
	return stream.Tag != 0 && stream.Flags&uint8(bpf.ShuntStreamFlagSTREAM_CLOSED) == 0
}

// DecodeConnection reads two entries of the map "streams" that answer each other.
func DecodeConnection(a, b *bpf.ShuntStream, now time.Duration) Connection {
	flags := bpf.ShuntStreamFlag(a.Flags | b.Flags)
	c := Connection{
		ID: a.Tag ^ b.Tag ^ (uint64(a.First)<<32 | uint64(b.First)), Idle: min(Since(a.Seen, now), Since(b.Seen, now)), Strays: a.Strays + b.Strays,
		Finishing: flags&bpf.ShuntStreamFlagSTREAM_FIN != 0, Reset: flags&bpf.ShuntStreamFlagSTREAM_RESET != 0,
	}
	for i, pair := range [...][2]*bpf.ShuntStream{{a, b}, {b, a}} {
		stream, peer := pair[0], pair[1]
		direction := Direction{Tuple: model.Tuple{Protocol: model.TCP}, Router: RouterKey(stream.Router)}
		direction.Source, direction.Destination = decodeEndpoints(stream.Tuple)
		if !stream.Zone.Userspace {
			direction.Zone = model.Zone(stream.Zone.Id)
		}
		c.Directions[i] = direction

		// Some keep-alives repeat one byte that was acknowledged long ago.
		inFlight := stream.End - peer.Ack
		c.Unanswered = c.Unanswered || inFlight > 0 && inFlight < streamWindow && (stream.Repeated > 1 || uint32(stream.Repeated) == inFlight)
		c.WindowClosed = c.WindowClosed || peer.WindowClosed && inFlight <= 1
		c.Bulk = c.Bulk || stream.End-stream.First+streamWindow >= bulk
		for _, word := range [...]uint32{stream.End, stream.Ack, stream.Seen, uint32(stream.Repeated)<<8 | uint32(stream.Flags)} {
			c.Progress = (c.Progress + uint64(word)) * 0x9e3779b97f4a7c15
		}
	}
	if c.WindowClosed {
		c.Progress++
	}
	return c
}
