package loader

import (
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netdev"
	"shunt/agent/model"
	"shunt/maps"
)

// OVS polices a tap on the qdisc "ingress", which has no egress hook and takes the place of clsact. So where hooks need
// clsact, a stand-in for OVS's policer goes on that, behind the input hook. OVS then fails to add its own, and tries
// again at each change to its configuration.
const (
	standInPriority = filterPriority + 1
	// ovsPolicerPriority is that of the matchall filter which OVS adds.
	ovsPolicerPriority = 1
)

// ingressFilters are those on a device's way in.
type ingressFilters struct {
	device maps.Ifindex
	// standIn is nil if there is none.
	standIn netlink.Filter
	netdev.Policing
	others []netlink.Filter
}

func readIngress(device maps.Ifindex) (ingressFilters, error) {
	in := ingressFilters{device: device}
	filters, err := netlink.FilterList(deviceAt(device), tcIngress.parent())
	if err != nil {
		return in, fmt.Errorf("list TC filters: %w", err)
	}
	for _, filter := range filters {
		if policing, ok := netdev.PolicingOf(filter); ok && filter.Attrs().Priority == standInPriority {
			in.standIn, in.Policing = filter, policing
		} else {
			in.others = append(in.others, filter)
		}
	}
	return in, nil
}

// set adds, alters or removes the stand-in. The device must have either qdisc.
func (in ingressFilters) set(policer model.Policer) (err error) {
	place := netlink.FilterAttrs{LinkIndex: int(in.device), Parent: tcIngress.parent(), Priority: standInPriority, Protocol: unix.ETH_P_ALL}
	switch none := policer == (model.Policer{}); {
	case none && in.standIn == nil, in.Is(policer):
	case none:
		err = netlink.FilterDel(&netlink.GenericFilter{FilterAttrs: place, FilterType: in.standIn.Type()})
	default:
		// With a handle of our choice, two processes that add it at once cannot both succeed.
		if place.Handle = filterHandle; in.standIn != nil {
			place.Handle = in.standIn.Attrs().Handle
		}
		err = netlink.FilterReplace(netdev.PolicingFilter(place, netlink.TcU32Key{}, policer))
	}
	if err != nil {
		return fmt.Errorf("police the device, which needs the kernel's cls_u32 and act_police: %w", err)
	}
	return nil
}

// swapQdisc replaces a device's ingress or clsact qdisc, and its filters, with another that has only a stand-in.
func swapQdisc(device maps.Ifindex, qdisc netlink.Qdisc, policer model.Policer) error {
	// A deletion does not name the kind.
	if err := netlink.QdiscDel(clsactOn(device)); !goneOrNil(err) {
		return fmt.Errorf("remove a qdisc: %w", err)
	}
	if policer == (model.Policer{}) {
		return nil
	}
	if err := netlink.QdiscAdd(qdisc); err != nil {
		return fmt.Errorf("add the qdisc %s: %w", qdisc.Type(), err)
	}
	return ingressFilters{device: device}.set(policer)
}

// HoldPolicer comes before Attach, with what OVS is configured to police a tap with, or with none. It does nothing where
// hooks need no qdisc.
func (f *FastPath) HoldPolicer(device maps.Ifindex, policer model.Policer) error {
	if !f.noTCX {
		return nil
	}
	in, err := readIngress(device)
	none := policer == model.Policer{}
	if err != nil || none && in.standIn == nil {
		return err
	}
	// The input hook shows that the qdisc is clsact, and spares a list of every device's.
	if !slices.ContainsFunc(in.others, isHook) {
		err = addClsact(device)
	}
	if !errors.Is(err, ErrForeignFilter) {
		return errors.Join(err, in.set(policer))
	}
	// Without a filter, OVS is about to add its policer. With two, one is not a policer.
	if in.standIn != nil && len(in.others) > 0 || in.standIn == nil && len(in.others) != 1 {
		return err
	}
	// A kernel that cannot make the stand-in has to say so while OVS's policer is still there.
	if err := in.set(policer); err != nil {
		return err
	}
	return swapQdisc(device, clsactOn(device), policer)
}

// ReturnPolicers gives OVS back the place of its policer on each device that has a stand-in and no other filters, but
// those to keep. configured has the policers that OVS should have. If it is nil, each limit stays as it is. It
// reports whether it has removed any qdisc, after which OVS should be made to try again.
func ReturnPolicers(pinPath string, configured map[maps.Ifindex]model.Policer, keep func(maps.Ifindex) bool) (returned bool, err error) {
	// The agent and a command that detaches must not exchange one device's qdisc at once. Without pins there is no such command.
	if lock, err := lockPins(pinPath); err == nil {
		defer lock.Close()
	}
	qdiscs, err := listQdiscs(nil)
	for _, qdisc := range qdiscs {
		device := maps.Ifindex(qdisc.Attrs().LinkIndex)
		if qdisc.Attrs().Parent != netlink.HANDLE_INGRESS || keep(device) {
			continue
		}
		in, failure := readIngress(device)
		if in.standIn != nil {
			policer := in.Policer
			if configured != nil {
				policer = configured[device]
			}
			var swapped bool
			swapped, failure = in.giveBack(qdisc, policer)
			returned = returned || swapped
		}
		if failure != nil && !errors.Is(failure, unix.ENODEV) {
			err = errors.Join(err, fmt.Errorf("the device with index %d: %w", device, failure))
		}
	}
	return returned, err
}

// giveBack leaves a policer in force, since OVS adds its own only if it has noticed that it has none.
func (in ingressFilters) giveBack(qdisc netlink.Qdisc, policer model.Policer) (swapped bool, err error) {
	// OVS's policer lands on clsact if it adds that while the qdiscs are swapped.
	foreign := slices.ContainsFunc(in.others, func(filter netlink.Filter) bool {
		return filter.Type() != "matchall" || filter.Attrs().Priority != ovsPolicerPriority
	})
	clsact := qdisc.Type() == "clsact"
	if foreign || clsact && hasFilters(in.device, tcEgress) || !clsact && policer != (model.Policer{}) {
		return false, in.set(policer)
	}
	return true, swapQdisc(in.device, &netlink.Ingress{QdiscAttrs: *clsactOn(in.device).Attrs()}, policer)
}
