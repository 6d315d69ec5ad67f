package host

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netns"
	"shunt/agent/model"
	"shunt/agent/router"
)

// lockFloating lets one router at a time work on a floating namespace.
func (n *Node) lockFloating(name string) (unlock func()) {
	n.floatingMu.Lock()
	if n.floating[name] == nil {
		n.floating[name] = new(sync.Mutex)
	}
	lock := n.floating[name]
	n.floatingMu.Unlock()
	lock.Lock()
	return lock.Unlock
}

func (r *Router) linkFacts(want *model.Router, facts *router.Facts) (err error) {
	if !want.Distributed || want.Gateway == nil || want.AgentGateway == nil {
		r.node.allotments.want(r.id, nil)
		return nil
	}
	var addresses []netip.Addr
	for _, floating := range want.FloatingIPs {
		if floating.Placement != model.PlacedCentrally && floating.Address.Is4() {
			addresses = append(addresses, floating.Address)
		}
	}
	if facts.Link.Subnet, facts.Priorities, err = r.node.allotments.allot(r.id, addresses); err != nil {
		return err
	}
	// The stock agent leaves the MACs to chance, and whatever has learnt them would be cut off by new ones.
	readMAC := func(namespace, device string, mac *model.MAC) error {
		return r.visit(namespace, func(p *pass) error {
			if link := p.links[device]; link != nil {
				copy(mac[:], link.Attrs().HardwareAddr)
			}
			return nil
		})
	}
	if router.CheckID(model.RouterID(want.AgentGateway.Network)) != nil {
		return nil
	}
	return errors.Join(
		readMAC(r.id.Namespace(), r.id.ToFloatingDevice(), &facts.Link.LocalMAC),
		readMAC(want.AgentGateway.Network.FloatingNamespace(), r.id.ToRouterDevice(), &facts.Link.FloatingMAC))
}

// link makes the veth pair between the router and its floating namespace. The passes bring its ends up.
func (r *Router) link(ctx context.Context, plan *router.Plan, result *Result) error {
	if err := r.node.allotments.save(); err != nil {
		return err
	}
	local := &pass{Router: r, Result: result, plan: &plan.Namespace}
	floating := &pass{Router: r, Result: result, plan: plan.Floating}
	err := local.run(ctx, func(ctx context.Context) error {
		return floating.run(ctx, func(context.Context) error { return local.linkTo(floating) })
	})
	if err != nil {
		return fmt.Errorf("link the router to %s: %w", plan.Floating.Name, err)
	}
	return nil
}

func (p *pass) linkTo(floating *pass) error {
	near, far := p.planned(p.id.ToFloatingDevice()), floating.planned(p.id.ToRouterDevice())
	nearLink, farLink := p.links[near.Name], floating.links[far.Name]
	if nearLink != nil && farLink != nil && nearLink.Attrs().ParentIndex == farLink.Attrs().Index {
		return nil
	}
	p.Changed = true
	// Half a pair leads to another external network, or to a namespace that has lost its name.
	for side, link := range map[*pass]netlink.Link{p: nearLink, floating: farLink} {
		if link == nil {
			continue
		}
		p.unlinked = true
		if err := side.ns.LinkDel(link); err != nil && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("delete the old %s: %w", link.Attrs().Name, err)
		}
	}
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.HardwareAddr, veth.MTU = near.Name, near.MAC[:], near.MTU
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = far.Name, far.MAC[:], netlink.NsFd(floating.ns.FD())
	return p.ns.LinkAdd(veth)
}

// leadsToAnother reports whether the device is another router's link to this floating namespace.
func (p *pass) leadsToAnother(device string) bool {
	return strings.HasPrefix(device, model.ToRouterPrefix) && p.links[device] != nil && p.planned(device) == nil
}

// announceProxied announces the floating IPs that have come to this node.
func (p *pass) announceProxied(ctx context.Context) {
	before := p.announced
	p.announced = map[netip.Addr]model.MAC{}
	for _, device := range p.plan.Devices {
		var news []netip.Addr
		for _, addr := range device.Proxied {
			if p.announced[addr] = device.MAC; before[addr] != device.MAC {
				news = append(news, addr)
			}
		}
		p.node.announce(ctx, p.plan.Name, device.Name, news)
	}
}

// release gives back what the router had of floating namespaces and no longer has.
func (r *Router) release(ctx context.Context, linked bool) error {
	if r.unlinked {
		if err := r.node.TidyFloatingNamespaces(ctx); err != nil {
			return err
		}
		r.unlinked = false
	}
	return r.node.allotments.release(r.id, linked)
}

// TidyFloatingNamespaces removes what routers have left in floating namespaces, and those that no router uses.
func (n *Node) TidyFloatingNamespaces(ctx context.Context) error {
	names, err := netns.List()
	errs := []error{err}
	for _, name := range names {
		if !strings.HasPrefix(name, model.FloatingNamespacePrefix) {
			continue
		}
		unlock := n.lockFloating(name)
		if err := n.Router("").visit(name, func(p *pass) error { return p.tidy(ctx) }); err != nil {
			errs = append(errs, fmt.Errorf("tidy %s: %w", name, err))
		}
		unlock()
	}
	return errors.Join(errs...)
}

func (p *pass) tidy(ctx context.Context) error {
	if !slices.ContainsFunc(slices.Collect(maps.Keys(p.links)), p.leadsToAnother) {
		if err := p.unplugAll(ctx); err != nil {
			return err
		}
		return netns.Delete(p.plan.Name)
	}
	left, err := p.readRouting()
	if err != nil {
		return err
	}
	// A router's routes in the main table have gone with its link. The rest there serve all routers.
	maps.DeleteFunc(left.routes, func(key routeKey, _ []router.NextHop) bool { return key.table == 0 })
	return p.removeRouting(left)
}
