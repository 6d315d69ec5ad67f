package host

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netdev"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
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

func (p *pass) applyNeighbours(link netlink.Link, want []model.Neighbour) error {
	have, err := permanentNeighbours(p.ns, link)
	if err != nil {
		return err
	}
	entry := func(n model.Neighbour) *netlink.Neigh {
		p.Changed = true
		return &netlink.Neigh{LinkIndex: link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: n.Address.AsSlice(), HardwareAddr: n.MAC[:]}
	}
	var errs []error
	set := map[netip.Addr]bool{}
	for _, n := range missingFrom(have, want) {
		set[n.Address] = true
		if err := p.ns.NeighSet(entry(n)); err != nil {
			errs = append(errs, fmt.Errorf("add neighbour %s: %w", n.Address, err))
		}
	}
	for _, n := range missingFrom(want, have) {
		if set[n.Address] {
			continue // It has been replaced, with no moment without an entry.
		}
		if err := p.ns.NeighDel(entry(n)); err != nil && !errors.Is(err, unix.ENOENT) {
			errs = append(errs, fmt.Errorf("remove neighbour %s: %w", n.Address, err))
		}
	}
	return errors.Join(errs...)
}
