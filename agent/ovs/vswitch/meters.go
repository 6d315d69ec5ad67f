package vswitch

import (
	"strconv"

	"shunt/flows"
)

// Meter drops the packets that exceed a rate.
type Meter struct {
	// Rate is in packets a second. Burst is in packets; zero leaves it to Open vSwitch.
	Rate, Burst uint32
}

// MeterKeys returns the keys of the port's other_config under which the stock agent records an interface's meters.
func (i Interface) MeterKeys() (egress, ingress string) {
	return string(i.PortID()) + "_egress", string(i.PortID()) + "_ingress"
}

// RecordedMeters returns the meters that an agent has noted on an interface's port.
func (i Interface) RecordedMeters() flows.Meters {
	read := func(key string) flows.MeterID {
		if id, err := strconv.ParseUint(i.Port.OtherConfig[key], 10, 32); err == nil {
			return flows.MeterID(id)
		}
		return 0
	}
	egress, ingress := i.MeterKeys()
	return flows.Meters{Egress: read(egress), Ingress: read(ingress)}
}
