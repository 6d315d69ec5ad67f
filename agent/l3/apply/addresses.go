package apply

import (
	"context"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"shunt/agent/l3/plan"
	"shunt/agent/namespace"
	"shunt/agent/set"
)

// silenceStale takes the devices down that are to go, after noting the external addresses that the namespace has.
func (p *pass) silenceStale() error {
	p.Step(p.setStaleDown)
	external := slices.DeleteFunc(p.staleLinks(), func(link netlink.Link) bool { return !isGatewayDevice(link.Attrs().Name) })
	if gateway := p.plan.View.Gateway; gateway != nil && p.plan.Role != plan.Distributed && p.Links[gateway.Device()] != nil {
		external = append(external, p.Links[gateway.Device()])
	}
	for _, link := range external {
		have, err := namespace.Addresses(p.NS, link, false)
		if err != nil {
			return err
		}
		for _, address := range have {
			p.revocation().held[address.Addr()] = true
		}
	}
	return nil
}

func (p *pass) compareAddresses(ctx context.Context, device *plan.Device) (err error) {
	var have []netip.Prefix
	link := p.Links[device.Name]
	if link != nil {
		if have, err = namespace.Addresses(p.NS, link, p.plan.VRRP != nil); err != nil {
			return err
		}
	}
	// While keepalived does not run, a virtual address is a leftover that would make this node a second primary.
	if !p.keepalivedRuns() {
		for _, address := range set.Without(have, device.Addresses) {
			p.RemoveAddress(device.Name, address)
		}
	}
	var added []netip.Addr
	for _, address := range set.Without(device.Addresses, have) {
		p.AddAddress(device.Name, address, func() { added, p.Added = append(added, address.Addr()), append(p.Added, address.Addr()) })
	}
	if device.Port == "" {
		return nil
	}
	p.Step(func() error {
		if p.node.Unwired(device.Name) {
			// An earlier run of the agent may have added the others, and ended before it could announce them.
			for _, address := range device.Addresses {
				added = append(added, address.Addr())
			}
		}
		p.node.announce(ctx, p.plan.Name, device.Name, added)
		return nil
	})
	return nil
}
