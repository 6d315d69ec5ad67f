package vswitch

import (
	"maps"
	"slices"
	"strconv"

	"shunt/agent/model"
	"shunt/flows"
)

// Meter drops the packets that exceed a rate.
type Meter struct {
	// Rate is for a second. A Burst of zero leaves it to Open vSwitch.
	Rate, Burst uint32
	// Kilobits says that both count those, and not packets.
	Kilobits bool
}

// PortMeter is a meter that limits some of a port's packets.
type PortMeter struct {
	Meter
	Port model.PortID
}

// Unit returns the meter's unit as ovs-ofctl spells it.
func (m Meter) Unit() string {
	if m.Kilobits {
		return "kbps"
	}
	return "pktps"
}

// meterKeys returns the keys of the port's other_config under which stock agents record each of Meters.All. Zed's, which
// has only packet rates, are the second ones.
func (i Interface) meterKeys() [4][]string {
	egress, ingress := string(i.PortID())+"_egress", string(i.PortID())+"_ingress"
	return [...][]string{{"pps_" + egress, egress}, {"pps_" + ingress, ingress}, {"bps_" + egress}, {"bps_" + ingress}}
}

// RecordedMeters returns the meters that an agent has noted on an interface's port.
func (i Interface) RecordedMeters() (meters flows.Meters) {
	for n, keys := range i.meterKeys() {
		for _, key := range slices.Backward(keys) {
			if id, err := strconv.ParseUint(i.Port.OtherConfig[key], 10, 32); err == nil {
				*meters.All()[n] = flows.MeterID(id)
			}
		}
	}
	return meters
}

// MeterRecords returns the keys of the port's other_config that have to change. An empty value stands for an absent key.
func (p ShapedPort) MeterRecords() map[string]string {
	records := map[string]string{}
	for n, keys := range p.meterKeys() {
		for _, key := range keys {
			records[key] = ""
		}
		id := *p.Meters.All()[n]
		if id == 0 {
			continue
		}
		value := strconv.FormatUint(uint64(id), 10)
		// The server of 2023.1 looks like Zed's, so there a record that exists shows which key is read. A new one gets both.
		holds := func(key string) bool { return p.Port.OtherConfig[key] == value }
		if p.Release > model.Release2023_1 {
			keys = keys[:1]
		} else if slices.ContainsFunc(keys, holds) {
			keys = slices.DeleteFunc(keys, func(key string) bool { return !holds(key) })
		}
		for _, key := range keys {
			records[key] = value
		}
	}
	maps.DeleteFunc(records, func(key, value string) bool { return p.Port.OtherConfig[key] == value })
	return records
}
