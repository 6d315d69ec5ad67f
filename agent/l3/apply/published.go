package apply

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/netdev"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
	"shunt/agent/namespace"
	"shunt/agent/set"
)

func facesExternalNetwork(device string) bool {
	return isGatewayDevice(device) || strings.HasPrefix(device, model.AgentGatewayPrefix)
}

// publishedOn returns the addresses of the link's IPv6 proxy entries.
func publishedOn(ns *netns.Namespace, link netlink.Link) (addresses []netip.Addr, err error) {
	entries, err := netdev.Consistent(func() ([]netlink.Neigh, error) { return ns.NeighProxyList(link.Attrs().Index, netlink.FAMILY_V6) })
	if err != nil {
		return nil, fmt.Errorf("list proxy entries: %w", err)
	}
	for _, entry := range entries {
		if address := netdev.Addr(entry.IP); address.Is6() {
			addresses = append(addresses, address)
		}
	}
	return addresses, nil
}

// comparePublished sees to the proxy entries of a device on the external network. Without the extension, they are
// the operator's.
func (p *pass) comparePublished(ctx context.Context, device string, want []netip.Addr) error {
	if !p.node.settings.Extensions.NDPProxy {
		return nil
	}
	have, err := p.readPublished(device)
	if err != nil {
		return err
	}
	change := func(action model.Action, address netip.Addr, write func(*netlink.Neigh) error) {
		p.Change(action, "neighbour", fmt.Sprintf("proxy %s dev %s", address, device), func() error {
			link := p.Links[device]
			if link == nil {
				return fmt.Errorf("%s is not plugged", device)
			}
			return write(&netlink.Neigh{LinkIndex: link.Attrs().Index, Family: netlink.FAMILY_V6, Flags: netlink.NTF_PROXY, IP: address.AsSlice()})
		})
	}
	added := set.Without(want, have)
	for _, address := range added {
		change(model.Add, address, func(entry *netlink.Neigh) error { return p.NS.NeighSet(entry) })
	}
	for _, address := range set.Without(have, want) {
		change(model.Remove, address, func(entry *netlink.Neigh) error { return namespace.Unless(unix.ENOENT, p.NS.NeighDel(entry)) })
	}
	p.Step(func() error { p.node.announce(ctx, p.plan.Name, device, added); return nil })
	return nil
}

// readPublished leaves out, in a floating namespace, the addresses that a route leads to another router.
func (p *pass) readPublished(device string) ([]netip.Addr, error) {
	if p.Links[device] == nil || !p.node.HasIPv6() {
		return nil, nil
	}
	have, err := publishedOn(p.NS, p.Links[device])
	if err != nil || len(have) == 0 || p.plan.Role != plan.Floating {
		return have, err
	}
	routes, err := netdev.Consistent(func() ([]netlink.Route, error) { return p.NS.RouteList(nil, netlink.FAMILY_V6) })
	if err != nil {
		return nil, fmt.Errorf("list routes: %w", err)
	}
	var otherLinks set.Of[int]
	for name, link := range p.Links {
		otherLinks.Put(link.Attrs().Index, p.leadsToAnother(name))
	}
	var others set.Of[netip.Addr]
	for _, route := range routes {
		if route.Dst != nil && otherLinks.Has(route.LinkIndex) && netdev.Prefix(route.Dst).IsSingleIP() {
			others.Add(netdev.Prefix(route.Dst).Addr())
		}
	}
	return slices.DeleteFunc(have, others.Has), nil
}
