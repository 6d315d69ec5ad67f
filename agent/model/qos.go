package model

// QoS is what a QoS policy asks for one port. The zero value asks for nothing.
type QoS struct {
	// Egress limits what the port sends, and Ingress what it receives.
	Egress, Ingress QoSLimit
	// MinKbps is the share of a physical network's link that is kept for what the port sends, in kbit/s.
	MinKbps uint32
	// MarkDSCP says that every IPv4 and IPv6 packet from the port gets DSCP, which may be zero. ECN is kept.
	MarkDSCP bool
	DSCP     uint8
}

// MaxDSCP is the highest DSCP mark.
const MaxDSCP = 63

// QoSLimit limits one direction of a port. A rate of zero is no limit, and a burst of zero is the default one.
type QoSLimit struct {
	// Kbps is in kbit/s, and BurstKbits in kbit.
	Kbps, BurstKbits uint32
	// Kpps is in thousands of packets a second, and BurstKpackets in thousands of packets.
	Kpps, BurstKpackets uint32
}

// Limited reports whether the port's packets must be counted or queued.
func (q QoS) Limited() bool { return q.Shaped() || q.Egress.Kpps != 0 || q.Ingress.Kpps != 0 }

// WithoutBandwidthLimits returns the rest of q.
func (q QoS) WithoutBandwidthLimits() QoS {
	q.Egress.Kbps, q.Egress.BurstKbits, q.Ingress.Kbps, q.Ingress.BurstKbits = 0, 0, 0, 0
	return q
}

// Metered returns the limits that meters enforce. withBandwidth is the option qos_meter_bandwidth.
func (q QoS) Metered(withBandwidth bool) QoS {
	if !withBandwidth {
		q = q.WithoutBandwidthLimits()
	}
	return QoS{Egress: q.Egress, Ingress: q.Ingress}
}

// Shaped reports whether the port has a bandwidth limit or a minimum bandwidth.
func (q QoS) Shaped() bool { return q.Egress.Kbps != 0 || q.Ingress.Kbps != 0 || q.MinKbps != 0 }
