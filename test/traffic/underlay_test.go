//go:build e2e

package traffic_test

import (
	"strings"
	"testing"

	"shunt/agent/source/topology"
	"shunt/lab"
)

// One node has its tunnel address on a NIC, where the datapath allows that, and the other on an OVS bridge.
func TestIPv6Underlay(t *testing.T) {
	text := strings.NewReplacer("10.91.0.1", `"fd91::1"`, "10.91.0.2", `"fd91::2"`, "vni: 100}", "vni: 100, mtu: 1430}",
		"type: vxlan, vni: 200", "type: vlan, physical_network: external, vlan: 200").Replace(cloudTopology + redPorts)
	c := deployCloud(t, text, lab.Options{Underlays: map[string]lab.Underlay{"node2": {InternalPort: true}}})
	c.ignoreStalls(c.VM("client"))
	c.step("both versions of IP take the fast path", cloud.acrossTheTunnel)
	c.step("IPv4 in bulk", func(c cloud) { c.bulkTransfer(c.open("tcp", "far"), "far") })
	c.step("IPv6 in bulk", func(c cloud) { c.bulkTransfer(c.open6("tcp", "far"), "far") })
	c.step("a VLAN network beside it takes the fast path", cloud.acrossTheVLAN)
	c.step("a deleted rule stops IPv6", cloud.ipv6Revoked)
}

func (c cloud) acrossTheTunnel() {
	c.wantFast(c.open("tcp", "far"), c.open("udp", "far"), c.open6("tcp", "far"), c.open6("udp", "far"))
}

func (c cloud) acrossTheVLAN() {
	for _, network := range []string{"tcp", "udp"} {
		c.wantFast(c.connect(network, c.endpoint("red-client", c.port()), c.endpoint("red-far", c.port())))
	}
}

func (c cloud) ipv6Revoked() {
	f := c.open6("udp", "far")
	c.wantFast(f)
	c.edit(func(f *topology.File) { f.SecurityGroup("servers").Rules = nil })
	_, err := f.send(f.client)
	c.must(err)
	c.barrier(c.VM("client"), c.VM("far"))
	if got := c.pending(f.server); got != nil {
		c.Errorf("%s got %q", f.name, got)
	}
}
