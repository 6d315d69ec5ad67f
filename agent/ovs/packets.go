package ovs

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"shunt/agent/model"
	"shunt/flows"
)

// packetTimeout is how long the daemon may take to answer a new connection, or to accept a packet.
const packetTimeout = 5 * time.Second

// PacketConn gets what a bridge's flows send to the controller, and sends packets out of its ports. It is one of the
// bridge's management connections, so the Controller row is not involved, and Fence ends it.
type PacketConn struct{ conn net.Conn }

// PacketIn is a frame that a flow has sent to the controller.
type PacketIn struct {
	Table     flows.TableID
	Port      model.OFPort
	Registers flows.Registers
	Frame     []byte
}

// DialPackets connects to a bridge, for the packets that flows send to one controller. Those that name none are for zero.
func (s *Switchd) DialPackets(ctx context.Context, bridge string, controller uint16) (*PacketConn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", s.socketPath(bridge))
	if err != nil {
		return nil, fmt.Errorf("connect to %s: %w", bridge, err)
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	c := &PacketConn{conn}
	if err := errors.Join(conn.SetReadDeadline(time.Now().Add(packetTimeout)), c.subscribe(controller), conn.SetReadDeadline(time.Time{})); err != nil {
		conn.Close()
		return nil, fmt.Errorf("ask %s for its packets: %w", bridge, err)
	}
	return c, nil
}

// subscribe sets miss_send_len, without which a management connection gets no packets. The same message sets how the
// whole bridge treats fragments, so that is read first.
func (c *PacketConn) subscribe(controller uint16) error {
	const wholePackets, nicira, setControllerID = 0xffff, 0x2320, 20
	identity := binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, nicira<<32|setControllerID), uint64(controller))
	if err := errors.Join(c.write(typeHello, nil), c.write(typeExperimenter, identity), c.write(typeGetConfigRequest, nil)); err != nil {
		return err
	}
	config, err := c.next(typeGetConfigReply)
	if err != nil {
		return err
	}
	if len(config) < 2 {
		return io.ErrUnexpectedEOF
	}
	return c.write(typeSetConfig, binary.BigEndian.AppendUint16(config[:2], wholePackets))
}

// Close ends a Read that is waiting.
func (c *PacketConn) Close() { c.conn.Close() }

// Read waits for a packet. Only one goroutine may call it.
func (c *PacketConn) Read() (PacketIn, error) {
	body, err := c.next(typePacketIn)
	if err != nil {
		return PacketIn{}, err
	}
	return parsePacketIn(body)
}

// next returns the body of the next message of a type. It skips errors, which can only be about a packet that was sent.
func (c *PacketConn) next(wanted uint8) ([]byte, error) {
	for {
		kind, id, body, err := readMessage(c.conn)
		if err == nil && kind == typeEchoRequest {
			err = c.writeWithID(typeEchoReply, id, body)
		}
		if err != nil || kind == wanted {
			return body, err
		}
	}
}

func parsePacketIn(body []byte) (PacketIn, error) {
	const tableAt, matchAt, padding = 7, 16, 2
	fields, rest, err := parseMatch(body[min(matchAt, len(body)):])
	if err != nil || len(rest) < padding {
		return PacketIn{}, io.ErrUnexpectedEOF
	}
	return PacketIn{Table: flows.TableID(body[tableAt]), Port: fields.inPort, Registers: fields.registers, Frame: rest[padding:]}, nil
}

type packetOut struct {
	Buffer, InPort uint32
	ActionsLength  uint16
	_              [6]byte
	// The rest is one action.
	Type, Length uint16
	Port         uint32
	_            [8]byte
}

// Send outputs a frame to a port, past all flows. It is safe for concurrent use.
func (c *PacketConn) Send(port model.OFPort, frame []byte) error {
	const noBuffer, controller, outputLength = 0xffffffff, 0xfffffffd, 16
	body, err := binary.Append(nil, binary.BigEndian, packetOut{
		Buffer: noBuffer, InPort: controller, ActionsLength: outputLength, Length: outputLength, Port: uint32(port),
	})
	if err != nil {
		return err
	}
	return c.write(typePacketOut, append(body, frame...))
}

func (c *PacketConn) write(kind uint8, body []byte) error { return c.writeWithID(kind, 0, body) }

// writeWithID closes the connection if it fails, since a part of the message may have been sent.
func (c *PacketConn) writeWithID(kind uint8, id uint32, body []byte) error {
	err := c.conn.SetWriteDeadline(time.Now().Add(packetTimeout))
	if err == nil {
		_, err = c.conn.Write(appendMessage(nil, kind, id, body))
	}
	if err != nil {
		c.Close()
	}
	return err
}
