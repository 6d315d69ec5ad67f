//go:build e2e && guest && soak

package traffic_test

import (
	"net/netip"
	"testing"

	"shunt/lab"
)

// A path is all traffic between two MACs, and here the forwarder's addresses lie behind one that has a lease.
func TestQueriesToTheForwarderNeverOpen(t *testing.T) {
	c := newServedCloud(t, lab.Options{Accelerate: true, NIC: lab.Tap, Lease: longLease})
	c.Must(c.AwaitFastPath(c.Deadline(), true))
	far := c.VM("far")
	c.answerAt(far)
	for i, address := range []netip.Addr{far.IPv4(), far.IPv6()} {
		for _, client := range []string{"client", "member", "bare"} {
			r := route{"udp", c.VM(client), far, netip.AddrPortFrom(address, answeringPort)}
			ask := func() { c.Must(r.ask(question{Size: shortAnswer})) }
			if client == "bare" {
				// Without rules, nothing could keep the queries off a path. Its other traffic is fast by leases.
				c.wantFast(c.connect("udp", c.endpoint(client, c.FreshPort()), c.endpoint("far", c.FreshPort())))
			} else {
				c.whenOpened(r, ask)
			}
			for range 5 {
				ask()
				c.Must(c.resolve(client, forwarders[i], 100))
			}
		}
	}
	c.step("each port gets its own lease", cloud.leases)
	c.step("a flood takes nothing from other ports", cloud.floodedServices)
}
