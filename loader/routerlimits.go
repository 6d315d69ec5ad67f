package loader

import (
	"errors"
	"fmt"
	stdmaps "maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"

	"shunt/agent/linux/netdev"
	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// budgetPriority is after a router's policers, and before its hooks.
const budgetPriority = filterPriority - 1

// routerLimits are those of one router's addresses, as the programs share them with its policers.
type routerLimits struct {
	// entries is nil unless the router has limits, and they are shared. unshared says why not.
	entries  map[bpf.ShuntAddressKey]bpf.ShuntBudget
	unshared error
}

// limit has what a router's policers pass pay into the budgets that its hits pay into. It reports whether that has changed
// anything, after which the router has to be added again.
func (m *routerMaps) limit(router *model.Router, written *writtenRouter) (changed bool) {
	old, made := written.limits, written.hooks.hooksMade
	written.limits = routerLimits{}
	if maps.HasLimits(router) && m.mayHook() != (hookUse{}) {
		written.limits.unshared = InRouter(router.ID, func() (err error) {
			written.limits.entries, err = written.hooks.followPolicers(router, m.kernel[bpf.ShuntMapPrograms])
			return err
		})
	}
	now := written.limits.entries
	return made != written.hooks.hooksMade || (old.entries == nil) != (now == nil) || !stdmaps.Equal(old.entries, now)
}

// served returns a router as the programs are to know it. An address that still has a limit there stays slow.
func (l routerLimits) served(router Router) Router {
	if l.entries != nil {
		router.Router = maps.WithoutLimits(router.Router)
	}
	return router
}

// writeLimits is for a router that is suspended.
func (m *routerMaps) writeLimits(router *model.Router, written *writtenRouter) error {
	var gateway bpf.ShuntLimitedGateway
	if len(written.limits.entries) > 0 {
		gateway = maps.CompileLimitedGateway(router)
	}
	if _, err := m.budgets.set(router.ID, written.limits.entries); err != nil {
		return err
	}
	if err := m.kernel[bpf.ShuntMapLimitedGateways].Put(written.slot, gateway); err != nil {
		return fmt.Errorf("write the map %s: %w", bpf.ShuntMapLimitedGateways, err)
	}
	return nil
}

// NotLimited says why those of a router's addresses that have a rate limit stay slow, if they do.
func (r *Routers) NotLimited(id model.RouterID) error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if _, known := r.slot(id); known {
		return r.open.routers[id].limits.unshared
	}
	return nil
}

// followPolicers puts a filter behind the policers of a router's external device, in the current namespace. It returns a
// budget for each that it finds there, so that the fast path keeps just the limits that are in force.
func (h *routerHooks) followPolicers(router *model.Router, programs *ebpf.Map) (map[bpf.ShuntAddressKey]bpf.ShuntBudget, error) {
	var id ebpf.ProgramID
	if programs.Lookup(bpf.ShuntSharedProgramPROGRAM_LIMIT_IN, &id) != nil {
		return nil, errors.New("that takes the kernel datapath")
	}
	// The folder tells a detach that there is something to remove.
	if err := os.MkdirAll(filepath.Join(h.pinPath, linksFolder), 0o700); err != nil {
		return nil, err
	}
	entries, key := map[bpf.ShuntAddressKey]bpf.ShuntBudget{}, maps.KeyOfRouter(router.ID)
	devices := maps.RouterDevices(router)
	i := slices.IndexFunc(devices, func(device maps.RouterDevice) bool { return device.Gateway })
	if i < 0 {
		return entries, nil
	}
	link, err := netlink.LinkByName(devices[i].Name)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", devices[i].Name, err)
	}
	qdiscs, err := policingQdiscs(maps.Ifindex(link.Attrs().Index))
	if err != nil {
		return nil, err
	}
	for at, qdisc := range qdiscs {
		filters, err := filtersOn(qdisc)
		if err != nil {
			return nil, err
		}
		before := len(entries)
		for _, filter := range filters {
			policing, polices := netdev.PolicingOf(filter)
			if polices && !policing.Continues {
				return nil, fmt.Errorf("the policer of %s is another owner's", policing.Address)
			}
			if polices {
				maps.AddAddressBudget(entries, key, policing.Address, at == tcEgress, policing.Policer)
			}
		}
		if len(entries) == before {
			continue
		}
		if h.budgetStubs[at] == nil {
			program, err := stub{router: key, at: at, pays: true}.load(programs)
			if err != nil {
				return nil, err
			}
			h.budgetStubs[at] = program
		}
		if err := h.attachOn(qdisc, budgetPriority, h.budgetStubs[at]); err != nil {
			return nil, err
		}
	}
	return entries, nil
}

