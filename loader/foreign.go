package loader

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/nfnetlink"
	"shunt/maps"
)

// ErrForeignFilter says that a device has traffic control of another owner, which a redirect would skip.
var ErrForeignFilter = errors.New("another program filters, polices or shapes the device's traffic with TC")

// shapers are the qdiscs that hold packets back or drop them on purpose.
var shapers = []string{"cake", "hfsc", "htb", "netem", "tbf"}

// checkNothingSkipped fails if a redirect from or to a device would pass by another's traffic control. Both
// hooks skip what follows them on the way in. XDP skips all that is on the way out too.
func (f *FastPath) checkNothingSkipped(ifindex maps.Ifindex, role Role) error {
	policers := 0
	if role == PolicedPortRole {
		policers = 1
	}
	err := f.checkNoForeignFilter(ifindex, tcIngress, policers)
	if err != nil || f.hook == TC {
		return err
	}
	if err := f.checkNoForeignFilter(ifindex, tcEgress, 0); err != nil {
		return err
	}
	kind, err := rootQdisc(ifindex)
	if slices.Contains(shapers, kind) {
		return ErrForeignFilter
	}
	return err
}

// checkNoForeignFilter looks for more classic filters than expected, and for tcx programs besides our pinned link's.
func (f *FastPath) checkNoForeignFilter(ifindex maps.Ifindex, at point, expected int) error {
	_, foreign, err := filtersAt(ifindex, at)
	if foreign > expected {
		return ErrForeignFilter
	}
	if err != nil {
		return err
	}
	attached, err := link.QueryPrograms(link.QueryOptions{Target: int(ifindex), Attach: at.tcx()})
	switch {
	case !goneOrNil(err): // A kernel without tcx finds the query invalid.
		return fmt.Errorf("list tcx programs: %w", err)
	case err != nil || len(attached.Programs) == 0:
		return nil
	}
	ours, err := linkedProgram(linkPath(f.pinPath, ifindex, at), ifindex)
	if err == nil && slices.ContainsFunc(attached.Programs, func(p link.AttachedProgram) bool { return p.ID != ours }) {
		return ErrForeignFilter
	}
	return err
}

// HasTCX reports whether the kernel attaches TC programs without a qdisc, as it does from Linux 6.6 on.
func HasTCX() bool {
	const loopback = 1
	_, err := link.QueryPrograms(link.QueryOptions{Target: loopback, Attach: ebpf.AttachTCXIngress})
	return err == nil
}

// rootQdisc returns the kind of a device's root qdisc. The library would list those of all devices to find it.
func rootQdisc(ifindex maps.Ifindex) (string, error) {
	request, device := nl.NewNetlinkRequest(unix.RTM_GETLINK, unix.NLM_F_ACK), nl.NewIfInfomsg(unix.AF_UNSPEC)
	device.Index = int32(ifindex)
	request.AddData(device)
	replies, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	if err != nil {
		return "", fmt.Errorf("read the device's qdisc: %w", err)
	}
	return unix.ByteSliceToString(nfnetlink.Attributes(replies[0][unix.SizeofIfInfomsg:]).Get(unix.IFLA_QDISC)), nil
}
