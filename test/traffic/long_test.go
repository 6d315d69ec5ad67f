//go:build e2e && soak

package traffic_test

import (
	"strings"
	"testing"

	"shunt/lab"
)

// A transfer lasts several leases, so its renewals pass OVS among packets that do not.
func TestBulkTransfer(t *testing.T) {
	newCloud(t, "", lab.Options{}).bulkTransfers()
}

// One node has its tunnel address on a NIC, where the datapath allows that, and the other on an OVS bridge.
func TestIPv6Underlay(t *testing.T) {
	text := strings.NewReplacer("10.91.0.1", `"fd91::1"`, "10.91.0.2", `"fd91::2"`, "vni: 100}", "vni: 100, mtu: 1430}",
		"type: vxlan, vni: 200", "type: vlan, physical_network: external, vlan: 200").Replace(cloudTopology + redPorts)
	c := deployCloud(t, text, lab.Options{
		Config: "[agent]\ntunnel_csum = false", Underlays: map[string]lab.Underlay{"node2": {InternalPort: true}},
	})
	c.ignoreStalls(c.VM("client"))
	c.step("both versions of IP take the fast path", cloud.acrossTheTunnel)
	c.step("IPv4 in bulk", func(c cloud) { c.bulkTransfer(c.open("tcp", "far"), "far") })
	c.step("IPv6 in bulk", func(c cloud) { c.bulkTransfer(c.open6("tcp", "far"), "far") })
	c.step("a VLAN network beside it takes the fast path", cloud.acrossTheVLAN)
	c.step("a deleted rule stops IPv6", cloud.ipv6Revoked)
}