// policingQdiscs returns those on which a router's device may have policers.
func policingQdiscs(device maps.Ifindex) (map[point]netlink.Qdisc, error) {
	qdiscs, err := listQdiscs(deviceAt(device))
	found := map[point]netlink.Qdisc{}
	for _, qdisc := range qdiscs {
		if at, polices := policingPoint(qdisc); polices {
			found[at] = qdisc
		}
	}
	return found, err
}

func policingPoint(qdisc netlink.Qdisc) (at point, polices bool) {
	if qdisc.Type() == "ingress" {
		return tcIngress, true
	}
	return tcEgress, qdisc.Type() == "htb" && qdisc.Attrs().Parent == netlink.HANDLE_ROOT
}

func filtersOn(qdisc netlink.Qdisc) ([]netlink.Filter, error) {
	device := deviceAt(maps.Ifindex(qdisc.Attrs().LinkIndex))
	filters, err := netdev.Consistent(func() ([]netlink.Filter, error) { return netlink.FilterList(device, qdisc.Attrs().Handle) })
	if err != nil {
		return nil, fmt.Errorf("list TC filters: %w", err)
	}
	return filters, nil
}

// attachOn makes a program the filter of that priority.
func (h *routerHooks) attachOn(qdisc netlink.Qdisc, priority uint16, program *ebpf.Program) error {
	id, err := programID(program)
	if err != nil {
		return err
	}
	filters, err := filtersOn(qdisc)
	i := slices.IndexFunc(filters, func(f netlink.Filter) bool { return netdev.IsOwnProgram(f) && f.Attrs().Priority == priority })
	if err != nil || i >= 0 && filters[i].(*netlink.BpfFilter).Id == int(id) {
		return err
	}
	if i < 0 {
		h.hooksMade++
	}
	return putFilter(maps.Ifindex(qdisc.Attrs().LinkIndex), qdisc.Attrs().Handle, priority, program)
}

// attachToGateway is attachTC for a device that may have policers. Without tcx, the qdisc of those on the way in leaves no
// room for clsact. The hooks then go behind the policers, on that qdisc and on the root one.
func (h *routerHooks) attachToGateway(device maps.Ifindex, at point, program *ebpf.Program) error {
	if HasTCX() {
		return h.attachTC(device, at, program)
	}
	qdiscs, err := policingQdiscs(device)
	if err != nil {
		return err
	}
	if qdiscs[tcIngress] == nil {
		if root := qdiscs[tcEgress]; root != nil && at == tcEgress {
			err = removePrograms(root, filterPriority)
		}
		return errors.Join(err, h.attachTC(device, at, program))
	}
	if qdiscs[at] == nil {
		qdiscs[at] = netlink.NewHtb(netlink.QdiscAttrs{LinkIndex: int(device), Parent: netlink.HANDLE_ROOT, Handle: netlink.MakeHandle(1, 0)})
		if err := netlink.QdiscAdd(qdiscs[at]); err != nil {
			return fmt.Errorf("add an htb qdisc: %w", err)
		}
	}
	return h.attachOn(qdiscs[at], filterPriority, program)
}

// removePrograms removes our filters of these priorities, and with them a root qdisc that was there only for a hook.
func removePrograms(qdisc netlink.Qdisc, priorities ...uint16) error {
	filters, err := filtersOn(qdisc)
	if len(filters) == 1 && isHook(filters[0]) && qdisc.Type() == "htb" {
		if err := netlink.QdiscDel(qdisc); !goneOrNil(err) {
			return fmt.Errorf("remove an htb qdisc: %w", err)
		}
		return nil
	}
	for _, filter := range filters {
		if netdev.IsOwnProgram(filter) && slices.Contains(priorities, filter.Attrs().Priority) {
			err = errors.Join(err, removeFilter(filter))
		}
	}
	return err
}

// detachFromPolicers takes all programs off the policers' qdiscs in the current namespace.
func detachFromPolicers() error {
	qdiscs, err := listQdiscs(nil)
	for _, qdisc := range qdiscs {
		if _, polices := policingPoint(qdisc); polices {
			err = errors.Join(err, removePrograms(qdisc, budgetPriority, filterPriority))
		}
	}
	return err
}
