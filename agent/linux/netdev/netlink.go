// Package netdev looks up, watches and describes network devices.
package netdev

import (
	"errors"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
)

// Consistent repeats a netlink dump that a concurrent change has interrupted.
func Consistent[T any](dump func() (T, error)) (result T, err error) {
	for range 5 {
		if result, err = dump(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return result, err
}

// Addr converts an address of the netlink package. That of nil is the zero Addr.
func Addr(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

// Prefix converts a prefix of the netlink package.
func Prefix(n *net.IPNet) netip.Prefix {
	bits, _ := n.Mask.Size()
	return netip.PrefixFrom(Addr(n.IP), bits)
}

// IPNet is the inverse of Prefix.
func IPNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}
