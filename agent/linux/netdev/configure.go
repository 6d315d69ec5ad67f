package netdev

import (
	"bytes"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"shunt/agent/model"
)

// Configured reports whether a device is up with that MAC, and with that IPv4 address and no other.
func Configured(name string, mac model.MAC, address netip.Prefix) bool {
	steps, err := configuration(name, mac, address)
	return err == nil && len(steps) == 0
}

// Configure makes a device Configured.
func Configure(name string, mac model.MAC, address netip.Prefix) error {
	steps, err := configuration(name, mac, address)
	for i := 0; err == nil && i < len(steps); i++ {
		err = steps[i]()
	}
	if err != nil {
		return fmt.Errorf("give %s the address %s: %w", name, address, err)
	}
	return nil
}

func configuration(name string, mac model.MAC, address netip.Prefix) (steps []func() error, _ error) {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return nil, err
	}
	addresses, err := Consistent(func() ([]netlink.Addr, error) { return netlink.AddrList(link, netlink.FAMILY_V4) })
	if err != nil {
		return nil, err
	}
	if !bytes.Equal(link.Attrs().HardwareAddr, mac[:]) {
		steps = append(steps, func() error { return netlink.LinkSetHardwareAddr(link, mac[:]) })
	}
	if len(addresses) != 1 || Prefix(addresses[0].IPNet) != address {
		// Secondary addresses come last, and would go with their primary one.
		for _, other := range slices.Backward(addresses) {
			steps = append(steps, func() error { return netlink.AddrDel(link, &other) })
		}
		steps = append(steps, func() error { return netlink.AddrAdd(link, &netlink.Addr{IPNet: IPNet(address)}) })
	}
	if link.Attrs().Flags&net.FlagUp == 0 {
		steps = append(steps, func() error { return netlink.LinkSetUp(link) })
	}
	return steps, nil
}
