package apply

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

	"shunt/agent/l3/plan"
	"shunt/agent/linux/netdev"
	"shunt/agent/model"
)

// Rate limits are u32 filters with a policer, laid out as the stock agent's are, so that either adopts the other's.
const (
	limitPriority = 1
	// policerMTU admits the largest packet that segmentation offload makes.
	policerMTU = 64 << 10
	// The offsets of the addresses in an IPv4 header.
	sourceOffset, destinationOffset = 12, 16
)

// direction is one of the two that a device's traffic is policed in.
type direction struct {
	name string
	// qdisc holds the filters, each of which matches its address at offset.
	qdisc  netlink.Qdisc
	offset int32
	want   map[netip.Addr]plan.Policer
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
		addr, police := policedAddress(filter)
		switch policer, wanted := missing[addr]; {
		case police == nil:
			unused = false
		case wanted && polices(police, policer):
			delete(missing, addr)
		default:
			stale = append(stale, &netlink.U32{FilterAttrs: *filter.Attrs()})
			note(model.Remove, addr, police.Rate)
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
func (p *pass) replaceFilters(link netlink.Link, d direction, missing map[netip.Addr]plan.Policer, stale []netlink.Filter) error {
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

func newPolicingFilter(link netlink.Link, parent uint32, offset int32, addr netip.Addr, policer plan.Policer) *netlink.U32 {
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
func polices(have *netlink.PoliceAction, want plan.Policer) bool {
	slack := 2*int64(want.BytesPerSecond)/1e6 + 2
	difference := int64(have.Burst) - int64(want.BurstBytes)
	return have.Rate == want.BytesPerSecond && max(difference, -difference) <= slack
}
