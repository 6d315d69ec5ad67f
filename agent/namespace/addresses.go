package namespace

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netdev"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

// Addresses returns what was configured on link, without SLAAC addresses and, unless asked, IPv6 link-local ones.
func Addresses(ns *netns.Namespace, link netlink.Link, linkLocal bool) ([]netip.Prefix, error) {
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

// RemoveAddress adds the step that takes an address from a device.
func (p *Pass) RemoveAddress(device string, address netip.Prefix) {
	link := p.Links[device]
	p.Change(model.Remove, "address", fmt.Sprintf("%s dev %s", address, device), func() error {
		return p.NS.AddrDel(link, &netlink.Addr{IPNet: netdev.IPNet(address)})
	})
}

// AddAddress adds the step that gives a device an address, and then calls added.
func (p *Pass) AddAddress(device string, address netip.Prefix, added func()) {
	link, addr := p.Links[device], &netlink.Addr{IPNet: netdev.IPNet(address)}
	if address.Addr().Is6() {
		// The source has allocated the address. If its previous node still answers for it, duplicate address
		// detection would disable it here for good.
		addr.Flags = unix.IFA_F_NODAD
	}
	p.Change(model.Add, "address", fmt.Sprintf("%s dev %s", address, device), func() error {
		err := p.NS.AddrReplace(link, addr)
		if err == nil {
			added()
		}
		return err
	})
}
