//go:build e2e

package l2_test

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"shunt/agent/model"
	"shunt/lab"
)

func TestDistributedRouterStaysOnItsNode(t *testing.T) {
	c := newSharedNetwork(t, 2)
	var routers []*guest
	for i := range c.nodes {
		router := c.plug("router", i, 1, model.OwnerDistributedInterface)
		router.port.Subnets = []model.PortSubnet{{Prefix: netip.MustParsePrefix("10.1.0.0/24"), Gateway: true}}
		routers = append(routers, router)
	}
	router, near, far := routers[0], c.plug("vm", 0, 10, "compute:nova"), c.plug("vm", 1, 11, "compute:nova")
	snat := c.plug("snat", 1, 2, model.OwnerCentralSNAT)
	stranger := &guest{port: model.Port{MAC: router.port.MAC, IPs: []netip.Addr{netip.MustParseAddr("10.2.0.5")}}}
	near.port.Groups = []model.GroupID{"client"}

	for _, kind := range []model.Firewall{model.OVSFirewall, model.NoFirewall} {
		c.with(string(kind), func(s *model.SwitchSettings) {
			s.Firewall, s.DistributedRouting, s.Tunnels.ARPResponder = kind, true, true
		}, func(c *sharedNetwork) {
			for _, segment := range []model.Segment{vxlan, vlan, flat} {
				c.Log("on", segment.Type)
				c.wire(segment)
				c.expect("to the router", near, near.to(router), router)
				c.expect("to the router on the other node", far, far.to(router), routers[1])
				c.expect("ARP for the router", near, near.asksFor(router.ip()), router, c.witnesses[0])
				c.expect("the reply", router, router.to(near), near)
				if kind == model.OVSFirewall {
					c.expect("routed across to a port that does not allow it", routers[1], stranger.to(near))
				}
				c.expect("routed broadcast", router, router.datagram(everyone, far.ip()), near, c.witnesses[0])
				if segment == vxlan {
					c.answersRouter(router, far)
				}
				c.expect("routed to a silent SNAT port on the node", routers[1], routers[1].to(snat), snat)
				for _, target := range []*guest{far, snat} {
					if got := c.expect("routed across", router, router.to(target), target); model.MAC(got[6:12]) != router.port.MAC {
						c.Errorf("%s: %s sees the source %s, want the router's", segment.Type, target.name, model.MAC(got[6:12]))
					}
				}
				if segment != vxlan {
					c.onTheWire(router, far)
				}
			}
		})
	}
}

// answersRouter checks the ARP responder, which knows the router only by the node's DVR MAC.
func (c *sharedNetwork) answersRouter(router, target *guest) {
	c.Helper()
	c.Await(func() error {
		replies := router.copies(c.probe(router, router.asksFor(target.ip())))
		if len(replies) != 1 || !bytes.HasPrefix(replies[0], slices.Concat(router.port.MAC[:], target.port.MAC[:])) {
			return fmt.Errorf("the router's request is answered by %x", replies)
		}
		return nil
	})
}

// onTheWire checks that the physical network knows the node's DVR MAC, and not the router's.
func (c *sharedNetwork) onTheWire(router, target *guest) {
	c.Helper()
	c.expect("routed across", router, router.to(target), target)
	sender, receiver := c.agents[router.node], c.agents[target.node]
	if table := sender.run("ovs-appctl", "fdb/show", lab.ExternalBridge); !strings.Contains(table, dvrMAC(router.node).String()) {
		c.Errorf("nothing has left under the DVR MAC:\n%s", table)
	}
	table := receiver.run("ovs-appctl", "fdb/show", lab.ExternalBridge)
	if strings.Contains(table, router.port.MAC.String()) || strings.Contains(table, dvrMAC(router.node).String()) {
		c.Errorf("the other node has learned the router's MAC or the DVR MAC:\n%s", table)
	}
}
