package ovs

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"

	"shunt/flows"
)

const multipartFlows, multipartMeters = 1, 9

// FlowCount is what one flow has matched. OVS adds the packets that its cache has served about twice a second.
type FlowCount struct {
	Priority  uint16
	Registers flows.Registers
	Packets   uint64
}

// FlowCounts reads the counters of one table.
func (s *Switchd) FlowCounts(ctx context.Context, bridge string, table flows.TableID) (counts []FlowCount, err error) {
	const anyPort, anyGroup, oxm, emptyMatch = 1<<32 - 1, 1<<32 - 1, 1, 4
	const lengthAt, priorityAt, packetsAt, matchAt = 0, 12, 32, 48
	// The request has the layout of that for a sum.
	request, err := binary.Append(nil, binary.BigEndian, aggregateRequest{
		Kind: multipartFlows, Table: uint8(table), Port: anyPort, Group: anyGroup, MatchType: oxm, MatchLength: emptyMatch,
	})
	if err != nil {
		return nil, err
	}
	err = s.askForEntries(ctx, bridge, request[headerLength:], lengthAt, matchAt, func(entry []byte) error {
		fields, _, err := parseMatch(entry[matchAt:])
		counts = append(counts, FlowCount{binary.BigEndian.Uint16(entry[priorityAt:]), fields.registers, binary.BigEndian.Uint64(entry[packetsAt:])})
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("read the counters of table %d of %s: %w", table, bridge, err)
	}
	return counts, nil
}

// MeterDrops returns how many packets each of a bridge's meters has dropped.
func (s *Switchd) MeterDrops(ctx context.Context, bridge string) (map[flows.MeterID]uint64, error) {
	const allMeters, lengthAt, bandsAt, bandLength = 1<<32 - 1, 4, 40, 16
	request := make([]byte, 2*multipartHeaderLength)
	binary.BigEndian.PutUint16(request, multipartMeters)
	binary.BigEndian.PutUint32(request[multipartHeaderLength:], allMeters)
	drops := map[flows.MeterID]uint64{}
	err := s.askForEntries(ctx, bridge, request, lengthAt, bandsAt, func(entry []byte) error {
		for bands := entry[bandsAt:]; len(bands) >= bandLength; bands = bands[bandLength:] {
			drops[flows.MeterID(binary.BigEndian.Uint32(entry))] += binary.BigEndian.Uint64(bands)
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("read the counters of the meters of %s: %w", bridge, err)
	}
	return drops, nil
}

// askForEntries sends a multipart request. Each entry of the reply has its length at lengthAt, and at least least bytes.
func (s *Switchd) askForEntries(ctx context.Context, bridge string, request []byte, lengthAt, least int, visit func(entry []byte) error) error {
	return s.converse(ctx, bridge, typeMultipartRequest, [][]byte{request}, func(kind uint8, _ int, body []byte) error {
		if kind == typeError {
			return switchError(body)
		}
		for body = body[min(multipartHeaderLength, len(body)):]; len(body) > 0; {
			if len(body) < least {
				return io.ErrUnexpectedEOF
			}
			length := int(binary.BigEndian.Uint16(body[lengthAt:]))
			if length < least || length > len(body) {
				return io.ErrUnexpectedEOF
			}
			if err := visit(body[:length]); err != nil {
				return err
			}
			body = body[length:]
		}
		return nil
	})
}
