//go:build e2e && guest && soak

package traffic_test

import (
	"regexp"
	"strings"
	"testing"

	"shunt/lab"
)

// One node has its tunnel address on a VLAN device on a bond, and the other on an OVS internal port with that tag.
func TestTaggedAndBondedUnderlay(t *testing.T) {
	c := newCloud(t, "", lab.Options{Underlays: map[string]lab.Underlay{
		"node1": {Bond: true, VLAN: 91}, "node2": {InternalPort: true, VLAN: 91},
	}})
	c.ignoreStalls(c.VM("client"))
	c.step("both versions of IP take the fast path", cloud.acrossTheTunnel)
	// A bond of Linux 6.1 segments tagged tunnel packets itself.
	c.step("in bulk", func(c cloud) { c.bulkTransfer(c.open("tcp", "far"), "client") })
	c.step("a connection outlives the bond's active leg", func(c cloud) {
		f := c.open("tcp", "far")
		c.wantFast(f)
		c.during([]*flow{f}, func() { c.Must(c.Member("node1").CutOff(lab.UnderlayNIC)) })
		c.wantFast(f)
	})
}

func TestKernelIPv6Underlay(t *testing.T) { TestIPv6Underlay(t) }

// The programs cannot give each segment the checksum that OVS 3.4 and later add over IPv6 by default.
func TestStatusExplainsTheChecksumOverIPv6(t *testing.T) {
	c := startCloud(t, `nodes: [{name: node1, tunnel_address: "fd91::1"}]`, lab.Options{})
	version := strings.Fields(c.Exec("ovs-vswitchd", "--version"))[3]
	want := !regexp.MustCompile(`^(2\.|3\.[0-3]\.)`).MatchString(version)
	limits := c.Status(c.Here).FastPath.Limits
	if got := strings.Contains(strings.Join(limits, "; "), "tunnel_csum"); got != want {
		t.Errorf("under OVS %s, the limits are %q", version, limits)
	}
}
