package loader

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"

	"shunt/agent/linux/netdev"
	"shunt/bpf"
	"shunt/maps"
)

// nativeConflicts are the features of a NIC that rule native XDP out.
var nativeConflicts = []struct{ feature, reason string }{
	{"rx-vlan-hw-parse", "which hides VLAN tags from XDP"},
	{"rx-vlan-stag-hw-parse", "which hides VLAN tags from XDP"},
	{"rx-lro", "which TCP would lose"},
	{"rx-gro-hw", "which TCP would lose"},
}

// HasNativeXDP says whether the settings and the datapath allow native XDP.
func (f *FastPath) HasNativeXDP() bool { return f.collection.Programs[bpf.ShuntProgShuntNative] != nil }

// AdjustNativeXDP adds the short cut from the uplink's driver to real taps to a device that has its hooks, or takes it
// away if the settings or the device no longer allow it. An error says why the uplink has to make do with TC. A tap
// joins only while the uplink has the program, so that other nodes are spared the requests to the kernel.
func (f *FastPath) AdjustNativeXDP(ifindex maps.Ifindex, role Role) error {
	path, program := linkPath(f.pinPath, ifindex, nativeInput), f.collection.Programs[bpf.ShuntProgShuntNative]
	switch {
	case program == nil:
		return unpinLink(path)
	case role != UplinkRole:
		return errors.Join(unpinLink(path), f.listTap(ifindex))
	}
	err := attachNative(path, ifindex, program)
	if f.native = err == nil; !f.native {
		return errors.Join(err, unpinLink(path))
	}
	return nil
}

func attachNative(path string, ifindex maps.Ifindex, program *ebpf.Program) error {
	device, err := netlink.LinkByIndex(int(ifindex))
	if err != nil {
		return err
	}
	if err := checkNativeUplink(device); err != nil {
		return err
	}
	if err := pinLink(path, ifindex, program, func() (link.Link, error) {
		return link.AttachXDP(link.XDPOptions{Interface: int(ifindex), Program: program, Flags: link.XDPDriverMode})
	}); err != nil {
		return fmt.Errorf("the driver of %s refuses the program at MTU %d: %w", device.Attrs().Name, device.Attrs().MTU, err)
	}
	return nil
}

func checkNativeUplink(device netlink.Link) error {
	name := device.Attrs().Name
	// A bond hands the program to legs that come and go, each with features of its own.
	if kind := device.Type(); kind != "device" && kind != "veth" {
		return fmt.Errorf("%s is of type %s, not a NIC", name, kind)
	}
	active, err := netdev.Features(name)
	for _, conflict := range nativeConflicts {
		if active[conflict.feature] {
			return fmt.Errorf("%s has %s on, %s", name, conflict.feature, conflict.reason)
		}
	}
	return err
}

// listTap tells the program whether it may send to a device. The kernel unlists a device that goes.
func (f *FastPath) listTap(ifindex maps.Ifindex) (err error) {
	taps, plain := f.collection.Maps[bpf.ShuntMapTaps], false
	if f.native {
		plain, err = f.isPlainTap(ifindex)
	}
	if plain {
		return taps.Put(ifindex, ifindex)
	}
	if failure := taps.Delete(ifindex); !errors.Is(failure, ebpf.ErrKeyNotExist) {
		return errors.Join(err, failure)
	}
	return err
}

// isPlainTap says whether a device is a tap without a shaper or an egress filter, both of which XDP would skip.
func (f *FastPath) isPlainTap(ifindex maps.Ifindex) (bool, error) {
	device, err := netlink.LinkByIndex(int(ifindex))
	if err != nil || device.Type() != "tuntap" {
		return false, err
	}
	if err := f.checkNoForeignFilter(ifindex, tcEgress, 0); errors.Is(err, ErrForeignFilter) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	qdiscs, err := listQdiscs(device)
	// The qdiscs that the kernel adds by itself have no handle.
	return err == nil && !slices.ContainsFunc(qdiscs, func(qdisc netlink.Qdisc) bool {
		return qdisc.Attrs().Handle != 0 && qdisc.Type() != "noqueue" && qdisc.Type() != "clsact"
	}), err
}
