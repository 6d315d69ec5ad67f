package ovs

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"

	"shunt/flows"
)

const multipartAggregate = 2

type aggregateRequest struct {
	openFlowHeader
	Kind        uint16
	_           [6]byte
	Table       uint8
	_           [3]byte
	Port, Group uint32
	_           [4]byte
	flows.Cookies
	MatchType, MatchLength uint16
	_                      [4]byte
}

// aggregateReply follows its header.
type aggregateReply struct {
	_              [8]byte
	Packets, Bytes uint64
	Flows          uint32
}

// CountFlows returns the number of a bridge's flows that have the cookie.
func (s *Switchd) CountFlows(ctx context.Context, bridge string, cookie flows.Cookie) (int, error) {
	counts, err := s.countFlows(ctx, bridge, cookie.Only())
	if err != nil {
		return 0, err
	}
	return counts[0], nil
}

// countFlows returns a number for each selection.
func (s *Switchd) countFlows(ctx context.Context, bridge string, selections ...flows.Cookies) (counts []int, err error) {
	ctx, done := s.patient(ctx)
	defer done()
	conn, err := new(net.Dialer).DialContext(ctx, "unix", s.socketPath(bridge))
	if err == nil {
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { conn.Close() })()
		counts, err = askAggregates(conn, selections)
	}
	if err != nil {
		return nil, fmt.Errorf("count the flows of %s: %w", bridge, cmp.Or(context.Cause(ctx), err))
	}
	return counts, nil
}

func askAggregates(conn io.ReadWriter, selections []flows.Cookies) (counts []int, err error) {
	const allTables, anyPort, anyGroup, oxm, emptyMatch = 0xff, 1<<32 - 1, 1<<32 - 1, 1, 4
	hello := openFlowHeader{Version: openFlowVersion, Type: typeHello, Length: headerLength}
	err = binary.Write(conn, binary.BigEndian, hello)
	for _, cookies := range selections {
		err = errors.Join(err, binary.Write(conn, binary.BigEndian, aggregateRequest{
			openFlowHeader: openFlowHeader{Version: openFlowVersion, Type: typeMultipartRequest, Length: uint16(binary.Size(aggregateRequest{}))},
			Kind:           multipartAggregate, Table: allTables, Port: anyPort, Group: anyGroup, Cookies: cookies,
			MatchType: oxm, MatchLength: emptyMatch,
		}))
	}
	for err == nil && len(counts) < len(selections) {
		var (
			kind uint8
			body []byte
		)
		if kind, _, body, err = readMessage(conn); err != nil {
			return nil, err
		}
		switch kind {
		case typeError:
			err = fmt.Errorf("the bridge answers with the OpenFlow error %.4x", body)
		case typeMultipartReply:
			var reply aggregateReply
			err = binary.Read(bytes.NewReader(body), binary.BigEndian, &reply)
			counts = append(counts, int(reply.Flows))
		}
	}
	return counts, err
}
