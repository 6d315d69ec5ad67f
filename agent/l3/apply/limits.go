package apply

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/netdev"
	"shunt/agent/model"
)

// Rate limits are u32 filters with a policer, laid out as the stock agent's are, so that either adopts the other's.
const (
	limitPriority = 1
	// The offsets of the addresses in an IPv4 header.
	sourceOffset, destinationOffset = 12, 16
)

// direction is one of the two that a device's traffic is policed in.
type direction struct {
	name string
	// qdisc holds the filters, each of which matches its address at offset.
	qdisc  netlink.Qdisc
	offset int32
	want   map[netip.Addr]model.Policer
}

func (p *pass) compareLimits(device *plan.Device) (err error) {
	if !device.External {
		return nil
	}
	var qdiscs []netlink.Qdisc
	link, index := p.Links[device.Name], 0
	if link != nil {
		index = link.Attrs().Index
		if qdiscs, err = netdev.Consistent(func() ([]netlink.Qdisc, error) { return p.NS.QdiscList(link) }); err != nil {
			return fmt.Errorf("list the qdiscs of %s: %w", device.Name, err)
		}
	}
	ingress := &netlink.Ingress{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: index, Parent: netlink.HANDLE_INGRESS, Handle: netlink.MakeHandle(0xffff, 0)}}
	egress := netlink.NewHtb(netlink.QdiscAttrs{LinkIndex: index, Parent: netlink.HANDLE_ROOT, Handle: netlink.MakeHandle(1, 0)})
	return errors.Join(
		p.comparePolicers(device.Name, qdiscs, direction{"to", ingress, destinationOffset, device.Ingress}),
		p.comparePolicers(device.Name, qdiscs, direction{"from", egress, sourceOffset, device.Egress}))
}

func (p *pass) comparePolicers(device string, qdiscs []netlink.Qdisc, d direction) (err error) {
	link := p.Links[device]
	var filters []netlink.Filter
	i := slices.IndexFunc(qdiscs, func(q netlink.Qdisc) bool {
		return q.Type() == d.qdisc.Type() && q.Attrs().Parent == d.qdisc.Attrs().Parent
	})
	if i >= 0 {
		d.qdisc = qdiscs[i]
		if filters, err = netdev.Consistent(func() ([]netlink.Filter, error) { return p.NS.FilterList(link, d.qdisc.Attrs().Handle) }); err != nil {
			return fmt.Errorf("list the filters of %s: %w", device, err)
		}
	}
	var changes []model.Change
	note := func(action model.Action, addr netip.Addr, rate uint32) {
		text := fmt.Sprintf("%s %s dev %s %d kbit/s", d.name, addr, device, uint64(rate)*8/1000)
		changes = append(changes, model.Change{Action: action, Kind: "limit", Text: text})
	}
	missing, unused := maps.Clone(d.want), len(d.want) == 0
	var stale []netlink.Filter
	for _, filter := range filters {
		have, polices := netdev.PolicingOf(filter)
		switch policer, wanted := missing[have.Address]; {
		case netdev.IsOwnProgram(filter): // It may go with the qdisc, and comes back when the router is resumed.
		case !polices || filter.Attrs().Priority != limitPriority:
			unused = false
		case wanted && have.Is(policer):
			delete(missing, have.Address)
		default:
			stale = append(stale, &netlink.U32{FilterAttrs: *filter.Attrs()})
			note(model.Remove, have.Address, have.BytesPerSecond)
		}
	}
	for addr, policer := range missing {
		note(model.Add, addr, policer.BytesPerSecond)
	}
	if len(changes) == 0 {
		return nil
	}
	p.Step(func() (err error) {
		if unused {
			err = p.NS.QdiscDel(d.qdisc) // Its filters go with it.
		} else if i < 0 {
			err = p.addQdisc(d.qdisc, qdiscs)
		}
		if err == nil && !unused {
			err = p.replaceFilters(link, d, missing, stale)
		}
		if err != nil {
			return fmt.Errorf("set the rate limits of %s, which need the kernel's sch_ingress, sch_htb, cls_u32 and act_police: %w", device, err)
		}
		return nil
	}, changes...)
	return nil
}

// addQdisc takes the place of the clsact qdisc, on which the fast path has its hooks before Linux 6.6.
func (p *pass) addQdisc(qdisc netlink.Qdisc, present []netlink.Qdisc) error {
	for _, other := range present {
		if other.Type() == "clsact" && other.Attrs().Parent == qdisc.Attrs().Parent {
			if err := p.NS.QdiscDel(other); err != nil {
				return err
			}
		}
	}
	return p.NS.QdiscAdd(qdisc)
}

// replaceFilters adds before it removes, so an address is never without a limit.
func (p *pass) replaceFilters(link netlink.Link, d direction, missing map[netip.Addr]model.Policer, stale []netlink.Filter) error {
	for addr, policer := range missing {
		if err := p.NS.FilterAdd(newPolicingFilter(link, d.qdisc.Attrs().Handle, d.offset, addr, policer)); err != nil {
			return fmt.Errorf("limit %s: %w", addr, err)
		}
	}
	for _, filter := range stale {
		if err := p.NS.FilterDel(filter); err != nil {
			return fmt.Errorf("remove a limit: %w", err)
		}
	}
	return nil
}

func newPolicingFilter(link netlink.Link, parent uint32, offset int32, addr netip.Addr, policer model.Policer) *netlink.U32 {
	place := netlink.FilterAttrs{LinkIndex: link.Attrs().Index, Parent: parent, Priority: limitPriority, Protocol: unix.ETH_P_IP}
	return netdev.PolicingFilter(place, netlink.TcU32Key{Mask: 1<<32 - 1, Val: binary.BigEndian.Uint32(addr.AsSlice()), Off: offset}, policer)
}
