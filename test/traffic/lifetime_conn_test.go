//go:build e2e

package traffic_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"shunt/lab"
)

// A way leads from a client to a server of one twin.
type way string

const (
	withinNetwork way = "within the network"
	throughSNAT   way = "through SNAT"
	toFloatingIP  way = "to the floating IP"
)

// A side is an end of a connection.
type side int

const (
	clientSide side = iota
	serverSide
)

func (s side) other() side    { return 1 - s }
func (s side) String() string { return [...]string{"client", "server"}[s] }

// arrivalLimit is how long a message may take. TCP retransmits several times meanwhile.
const arrivalLimit = 15 * time.Second

// A scriptedConn is a connection with both ends in the test's hands. Nothing passes that the test does not send.
type scriptedConn struct {
	ctx    context.Context
	way    way
	port   uint16
	places [2]*lab.Namespace
	// from is the client's address, to the one that it calls, and at the server's.
	from, to, at netip.AddrPort
	ends         [2]net.Conn
}

// prepare returns a connection that is not open yet. It is closed when ctx ends.
func (n *twin) prepare(ctx context.Context, way way, port uint16) *scriptedConn {
	c := &scriptedConn{ctx: ctx, way: way, port: port, places: [2]*lab.Namespace{n.client, n.server}}
	from, to, at := netip.IPv4Unspecified(), n.serverIP, n.serverIP
	switch way {
	case throughSNAT:
		c.places[serverSide], to, at = n.outside, n.outsideIP, n.outsideIP
	case toFloatingIP:
		c.places[clientSide], from, to = n.outside, n.outsideIP, n.floatingIP
	}
	c.from, c.to, c.at = netip.AddrPortFrom(from, port+20000), netip.AddrPortFrom(to, port), netip.AddrPortFrom(at, port)
	return c
}

func (c *scriptedConn) keep(s side, conn net.Conn) {
	c.ends[s] = conn
	context.AfterFunc(c.ctx, func() { conn.Close() })
}

func (c *scriptedConn) openTCP() error {
	var listener net.Listener
	if err := c.places[serverSide].Do(func() (err error) {
		config := net.ListenConfig{KeepAlive: -1}
		config.SetMultipathTCP(false)
		listener, err = config.Listen(c.ctx, "tcp4", c.at.String())
		return err
	}); err != nil {
		return err
	}
	defer listener.Close()
	ctx, cancel := context.WithTimeout(c.ctx, arrivalLimit)
	defer cancel()
	// A socket that was just closed holds its port until its last segment is acknowledged.
	if err := lab.Await(ctx, func() error {
		conn, err := c.places[clientSide].DialWith(ctx, &net.Dialer{KeepAlive: -1, LocalAddr: net.TCPAddrFromAddrPort(c.from)}, "tcp4", c.to.String())
		if err == nil {
			c.keep(clientSide, conn)
		}
		return err
	}); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	conn, err := listener.Accept()
	if err == nil {
		c.keep(serverSide, conn)
	}
	return err
}

// openUDP sends the first datagram, and has the server answer to where it came from.
func (c *scriptedConn) openUDP() error {
	listener, err := c.places[serverSide].ListenPacket("udp4", c.at.String())
	if err != nil {
		return err
	}
	defer listener.Close()
	conn, err := c.places[clientSide].DialWith(c.ctx, &net.Dialer{LocalAddr: net.UDPAddrFromAddrPort(c.from)}, "udp4", c.to.String())
	if err != nil {
		return err
	}
	c.keep(clientSide, conn)
	if err := errors.Join(c.write(clientSide, 10), listener.SetDeadline(time.Now().Add(arrivalLimit))); err != nil {
		return err
	}
	_, client, err := listener.ReadFrom(make([]byte, 10))
	if err := errors.Join(err, listener.Close()); err != nil {
		return err
	}
	if conn, err = c.places[serverSide].DialWith(c.ctx, &net.Dialer{LocalAddr: net.UDPAddrFromAddrPort(c.at)}, "udp4", client.String()); err == nil {
		c.keep(serverSide, conn)
	}
	return err
}

func (c *scriptedConn) write(from side, size int) error {
	_, err := c.ends[from].Write(make([]byte, size))
	return err
}

func (c *scriptedConn) read(at side, size int) error {
	if err := c.ends[at].SetReadDeadline(time.Now().Add(arrivalLimit)); err != nil {
		return err
	}
	_, err := io.ReadFull(c.ends[at], make([]byte, size))
	return err
}

func (c *scriptedConn) carry(from side, size int) error {
	if err := c.write(from, size); err != nil {
		return err
	}
	return c.read(from.other(), size)
}

