//go:build e2e && !guest

package traffic_test

import (
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"

	"shunt/lab"
)

// announcementSpan is more than the time from an address's first announcement to its last.
const announcementSpan = 9 * time.Second

// lateFloatingGateway brings a floating IP to a node whose L2 agent is away, so that its new gateway stays unwired.
func (r *routerLab) lateFloatingGateway() {
	node2 := r.on("node2")
	gateways := r.Topology.Node("node2").FloatingGateways
	r.Topology.Node("node2").FloatingGateways = nil
	r.Reapply()
	node2.expectNamespaces("qrouter-r1")
	r.Must(node2.Here.L2.Stop(r.Deadline()))
	r.Topology.Node("node2").FloatingGateways = gateways
	r.Reapply()
	node2.expectNamespaces("fip-public", "qrouter-r1")
	// The agent that has added the addresses is not the one that will see the port wired.
	node2.restart(func() {})
	time.Sleep(announcementSpan)

	// The outside sends nothing to these, so only an announcement can put its entries right.
	addresses := []string{"203.0.113.11", "203.0.113.102"}
	uplink, err := r.Outside.Link(lab.GuestNIC)
	r.Must(err)
	for _, address := range addresses {
		r.Must(r.Outside.Netlink.NeighSet(&netlink.Neigh{
			LinkIndex: uplink.Attrs().Index, IP: netip.MustParseAddr(address).AsSlice(),
			HardwareAddr: []byte{2, 0, 0, 0, 0, 1}, State: netlink.NUD_STALE,
		}))
	}
	r.startAgents()
	for _, address := range addresses {
		r.awaitFloatingIPOn("node2", address)
	}
	r.reaches("outside", "tcp", "203.0.113.11", "far", "203.0.113.1")
}
