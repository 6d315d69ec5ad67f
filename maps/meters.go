package maps

import (
	"encoding/binary"
	"fmt"
	"math"
	"net/netip"

	"shunt/agent/model"
	"shunt/bpf"
)

// CompileMeters returns the entry for the metering labels of the router in a slot, or none if they have no rule.
func CompileMeters(meters []model.Meter, slot Slot) (map[Slot]bpf.ShuntMeterRules, error) {
	var rules []bpf.ShuntMeterRule
	for _, meter := range meters {
		for _, rule := range meter.Rules {
			compiled := bpf.ShuntMeterRule{Counter: uint64(meter.Counter), Crossing: bpf.ShuntCrossingCROSSING_INWARD, Excluded: rule.Excluded}
			if rule.Direction == model.Egress {
				compiled.Crossing = bpf.ShuntCrossingCROSSING_OUTWARD
			}
			compiled.Source, compiled.SourceMask = maskedIPv4(rule.Source)
			compiled.Destination, compiled.DestinationMask = maskedIPv4(rule.Destination)
			rules = append(rules, compiled)
		}
	}
	entry := bpf.ShuntMeterRules{Count: uint64(len(rules))}
	switch {
	case len(rules) == 0:
		return nil, nil
	case copy(entry.Rules[:], rules) < len(rules):
		return nil, fmt.Errorf("its labels have %d rules, of which the fast path would take %d", len(rules), len(entry.Rules))
	}
	return map[Slot]bpf.ShuntMeterRules{slot: entry}, nil
}

func maskedIPv4(prefix netip.Prefix) (address, mask [4]byte) {
	if prefix.Bits() > 0 {
		address = prefix.Masked().Addr().As4()
		binary.BigEndian.PutUint32(mask[:], math.MaxUint32<<(32-prefix.Bits()))
	}
	return address, mask
}
