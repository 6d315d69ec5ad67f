package flows

// MeterID is the number of an OpenFlow meter. Zero stands for none.
type MeterID uint32

// Meters are the meters that limit a port's packet rate.
type Meters struct{ Egress, Ingress MeterID }

// QoS returns the flows that mark, queue and meter a port's packets. They admit nothing: the first two kinds note in a
// register that they have acted, and hand the packet back to the table that it came from.
func (b Integration) QoS(p Port, meters Meters) []Flow {
	var flows []Flow
	once := func(rank priority, done register, ether etherType, do action) {
		flows = append(flows, flow(tableInput, rank, match{inPort: p.OFPort, unset: done, ether: ether},
			actionf("set_field:1->reg%d", done), do, resubmit(tableInput)))
	}
	if p.QoS.MarkDSCP {
		for _, ip := range ipTypes {
			once(priorityMarkDSCP, regMarked, ip, actionf("set_field:%d->ip_dscp", p.QoS.DSCP))
		}
	}
	if p.QoS.MinKbps != 0 {
		// The queue has the port's number, and stays with the packet across patch ports.
		once(prioritySetQueue, regQueued, "", actionf("set_queue:%d", p.OFPort))
	}

	meter := func(id MeterID, m match) {
		if id != 0 {
			flows = append(flows, flow(tablePacketRate, priorityMeter, m, actionf("meter:%d", id), resubmit(tableClassify)))
		}
	}
	// A match on the source MAC would let the port get round its limit by an address pair.
	meter(meters.Egress, match{inPort: p.OFPort})
	meter(meters.Ingress, match{vlan: tagged(p.VLAN), dstMAC: mac(p.MAC)})
	return flows
}
