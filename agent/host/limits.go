package host

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netdev"
	"shunt/agent/router"
)

// Rate limits are u32 filters with a policer, laid out as the stock agent's are, so that either adopts the other's.
const (
	limitPriority = 1
	// policerMTU admits the largest packet that segmentation offload makes.
	policerMTU = 64 << 10
	// The offsets of the addresses in an IPv4 header.
	sourceOffset, destinationOffset = 12, 16
)

func (p *pass) applyLimits(link netlink.Link, device *router.Device) error {
	if !device.External {
		return nil
	}
	qdiscs, err := netdev.Consistent(func() ([]netlink.Qdisc, error) { return p.ns.QdiscList(link) })
	if err != nil {
		return fmt.Errorf("list qdiscs: %w", err)
	}
	index := link.Attrs().Index
	ingress := &netlink.Ingress{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: index, Parent: netlink.HANDLE_INGRESS, Handle: netlink.MakeHandle(0xffff, 0)}}
	egress := netlink.NewHtb(netlink.QdiscAttrs{LinkIndex: index, Parent: netlink.HANDLE_ROOT, Handle: netlink.MakeHandle(1, 0)})
	err = errors.Join(
		p.applyPolicers(link, qdiscs, ingress, destinationOffset, device.Ingress),
		p.applyPolicers(link, qdiscs, egress, sourceOffset, device.Egress))
	if err != nil {
		return fmt.Errorf("set rate limits, which need the kernel's sch_ingress, sch_htb, cls_u32 and act_police: %w", err)
	}
	return nil
}

// applyPolicers hangs want on a qdisc like the given one, each matching its address at offset.
func (p *pass) applyPolicers(link netlink.Link, qdiscs []netlink.Qdisc, qdisc netlink.Qdisc, offset int32, want map[netip.Addr]router.Policer) error {
	switch i := slices.IndexFunc(qdiscs, func(q netlink.Qdisc) bool {
		return q.Type() == qdisc.Type() && q.Attrs().Parent == qdisc.Attrs().Parent
	}); {
	case i >= 0:
		qdisc = qdiscs[i]
	case len(want) == 0:
		return nil
	default:
		if err := p.ns.QdiscAdd(qdisc); err != nil {
			return fmt.Errorf("add the %s qdisc: %w", qdisc.Type(), err)
		}
	}
	parent := qdisc.Attrs().Handle
	filters, err := netdev.Consistent(func() ([]netlink.Filter, error) { return p.ns.FilterList(link, parent) })
	if err != nil {
		return err
	}
	missing := maps.Clone(want)
	var stale []netlink.Filter
	for _, filter := range filters {
		addr, police := policedAddress(filter)
		if police == nil {
			continue
		}
		if policer, ok := missing[addr]; ok && polices(police, policer) {
			delete(missing, addr)
		} else {
			stale = append(stale, &netlink.U32{FilterAttrs: *filter.Attrs()})
		}
	}
	// A new filter comes after the old one, so the address is never without a limit.
	for addr, policer := range missing {
		if err := p.ns.FilterAdd(newPolicingFilter(link, parent, offset, addr, policer)); err != nil {
			return fmt.Errorf("limit %s: %w", addr, err)
		}
		p.Changed = true
	}
	for _, filter := range stale {
		if err := p.ns.FilterDel(filter); err != nil {
			return fmt.Errorf("remove a limit: %w", err)
		}
		p.Changed = true
	}
	return nil
}

func newPolicingFilter(link netlink.Link, parent uint32, offset int32, addr netip.Addr, policer router.Policer) *netlink.U32 {
	police := netlink.NewPoliceAction()
	police.Rate, police.Burst, police.Mtu = policer.BytesPerSecond, policer.BurstBytes, policerMTU
	police.ExceedAction = netlink.TC_POLICE_SHOT
	return &netlink.U32{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: link.Attrs().Index, Parent: parent, Priority: limitPriority, Protocol: unix.ETH_P_IP},
		ClassId:     netlink.MakeHandle(0, 1),
		Sel: &netlink.TcU32Sel{
			Flags: nl.TC_U32_TERMINAL,
			Keys:  []netlink.TcU32Key{{Mask: 1<<32 - 1, Val: binary.BigEndian.Uint32(addr.AsSlice()), Off: offset}},
		},
		Actions: []netlink.Action{police},
	}
}

// policedAddress returns a nil policer for a filter that is not a rate limit.
func policedAddress(filter netlink.Filter) (netip.Addr, *netlink.PoliceAction) {
	u32, ok := filter.(*netlink.U32)
	if !ok || u32.Priority != limitPriority || u32.Sel == nil || len(u32.Sel.Keys) != 1 {
		return netip.Addr{}, nil
	}
	police := u32.Police
	if police == nil && len(u32.Actions) == 1 {
		police, _ = u32.Actions[0].(*netlink.PoliceAction)
	}
	return netdev.Addr(binary.BigEndian.AppendUint32(nil, u32.Sel.Keys[0].Val)), police
}

// polices allows for the burst's rounding: the kernel keeps it as a time, and gives it back in whole microseconds.
func polices(have *netlink.PoliceAction, want router.Policer) bool {
	slack := 2*int64(want.BytesPerSecond)/1e6 + 2
	difference := int64(have.Burst) - int64(want.BurstBytes)
	return have.Rate == want.BytesPerSecond && max(difference, -difference) <= slack
}
