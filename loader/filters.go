package loader

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netdev"
	"shunt/maps"
)

// Kernels without tcx take the programs as classifiers on a clsact qdisc.
const (
	// filterPriority is late, so that other filters see a packet first.
	filterPriority = 0xf000
	filterHandle   = 1
)

func deviceAt(ifindex maps.Ifindex) netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: int(ifindex)}}
}

func clsactOn(ifindex maps.Ifindex) netlink.Qdisc {
	return &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: int(ifindex), Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT,
	}}
}

func (p point) parent() uint32 {
	if p == tcEgress {
		return netlink.HANDLE_MIN_EGRESS
	}
	return netlink.HANDLE_MIN_INGRESS
}

func isHook(filter netlink.Filter) bool {
	return netdev.IsOwnProgram(filter) && filter.Attrs().Priority == filterPriority
}

// filtersAt returns the device's filter of ours, if any, and how many others it has. No such device has none.
func filtersAt(ifindex maps.Ifindex, at point) (ours *netlink.BpfFilter, foreign int, err error) {
	filters, err := netlink.FilterList(deviceAt(ifindex), at.parent())
	if err != nil {
		return nil, 0, fmt.Errorf("list TC filters: %w", err)
	}
	for _, filter := range filters {
		if isHook(filter) {
			ours = filter.(*netlink.BpfFilter)
		} else {
			foreign++
		}
	}
	return ours, foreign, nil
}

func attachFilter(ifindex maps.Ifindex, at point, program *ebpf.Program, missing func()) error {
	id, err := programID(program)
	if err != nil {
		return err
	}
	ours, _, err := filtersAt(ifindex, at)
	if err != nil || ours != nil && ours.Id == int(id) {
		return err
	}
	if ours == nil {
		if err := addClsact(ifindex); err != nil {
			return err
		}
		missing()
	}
	return putFilter(ifindex, at.parent(), filterPriority, program)
}

func putFilter(ifindex maps.Ifindex, parent uint32, priority uint16, program *ebpf.Program) error {
	return netlink.FilterReplace(&netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{
			LinkIndex: int(ifindex), Parent: parent, Handle: filterHandle, Priority: priority, Protocol: unix.ETH_P_ALL,
		},
		Fd: program.FD(), Name: netdev.OwnProgram, DirectAction: true,
	})
}

func addClsact(ifindex maps.Ifindex) error {
	err := netlink.QdiscAdd(clsactOn(ifindex))
	if !errors.Is(err, unix.EEXIST) {
		return err
	}
	// The qdisc "ingress" takes the same place, and would run an egress filter on incoming packets.
	qdiscs, err := listQdiscs(deviceAt(ifindex))
	if slices.ContainsFunc(qdiscs, func(qdisc netlink.Qdisc) bool { return qdisc.Type() == "ingress" }) {
		return ErrForeignFilter
	}
	return err
}

// listQdiscs lists those of every device if device is nil.
func listQdiscs(device netlink.Link) ([]netlink.Qdisc, error) {
	qdiscs, err := netdev.Consistent(func() ([]netlink.Qdisc, error) { return netlink.QdiscList(device) })
	if err != nil {
		return nil, fmt.Errorf("list qdiscs: %w", err)
	}
	return qdiscs, nil
}

// detachFilters leaves the qdisc. The kernel stops a device while it adds or removes one, and that can lose packets.
func detachFilters(ifindex maps.Ifindex) error {
	for _, at := range []point{tcIngress, tcEgress} {
		ours, _, err := filtersAt(ifindex, at)
		if err != nil {
			return err
		}
		if ours == nil {
			continue
		}
		if err := removeFilter(ours); err != nil {
			return err
		}
	}
	return nil
}

func removeFilter(filter netlink.Filter) error {
	if err := netlink.FilterDel(&netlink.GenericFilter{FilterAttrs: *filter.Attrs(), FilterType: filter.Type()}); !goneOrNil(err) {
		return fmt.Errorf("remove a TC filter: %w", err)
	}
	return nil
}

// FreeIngress removes from the devices each clsact qdisc that has no filters, and reports whether there was any. OVS
// needs its place to police a device.
func FreeIngress(devices ...maps.Ifindex) (freed bool, err error) {
	// A deletion does not name the kind, and would as well take the qdisc that OVS is just putting its policer on.
	occupied, err := devicesWithClsact()
	for _, ifindex := range occupied {
		if !slices.Contains(devices, ifindex) || hasFilters(ifindex, tcIngress, tcEgress) {
			continue
		}
		failure := netlink.QdiscDel(clsactOn(ifindex))
		freed = freed || failure == nil
		if !goneOrNil(failure) {
			err = errors.Join(err, fmt.Errorf("remove the clsact qdisc of the device with index %d: %w", ifindex, failure))
		}
	}
	return freed, err
}

// hasFilters says yes when it cannot tell.
func hasFilters(ifindex maps.Ifindex, points ...point) bool {
	return slices.ContainsFunc(points, func(at point) bool {
		ours, foreign, err := filtersAt(ifindex, at)
		return err != nil || ours != nil || foreign > 0
	})
}

func devicesWithClsact() (devices []maps.Ifindex, err error) {
	qdiscs, err := listQdiscs(nil)
	for _, qdisc := range qdiscs {
		if qdisc.Type() == "clsact" {
			devices = append(devices, maps.Ifindex(qdisc.Attrs().LinkIndex))
		}
	}
	return devices, err
}

// goneOrNil accepts that the device, or another process that detaches, was quicker.
func goneOrNil(err error) bool {
	return err == nil || errors.Is(err, unix.ENODEV) || errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EINVAL)
}

func detachFiltersBut(keep func(maps.Ifindex) bool) error {
	devices, err := devicesWithClsact()
	for _, ifindex := range slices.DeleteFunc(devices, keep) {
		err = errors.Join(err, detachFilters(ifindex))
	}
	return err
}
