package ovs

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"sync"

	"shunt/agent/model"
	"shunt/flows"
)

// Flows are written and read by ovs-ofctl. It is too slow for counters, takes a process for each meter and cannot answer
// packets, so those few messages are sent in OpenFlow 1.4 itself.
const (
	openFlowVersion                     = 5
	headerLength, multipartHeaderLength = 8, 8

	typeHello, typeError, typeEchoRequest, typeEchoReply    = 0, 1, 2, 3
	typeExperimenter                                        = 4
	typeGetConfigRequest, typeGetConfigReply, typeSetConfig = 7, 8, 9
	typePacketIn, typePacketOut                             = 10, 13
	typeMultipartRequest, typeMultipartReply                = 18, 19
	typeBarrierRequest, typeBarrierReply                    = 20, 21
	typeMeterMod                                            = 29
)

type openFlowHeader struct {
	Version, Type uint8
	Length        uint16
	ID            uint32
}

func readMessage(conn io.Reader) (kind uint8, id uint32, body []byte, err error) {
	var header openFlowHeader
	if err := binary.Read(conn, binary.BigEndian, &header); err != nil {
		return 0, 0, nil, err
	}
	body = make([]byte, max(header.Length, headerLength)-headerLength)
	_, err = io.ReadFull(conn, body)
	return header.Type, header.ID, body, err
}

func appendMessage(b []byte, kind uint8, id uint32, body []byte) []byte {
	b = binary.BigEndian.AppendUint16(append(b, openFlowVersion, kind), uint16(headerLength+len(body)))
	return append(binary.BigEndian.AppendUint32(b, id), body...)
}

// switchError is the body of an error message, which begins with a type and a code.
type switchError []byte

func (e switchError) Error() string {
	return fmt.Sprintf("the bridge answers with the OpenFlow error %.4x", []byte(e))
}

// converse sends a bridge requests of one type, and returns once it has handled them all. visit gets each error and each
// multipart reply, with the index of its request.
func (s *Switchd) converse(ctx context.Context, bridge string, kind uint8, requests [][]byte, visit func(kind uint8, request int, body []byte) error) error {
	ctx, done := s.patient(ctx)
	defer done()
	conn, err := new(net.Dialer).DialContext(ctx, "unix", s.socketPath(bridge))
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	var writer sync.WaitGroup
	defer writer.Wait()
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	messages := appendMessage(nil, typeHello, 0, nil)
	for i, body := range requests {
		messages = appendMessage(messages, kind, uint32(i), body)
	}
	// The bridge stops reading while its answers are not read. If the write fails, so does the next read.
	writer.Go(func() { _, _ = conn.Write(appendMessage(messages, typeBarrierRequest, 0, nil)) })
	for {
		kind, id, body, err := readMessage(conn)
		switch {
		case err != nil:
			return cmp.Or(context.Cause(ctx), err)
		case kind == typeBarrierReply:
			return nil
		case (kind == typeError || kind == typeMultipartReply) && id < uint32(len(requests)):
			if err := visit(kind, int(id), body); err != nil {
				return err
			}
		}
	}
}

// matchFields are those of a match that the agent reads.
type matchFields struct {
	inPort    model.OFPort
	registers flows.Registers
}

// parseMatch also returns what follows the match and its padding.
func parseMatch(b []byte) (m matchFields, rest []byte, _ error) {
	const headerSize, inPortField, firstRegister, fieldShift = 4, 0x80000004, 0x00010004, 9
	if len(b) < headerSize {
		return m, nil, io.ErrUnexpectedEOF
	}
	length := int(binary.BigEndian.Uint16(b[2:]))
	padded := (length + 7) / 8 * 8
	if padded > len(b) {
		return m, nil, io.ErrUnexpectedEOF
	}
	for at := headerSize; at+headerSize+4 <= length; at += headerSize + int(b[at+3]) {
		field, value := binary.BigEndian.Uint32(b[at:]), binary.BigEndian.Uint32(b[at+headerSize:])
		if number := field >> fieldShift % uint32(len(m.registers)); field == firstRegister|number<<fieldShift {
			m.registers[number] = value
		} else if field == inPortField {
			m.inPort = model.OFPort(value)
		}
	}
	return m, b[padded:], nil
}
