package host

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

func toAddr(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

func toPrefix(n *net.IPNet) netip.Prefix {
	bits, _ := n.Mask.Size()
	return netip.PrefixFrom(toAddr(n.IP), bits)
}

func toIPNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

// addresses returns what was configured on link, without what the kernel gave it: IPv6 link-local and SLAAC addresses.
func (ns *namespace) addresses(link netlink.Link) ([]netip.Prefix, error) {
	all, err := consistent(func() ([]netlink.Addr, error) { return ns.netlink.AddrList(link, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list the addresses of %s: %w", link.Attrs().Name, err)
	}
	var configured []netip.Prefix
	for _, address := range all {
		prefix := toPrefix(address.IPNet)
		if prefix.Addr().Is4() || (address.Flags&unix.IFA_F_PERMANENT != 0 && !prefix.Addr().IsLinkLocalUnicast()) {
			configured = append(configured, prefix)
		}
	}
	return configured, nil
}

// retiredAddresses returns the external addresses that the namespace has and the plan has not.
func (p *pass) retiredAddresses(stale []netlink.Link) ([]netip.Addr, error) {
	external := slices.DeleteFunc(slices.Clone(stale), func(link netlink.Link) bool { return !isGatewayDevice(link.Attrs().Name) })
	if gateway := p.plan.Router.Gateway; gateway != nil && p.links[gateway.Device()] != nil {
		external = append(external, p.links[gateway.Device()])
	}
	wanted := map[netip.Addr]bool{}
	for _, device := range p.plan.Devices {
		for _, address := range device.Addresses {
			wanted[address.Addr()] = true
		}
	}
	var retired []netip.Addr
	for _, link := range external {
		have, err := p.ns.addresses(link)
		if err != nil {
			return nil, err
		}
		for _, address := range have {
			if !wanted[address.Addr()] {
				retired = append(retired, address.Addr())
			}
		}
	}
	return retired, nil
}

func (p *pass) applyAddresses(ctx context.Context, link netlink.Link, want []netip.Prefix) error {
	have, err := p.ns.addresses(link)
	if err != nil {
		return err
	}
	var errs []error
	for _, address := range missingFrom(want, have) {
		p.Changed = true
		if err := p.ns.netlink.AddrDel(link, &netlink.Addr{IPNet: toIPNet(address)}); err != nil {
			errs = append(errs, fmt.Errorf("remove address %s: %w", address, err))
		}
	}
	var added []netip.Addr
	for _, address := range missingFrom(have, want) {
		p.Changed = true
		addr := &netlink.Addr{IPNet: toIPNet(address)}
		if address.Addr().Is6() {
			// The source has allotted the address. If the router's previous node still answers for it, duplicate
			// address detection would disable it here for good.
			addr.Flags = unix.IFA_F_NODAD
		}
		if err := p.ns.netlink.AddrReplace(link, addr); err != nil {
			errs = append(errs, fmt.Errorf("add address %s: %w", address, err))
			continue
		}
		added = append(added, address.Addr())
	}
	if len(added) > 0 {
		p.Added = append(p.Added, added...)
		p.node.announce(ctx, p.id, link.Attrs().Name, added)
	}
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
