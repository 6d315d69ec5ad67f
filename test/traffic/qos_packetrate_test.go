//go:build e2e && !guest

// The lowest limit is 1,000 packets a second, and an emulated processor cannot be relied on to offer well over that.

package traffic_test

import (
	"strings"
	"testing"

	"shunt/lab"
	"shunt/lab/labtest"
)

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

func TestQoSBandwidthByMeters(t *testing.T) {
	options := lab.Options{Config: "[agent]\nextensions = qos\n[ovs]\nqos_meter_bandwidth = true"}
	c := cloud{labtest.NewCluster(t, "release: 2025.1"+qosTopology, options)}
	c.openTunnel("vm", "peer")
	c.openTunnel("peer", "vm")
	out, in := bandwidthLoad("vm", "peer", 2000), bandwidthLoad("peer", "vm", 3000)
	c.wantUnlimited(in)
	c.setQoS(policies{"vm": "{egress: {kbps: 2000, kpps: 1}, ingress: {kbps: 3000, burst_kbits: 1000}}"})
	c.wantRates(out, in)
	c.wantRates(packetLoad("vm", "peer", 1))

	device := c.VM("vm").Device
	c.Must(labtest.Equal(c.Exec("ovs-vsctl", "get", "Port", device, "qos", "--", "get", "Interface", device, "ingress_policing_rate"), "[]\n0"))
	records := c.Exec("ovs-vsctl", "get", "Port", device, "other_config")
	for _, key := range []string{"pps_vm_egress", "bps_vm_egress", "bps_vm_ingress"} {
		if !strings.Contains(records, key) {
			c.Errorf("%s lacks %s", records, key)
		}
	}
	c.setQoS(nil)
	if left := c.ofctl1("dump-meters") + c.Exec("ovs-vsctl", "get", "Port", device, "other_config"); strings.Contains(left, "ps") {
		c.Errorf("left behind: %s", left)
	}
}
