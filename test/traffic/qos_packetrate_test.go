//go:build e2e && !guest

// The lowest limit is 1,000 packets a second, and an emulated processor cannot be relied on to offer well over that.

package traffic_test

import "testing"

func packetLoad(from, to string, kpps float64) load { return load{from, to, 64, kpps * 1000, 4} }

func TestQoSPacketRate(t *testing.T) {
	c := newQoSCloud(t)
	out, in := packetLoad("vm", "peer", 1), packetLoad("peer", "vm", 1)
	c.wantUnlimited(out)
	c.setQoS(policies{"vm": "egress: {kpps: 1}"})
	c.wantRates(out)
	c.wantUnlimited(in)
	c.setQoS(policies{"vm": "ingress: {kpps: 1, burst_kpackets: 1}"})
	c.wantRates(in)
}
