package netdev

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"shunt/agent/model"
)

// Device is an Ethernet device of the node itself.
type Device struct {
	Name  string
	Index int
	MTU   int
	MAC   model.MAC
	// Master is the index of the bridge or bond that the device is in, or zero.
	Master int
}

// WithAddress returns the device that holds addr.
func WithAddress(addr netip.Addr) (Device, error) {
	link, err := Holding(addr)
	if err != nil {
		return Device{}, err
	}
	return describeDevice(link, nil)
}

// Holding is WithAddress for a device of any kind, such as the loopback.
func Holding(addr netip.Addr) (netlink.Link, error) {
	addresses, err := Consistent(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list addresses: %w", err)
	}
	for _, address := range addresses {
		if Addr(address.IP) == addr {
			return netlink.LinkByIndex(address.LinkIndex)
		}
	}
	return nil, fmt.Errorf("no device has the address %s", addr)
}

// Named returns the device of that name.
func Named(name string) (Device, error) { return describeDevice(netlink.LinkByName(name)) }

func describeDevice(link netlink.Link, err error) (Device, error) {
	if err != nil {
		return Device{}, fmt.Errorf("look a device up: %w", err)
	}
	attrs := link.Attrs()
	if attrs.EncapType != "ether" || len(attrs.HardwareAddr) != len(model.MAC{}) {
		return Device{}, fmt.Errorf("%s is not an Ethernet device", attrs.Name)
	}
	return Device{Name: attrs.Name, Index: attrs.Index, MTU: attrs.MTU, MAC: model.MAC(attrs.HardwareAddr), Master: attrs.MasterIndex}, nil
}

// UnderIPsec reports whether an IPsec policy covers traffic from or to addr. A kernel without IPsec has none.
func UnderIPsec(addr netip.Addr) bool {
	policies, _ := Consistent(func() ([]netlink.XfrmPolicy, error) { return netlink.XfrmPolicyList(netlink.FAMILY_ALL) })
	for _, policy := range policies {
		if len(policy.Tmpls) > 0 && (policy.Src.Contains(addr.AsSlice()) || policy.Dst.Contains(addr.AsSlice())) {
			return true
		}
	}
	return false
}
