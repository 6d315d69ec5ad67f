package netdev

import (
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/model"
	"shunt/agent/set"
)

// OwnFDB returns the MACs in a device's own forwarding database, which "bridge fdb" shows as self.
func OwnFDB(name string) (macs set.Of[model.MAC], _ error) {
	device, err := Named(name)
	var entries []netlink.Neigh
	if err == nil {
		entries, err = Consistent(func() ([]netlink.Neigh, error) { return netlink.NeighList(device.Index, unix.AF_BRIDGE) })
	}
	if err != nil {
		return nil, fmt.Errorf("read the FDB of %s: %w", name, err)
	}
	for _, entry := range entries {
		if entry.Flags&netlink.NTF_SELF != 0 && len(entry.HardwareAddr) == len(model.MAC{}) {
			macs.Add(model.MAC(entry.HardwareAddr))
		}
	}
	return macs, nil
}

// SetOwnFDB adds a MAC to that database, or deletes it.
func SetOwnFDB(name string, mac model.MAC, present bool) error {
	write := netlink.NeighDel
	if present {
		write = netlink.NeighAdd
	}
	device, err := Named(name)
	if err == nil {
		err = write(&netlink.Neigh{
			LinkIndex: device.Index, Family: unix.AF_BRIDGE, Flags: netlink.NTF_SELF, State: netlink.NUD_PERMANENT, HardwareAddr: mac[:],
		})
	}
	if err != nil {
		return fmt.Errorf("write %s in the FDB of %s: %w", mac, name, err)
	}
	return nil
}
