package apply

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/netdev"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
	"shunt/agent/set"
)

// addresses returns what was configured on link, without SLAAC addresses and, unless asked, IPv6 link-local ones.
func addresses(ns *netns.Namespace, link netlink.Link, linkLocal bool) ([]netip.Prefix, error) {
	all, err := netdev.Consistent(func() ([]netlink.Addr, error) { return ns.AddrList(link, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list the addresses of %s: %w", link.Attrs().Name, err)
	}
	var configured []netip.Prefix
	for _, address := range all {
		prefix := netdev.Prefix(address.IPNet)
		if prefix.Addr().Is4() || (address.Flags&unix.IFA_F_PERMANENT != 0 && (linkLocal || !prefix.Addr().IsLinkLocalUnicast())) {
			configured = append(configured, prefix)
		}
	}
	return configured, nil
}

// silenceStale takes the devices down that are to go, after noting the external addresses that the namespace has.
func (p *pass) silenceStale() error {
	p.step(p.setStaleDown)
	external := slices.DeleteFunc(p.staleLinks(), func(link netlink.Link) bool { return !isGatewayDevice(link.Attrs().Name) })
	if gateway := p.plan.View.Gateway; gateway != nil && p.plan.Role != plan.Distributed && p.links[gateway.Device()] != nil {
		external = append(external, p.links[gateway.Device()])
	}
	for _, link := range external {
		have, err := addresses(p.ns, link, false)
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
	link := p.links[device.Name]
	if link != nil {
		if have, err = addresses(p.ns, link, p.plan.VRRP != nil); err != nil {
			return err
		}
	}
	text := func(address netip.Prefix) string { return fmt.Sprintf("%s dev %s", address, device.Name) }
	// While keepalived does not run, a virtual address is a leftover that would make this node a second primary.
	if !p.keepalivedRuns() {
		for _, address := range set.Without(have, device.Addresses) {
			p.change(model.Remove, "address", text(address), func() error {
				return p.ns.AddrDel(link, &netlink.Addr{IPNet: netdev.IPNet(address)})
			})
		}
	}
	var added []netip.Addr
	for _, address := range set.Without(device.Addresses, have) {
		addr := &netlink.Addr{IPNet: netdev.IPNet(address)}
		if address.Addr().Is6() {
			// The source has allocated the address. If the router's previous node still answers for it, duplicate
			// address detection would disable it here for good.
			addr.Flags = unix.IFA_F_NODAD
		}
		p.change(model.Add, "address", text(address), func() error {
			err := p.ns.AddrReplace(link, addr)
			if err == nil {
				added, p.Added = append(added, address.Addr()), append(p.Added, address.Addr())
			}
			return err
		})
	}
	if device.Port == "" {
		return nil
	}
	p.step(func() error {
		if p.node.unwired(device.Name) {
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
