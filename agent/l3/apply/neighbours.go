package apply

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/netdev"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
	"shunt/agent/namespace"
	"shunt/agent/set"
)

// permanentNeighbours returns the link's permanent entries.
func permanentNeighbours(ns *netns.Namespace, link netlink.Link) ([]model.Neighbour, error) {
	all, err := netdev.Consistent(func() ([]netlink.Neigh, error) { return ns.NeighList(link.Attrs().Index, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list neighbours: %w", err)
	}
	var permanent []model.Neighbour
	for _, n := range all {
		if n.State == netlink.NUD_PERMANENT && n.IP != nil && len(n.HardwareAddr) == len(model.MAC{}) {
			permanent = append(permanent, model.Neighbour{Address: netdev.Addr(n.IP), MAC: model.MAC(n.HardwareAddr)})
		}
	}
	return permanent, nil
}

func (p *pass) compareNeighbours(device *plan.Device) (err error) {
	var have []model.Neighbour
	link := p.Links[device.Name]
	if link != nil {
		if have, err = permanentNeighbours(p.NS, link); err != nil {
			return err
		}
	}
	text := func(n model.Neighbour) string {
		return fmt.Sprintf("%s dev %s lladdr %s", n.Address, device.Name, n.MAC)
	}
	entry := func(n model.Neighbour) *netlink.Neigh {
		return &netlink.Neigh{LinkIndex: link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: n.Address.AsSlice(), HardwareAddr: n.MAC[:]}
	}
	var replaced set.Of[netip.Addr]
	for _, n := range set.Without(device.Neighbours, have) {
		replaced.Add(n.Address)
		p.Change(model.Add, "neighbour", text(n), func() error { return p.NS.NeighSet(entry(n)) })
	}
	for _, n := range set.Without(have, device.Neighbours) {
		p.Change(model.Remove, "neighbour", text(n), func() error {
			if replaced.Has(n.Address) {
				return nil // It has been replaced, with no moment without an entry.
			}
			return namespace.Unless(unix.ENOENT, p.NS.NeighDel(entry(n)))
		})
	}
	return nil
}
