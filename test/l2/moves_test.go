//go:build e2e

package l2_test

import (
	"fmt"
	"slices"
	"testing"

	"shunt/agent/model"
)

func TestMACsThatMove(t *testing.T) {
	c := newSharedNetwork(t, 3)
	routers := []*guest{c.plug("router", 0, 1, model.OwnerHAInterface), c.plug("router", 1, 1, model.OwnerHAInterface)}
	source, destination := c.plug("vm", 0, 10, "compute:nova"), c.plug("vm", 1, 10, "compute:nova")

	for name, adjust := range map[string]func(*model.SwitchSettings){
		"openvswitch":   firewall(model.OVSFirewall),
		"noop":          firewall(model.NoFirewall),
		"egress direct": func(s *model.SwitchSettings) { s.Firewall, s.EgressDirect = model.NoFirewall, true },
	} {
		c.with(name, adjust, func(c *sharedNetwork) {
			source.port.AdminUp, destination.port.Incoming = true, true
			c.wire(vxlan)
			c.failOver(routers)
			c.migrate(source, destination)
		})
	}
}

// failOver checks that every node follows an HA router's gratuitous ARP, with no word from the source.
func (c *sharedNetwork) failOver(routers []*guest) {
	for _, primary := range []*guest{routers[0], routers[1], routers[0]} {
		c.probe(primary, primary.asksFor(primary.ip()))
		for _, client := range c.witnesses {
			c.expect("to the primary from "+client.name, client, client.to(primary), primary)
		}
	}
}

// reaches is like expect, but allows further copies.
func (c *sharedNetwork) reaches(from, to *guest) {
	c.Helper()
	c.Await(func() error {
		if len(to.copies(c.probe(from, from.to(to)))) == 0 {
			return fmt.Errorf("%s does not reach %s", from.name, to.name)
		}
		return nil
	})
}

func (c *sharedNetwork) migrate(source, destination *guest) {
	// The destination is wired, but the VM has not moved yet.
	for _, client := range c.witnesses {
		c.reaches(client, source)
	}

	// It resumes, and its hypervisor announces it. The server knows nothing yet.
	announcement := destination.raw(everyone, 0x8035, slices.Concat([]byte{0, 1, 8, 0, 6, 4, 0, 3}, make([]byte, 20)))
	c.expect("RARP", destination, announcement, c.others(destination)...)
	c.reaches(c.witnesses[destination.node], destination)
	c.reaches(destination, c.witnesses[2])

	source.port.AdminUp, destination.port.Incoming = false, false
	c.wire(vxlan)
	for _, client := range c.witnesses {
		c.expect("after the activation, from "+client.name, client, client.to(destination), destination)
	}
}
