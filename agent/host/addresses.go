package host

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netdev"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
	"shunt/agent/router"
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

// noteHeldAddresses notes the external addresses that the namespace has.
func (p *pass) noteHeldAddresses(stale []netlink.Link) error {
	external := slices.DeleteFunc(slices.Clone(stale), func(link netlink.Link) bool { return !isGatewayDevice(link.Attrs().Name) })
	if gateway := p.plan.View.Gateway; gateway != nil && p.plan.Part != model.PartLocal && p.links[gateway.Device()] != nil {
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

// compareAddresses returns the addresses that link is to lose and to gain.
func (p *pass) compareAddresses(link netlink.Link, device *router.Device) (stale, missing []netip.Prefix, err error) {
	// While keepalived does not run, a virtual address is a leftover that would make this node a second primary.
	have, err := addresses(p.ns, link, p.plan.Election != nil)
	if !p.keepalivedRuns() {
		stale = missingFrom(device.Addresses, have)
	}
	return stale, missingFrom(have, device.Addresses), err
}

func (p *pass) applyAddresses(ctx context.Context, link netlink.Link, device *router.Device) error {
	stale, missing, err := p.compareAddresses(link, device)
	if err != nil {
		return err
	}
	var errs []error
	for _, address := range stale {
		p.Changed = true
		if err := p.ns.AddrDel(link, &netlink.Addr{IPNet: netdev.IPNet(address)}); err != nil {
			errs = append(errs, fmt.Errorf("remove address %s: %w", address, err))
		}
	}
	var added []netip.Addr
	for _, address := range missing {
		p.Changed = true
		addr := &netlink.Addr{IPNet: netdev.IPNet(address)}
		if address.Addr().Is6() {
			// The source has allotted the address. If the router's previous node still answers for it, duplicate
			// address detection would disable it here for good.
			addr.Flags = unix.IFA_F_NODAD
		}
		if err := p.ns.AddrReplace(link, addr); err != nil {
			errs = append(errs, fmt.Errorf("add address %s: %w", address, err))
			continue
		}
		added = append(added, address.Addr())
	}
	p.Added = append(p.Added, added...)
	if device.Port == "" {
		return errors.Join(errs...)
	}
	if p.node.unwired(device.Name) {
		// An earlier run of the agent may have added the others, and ended before it could announce them.
		for _, address := range device.Addresses {
			added = append(added, address.Addr())
		}
	}
	p.node.announce(ctx, p.plan.Name, device.Name, added)
	return errors.Join(errs...)
}

// missingFrom returns those of items that set lacks.
func missingFrom[T comparable](set, items []T) []T {
	present := make(map[T]bool, len(set))
	for _, item := range set {
		present[item] = true
	}
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return present[item] })
}
