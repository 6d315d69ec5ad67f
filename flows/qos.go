package flows

// MeterID is the number of an OpenFlow meter. Zero stands for none.
type MeterID uint32

// Meters are those that limit a port's packet rate, and its bandwidth.
type Meters struct{ Egress, Ingress, EgressBandwidth, IngressBandwidth MeterID }

// All returns the fields, in their order.
func (m *Meters) All() [4]*MeterID {
	return [...]*MeterID{&m.Egress, &m.Ingress, &m.EgressBandwidth, &m.IngressBandwidth}
}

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

	// A match on the source MAC would let the port get round its limit by an address pair.
	flows = append(flows, metered(match{inPort: p.OFPort}, meters.Egress, meters.EgressBandwidth)...)
	return append(flows, metered(match{vlan: tagged(p.VLAN), dstMAC: mac(p.MAC)}, meters.Ingress, meters.IngressBandwidth)...)
}

// metered leads packets through up to two meters. A flow can have only one.
func metered(m match, packets, bandwidth MeterID) []Flow {
	through := func(table TableID, id MeterID, next TableID) Flow {
		return flow(table, priorityMeter, m, actionf("meter:%d", id), resubmit(next))
	}
	switch {
	case packets == 0 && bandwidth == 0:
		return nil
	case packets == 0 || bandwidth == 0:
		return []Flow{through(tablePacketRate, max(packets, bandwidth), tableClassify)}
	default:
		return []Flow{through(tablePacketRate, packets, tableSecondMeter), through(tableSecondMeter, bandwidth, tableClassify)}
	}
}