// talk makes round trips, with pauses in which a router's translation can be looked up.
func (c *scriptedConn) talk(rounds int) error {
	for range rounds {
		if err := errors.Join(c.carry(clientSide, 100), c.carry(serverSide, 100)); err != nil {
			return err
		}
		time.Sleep(40 * time.Millisecond)
	}
	return nil
}

func (c *scriptedConn) wantError(at side, want error) error {
	if err := c.read(at, 1); !errors.Is(err, want) {
		return fmt.Errorf("the %s read %w instead of %w", at, err, want)
	}
	return nil
}

func (c *scriptedConn) finish(first side) error {
	if err := errors.Join(c.ends[first].Close(), c.wantError(first.other(), io.EOF)); err != nil {
		return err
	}
	return c.ends[first.other()].Close()
}

func (c *scriptedConn) halfClose(from side) error {
	return errors.Join(c.ends[from].(*net.TCPConn).CloseWrite(), c.wantError(from.other(), io.EOF))
}

func (c *scriptedConn) reset(from side) error {
	return errors.Join(c.ends[from].(*net.TCPConn).SetLinger(0), c.ends[from].Close(), c.wantError(from.other(), syscall.ECONNRESET))
}

func (c *scriptedConn) control(at side, set func(fd int) error) error {
	raw, err := c.ends[at].(syscall.Conn).SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) { err = set(int(fd)) })
	return errors.Join(controlErr, err)
}

// deafen has an end lose all that reaches it.
func (c *scriptedConn) deafen(at side) error {
	return c.control(at, func(fd int) error {
		dropAll := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}
		return unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: 1, Filter: &dropAll})
	})
}

// lose has a message arrive only when it has been sent several times.
func (c *scriptedConn) lose(from side) error {
	if err := errors.Join(c.deafen(from.other()), c.write(from, 500)); err != nil {
		return err
	}
	time.Sleep(500 * time.Millisecond)
	hear := func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DETACH_FILTER, 0) }
	return errors.Join(c.control(from.other(), hear), c.read(from.other(), 500))
}

// vanish silences an end for good. The other sends, repeats itself and gives up without a word.
func (c *scriptedConn) vanish(gone side) error {
	giveUpSoon := func(fd int) error { return unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, 900) }
	sender := gone.other()
	return errors.Join(c.deafen(gone), c.control(sender, giveUpSoon), c.write(sender, 500), c.wantError(sender, syscall.ETIMEDOUT))
}

// stray sends a segment in an end's name, with a sequence number that is off by offset. Both ends ignore it. An ACK
// without a number gets the right one.
func (c *scriptedConn) stray(from side, segment layers.TCP, offset int32) error {
	const receiveQueue, sendQueue = 1, 2
	if err := c.control(from, func(fd int) error {
		err := unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_REPAIR, unix.TCP_REPAIR_ON)
		next := func(queue int) uint32 {
			chooseErr := unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_REPAIR_QUEUE, queue)
			number, readErr := unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_QUEUE_SEQ)
			err = errors.Join(err, chooseErr, readErr)
			return uint32(number)
		}
		if segment.ACK && segment.Ack == 0 {
			segment.Ack = next(receiveQueue)
		}
		segment.Seq = next(sendQueue) + uint32(offset)
		// The end of a repair clears SO_REUSEADDR, without which a server could not listen on its port again.
		return errors.Join(err, unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_REPAIR, unix.TCP_REPAIR_OFF_NO_WP),
			unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1))
	}); err != nil {
		return err
	}
	end := c.ends[from]
	return sendSegment(c.places[from], end.LocalAddr().(*net.TCPAddr).AddrPort(), end.RemoteAddr().(*net.TCPAddr).AddrPort(), segment)
}

// strayACK calls the server as if the connection were open.
func (c *scriptedConn) strayACK() error {
	return sendSegment(c.places[clientSide], c.from, c.to, layers.TCP{ACK: true, Seq: 1, Ack: 1})
}

func sendSegment(at *lab.Namespace, from, to netip.AddrPort, segment layers.TCP) error {
	raw, err := at.ListenPacket("ip4:tcp", from.Addr().String())
	if err != nil {
		return err
	}
	defer raw.Close()
	segment.SrcPort, segment.DstPort, segment.Window = layers.TCPPort(from.Port()), layers.TCPPort(to.Port()), 512
	buffer := gopacket.NewSerializeBuffer()
	if err := errors.Join(
		segment.SetNetworkLayerForChecksum(&layers.IPv4{SrcIP: from.Addr().AsSlice(), DstIP: to.Addr().AsSlice()}),
		gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, &segment),
	); err != nil {
		return err
	}
	_, err = raw.WriteTo(buffer.Bytes(), &net.IPAddr{IP: to.Addr().AsSlice()})
	return err
}
