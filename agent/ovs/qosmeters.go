package ovs

import (
	"cmp"
	"context"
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

// SetMeter adds a meter, or alters one that exists without disturbing the flows that use it.
func (s *Switchd) SetMeter(ctx context.Context, bridge string, id flows.MeterID, meter vswitch.Meter, exists bool) error {
	command, config := "add-meter", fmt.Sprintf("meter=%d,%s,band=type=drop,rate=%d", id, meter.Unit(), meter.Rate)
	if exists {
		command = "mod-meter"
	}
	if meter.Burst != 0 {
		config = fmt.Sprintf("burst,%s,burst_size=%d", config, meter.Burst)
	}
	if _, err := s.ofctl(ctx, nil, command, s.socket(bridge), config); err != nil {
		return fmt.Errorf("set meter %d of %s: %w", id, bridge, err)
	}
	return nil
}

// DeleteMeter deletes a meter. The switch deletes every flow that uses it too.
func (s *Switchd) DeleteMeter(ctx context.Context, bridge string, id flows.MeterID) error {
	if _, err := s.ofctl(ctx, nil, "del-meter", s.socket(bridge), fmt.Sprint("meter=", id)); err != nil {
		return fmt.Errorf("delete meter %d of %s: %w", id, bridge, err)
	}
	return nil
}

func (t *Txn) recordMeters(p vswitch.ShapedPort) {
	if records := p.MeterRecords(); len(records) > 0 {
		t.alters(p.Interface, "meters"+cmp.Or(describeKeys("other_config", records), " removed"))
		t.setConfig("Port", where("_uuid", uuid(p.Port.Row)), records)
	}
}
