//go:build e2e

package traffic_test

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"shunt/agent/model"
	"shunt/agent/source/topology"
	"shunt/lab"
)

// TestALargeRemoteGroup has the members on a node that exists only in the file.
func TestALargeRemoteGroup(t *testing.T) {
	const members, rules = 2000, 10
	c := newCloud(t, bystanderPorts, lab.Options{L2Population: true, Lease: longLease})
	node := c.Member("node1")
	table := func() []string { return (&switchLab{c.On(node.Name)}).flows() }
	c.Edit(func(f *topology.File) {
		f.SecurityGroups = append(f.SecurityGroups, topology.SecurityGroup{Name: "friends"})
		f.Port("client").SecurityGroups = []string{"clients", "barrier", "friends"}
		f.SecurityGroup("servers").Rules = nil
		for i := range uint16(rules) {
			f.SecurityGroup("servers").Rules = append(f.SecurityGroup("servers").Rules, topology.Rule{
				Direction: model.Ingress, Protocol: topology.UDP, Ports: topology.PortRange{Min: 5001 + i, Max: 5001 + i}, RemoteGroup: "friends",
			})
		}
	})
	member, bystander := c.open("udp", "near"), c.connect("udp", c.endpoint("other", c.FreshPort()), c.endpoint("bare", c.FreshPort()))
	c.wantFast(member, bystander)
	few, small := table(), *c.Topology
	change := func(file topology.File) {
		before := c.tallies()["other"]
		c.during([]*flow{member, bystander}, func() {
			*c.Topology = file
			c.announce(node)
			c.Must(node.Sync(c.Deadline()))
		})
		// At most a lease has been renewed.
		if after := c.tallies()["other"]; after.Misses-before.Misses > max(2, (after.Hits-before.Hits)/20) {
			c.Errorf("a port outside the group went from %+v to %+v", before, after)
		}
	}

	large := small
	large.Nodes = append(slices.Clone(small.Nodes), topology.Node{Name: "node3", TunnelAddress: netip.MustParseAddr("10.91.0.3")})
	large.Ports = slices.Clone(small.Ports)
	for i := range members {
		high, low := byte(i>>8), byte(i)
		large.Ports = append(large.Ports, topology.Port{
			Name: fmt.Sprint("member", i), Network: "red", Node: "node3", MAC: model.MAC{0xfa, 0x16, 0x3e, 1, high, low},
			Addresses: []netip.Addr{netip.AddrFrom4([4]byte{10, 9, high, low})}, SecurityGroups: []string{"friends"},
		})
	}
	change(large)
	many := table()
	// A member needs a flow for new connections, and one for those that are open.
	if added := len(many) - len(few); added < members || added > 2*members {
		c.Errorf("%d members of a group that %d rules name have added %d flows", members, rules, added)
	}

	c.during([]*flow{member}, func() {
		node.L2.Kill()
		c.startAgents()
	})
	if diff := cmp.Diff(many, table()); diff != "" {
		c.Errorf("a restart has changed the flows, or their conjunctions' ids (-before +after):\n%s", diff)
	}

	c.wantFast(member, bystander)
	change(small)
	if diff := cmp.Diff(few, table()); diff != "" {
		c.Errorf("the members have left flows behind (-before +after):\n%s", diff)
	}
}
