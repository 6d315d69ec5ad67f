package ovs

import (
	"encoding/binary"
	"io"
)

// Flows are written and read by ovs-ofctl. It is too slow for counting them and cannot answer packets, so those few
// messages are sent in OpenFlow 1.4 itself.
const (
	openFlowVersion = 5
	headerLength    = 8

	typeHello, typeError, typeEchoRequest, typeEchoReply    = 0, 1, 2, 3
	typeGetConfigRequest, typeGetConfigReply, typeSetConfig = 7, 8, 9
	typePacketIn, typePacketOut                             = 10, 13
	typeMultipartRequest, typeMultipartReply                = 18, 19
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
