package ovs

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"shunt/agent/ovs/vswitch"
	"shunt/flows"
)

var dropMeter = regexp.MustCompile(`^(pktps|kbps) (?:burst )?(?:stats )?bands= type=drop rate=(\d+)(?: burst_size=(\d+))?$`)

// Meters returns a bridge's meters. One of any other kind than Meter has the zero value.
func (s *Switchd) Meters(ctx context.Context, bridge string) (map[flows.MeterID]vswitch.Meter, error) {
	dump, err := s.ofctl(ctx, nil, readProtocols, "dump-meters", s.socket(bridge))
	if err != nil {
		return nil, fmt.Errorf("read the meters of %s: %w", bridge, err)
	}
	return parseMeters(dump), nil
}

func parseMeters(dump string) map[flows.MeterID]vswitch.Meter {
	meters := map[flows.MeterID]vswitch.Meter{}
	for _, text := range strings.Split(dump, "meter=")[1:] {
		text, _, _ = strings.Cut(text, "OFPST_") // A long dump comes in several replies, each with a heading.
		number, config, _ := strings.Cut(strings.Join(strings.Fields(text), " "), " ")
		id, err := strconv.ParseUint(number, 10, 32)
		if err != nil {
			continue // The switch's own meters have names.
		}
		var meter vswitch.Meter
		if match := dropMeter.FindStringSubmatch(config); match != nil {
			// The pattern admits only digits, and OVS prints no number that is too large for its field.
			rate, _ := strconv.ParseUint(match[2], 10, 32)
			burst, _ := strconv.ParseUint("0"+match[3], 10, 32)
			meter = vswitch.Meter{Rate: uint32(rate), Burst: uint32(burst), Kilobits: match[1] == "kbps"}
		}
		meters[flows.MeterID(id)] = meter
	}
	return meters
}

// MeterCommand says what a MeterChange does.
type MeterCommand uint16

// The commands. Altering a meter does not disturb the flows that use it. Deleting one deletes them too.
const (
	AddMeter MeterCommand = iota
	AlterMeter
	DeleteMeter
)

// MeterChange is a change to one meter.
type MeterChange struct {
	Command MeterCommand
	ID      flows.MeterID
	vswitch.Meter
}

func (c MeterChange) message() []byte {
	const kilobits, packets, burst, dropBand, bandLength = 1, 2, 4, 1, 16
	flags := uint32(packets)
	if c.Kilobits {
		flags = kilobits
	}
	if c.Burst != 0 {
		flags |= burst
	}
	words := []uint32{uint32(c.Command)<<16 | flags, uint32(c.ID), dropBand<<16 | bandLength, c.Rate, c.Burst, 0}
	if c.Command == DeleteMeter {
		words = words[:2]
	}
	var message []byte
	for _, word := range words {
		message = binary.BigEndian.AppendUint32(message, word)
	}
	return message
}

// ChangeMeters makes changes over one connection, and returns why the bridge has refused some. After an error, any of
// them may have been made.
func (s *Switchd) ChangeMeters(ctx context.Context, bridge string, changes []MeterChange) (refused map[flows.MeterID]error, err error) {
	if len(changes) == 0 {
		return nil, nil
	}
	messages := make([][]byte, len(changes))
	for i, change := range changes {
		messages[i] = change.message()
	}
	refused = map[flows.MeterID]error{}
	err = s.converse(ctx, bridge, typeMeterMod, messages, func(_ uint8, i int, body []byte) error {
		refused[changes[i].ID] = fmt.Errorf("change meter %d of %s: %w", changes[i].ID, bridge, switchError(body))
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("change the meters of %s: %w", bridge, err)
	}
	return refused, nil
}

func (t *Txn) recordMeters(p vswitch.ShapedPort) {
	if records := p.MeterRecords(); len(records) > 0 {
		t.alters(p.Interface, "meters"+cmp.Or(describeKeys("other_config", records), " removed"))
		t.setConfig("Port", where("_uuid", uuid(p.Port.Row)), records)
	}
}
