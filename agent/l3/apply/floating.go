package apply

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

	"shunt/agent/l3/plan"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
	"shunt/agent/namespace"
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

func (r *Router) linkFacts(want *model.Router, facts *plan.Facts) (err error) {
	if !want.Distributed || want.Gateway == nil || want.AgentGateway == nil {
		r.node.allocator.want(r.id, nil)
		return nil
	}
	var addresses []netip.Addr
	for _, floating := range want.FloatingIPs {
		if floating.Placement != model.PlacedCentrally && floating.Address.Is4() {
			addresses = append(addresses, floating.Address)
		}
	}
	if facts.Link.Subnet, facts.Priorities, err = r.node.allocator.allocate(r.id, addresses); err != nil {
		return err
	}
	// The stock agent leaves the MACs to chance, and whatever has learnt them would be cut off by new ones.
	readMAC := func(name, device string, mac *model.MAC) error {
		return r.read(name, func(p *pass) error {
			if link := p.Links[device]; link != nil {
				copy(mac[:], link.Attrs().HardwareAddr)
			}
			return nil
		})
	}
	if plan.CheckID(model.RouterID(want.AgentGateway.Network)) != nil {
		return nil
	}
	return errors.Join(
		readMAC(r.id.Namespace(), r.id.ToFloatingDevice(), &facts.Link.LocalMAC),
		readMAC(want.AgentGateway.Network.FloatingNamespace(), r.id.ToRouterDevice(), &facts.Link.FloatingMAC))
}

// compareLink sees to the veth pair between the router and its floating namespace. Later stages bring its ends up.
func (p *pass) compareLink(ctx context.Context, floating *plan.Namespace) error {
	p.Step(p.node.allocator.save)
	other := p.newPass(p.Diff, floating)
	near, far := p.planned(p.id.ToFloatingDevice()), other.planned(p.id.ToRouterDevice())
	return other.Enter(func() error {
		nearLink, farLink := p.Links[near.Name], other.Links[far.Name]
		if nearLink == nil || farLink == nil || nearLink.Attrs().ParentIndex != farLink.Attrs().Index {
			p.ChangeDevice(deviceOf(near), func() error {
				return other.Explain(other.Enter(func() error { return p.link(ctx, other, near, far) }))
			})
		}
		return nil
	})
}

func (p *pass) link(ctx context.Context, floating *pass, near, far *plan.Device) error {
	if floating.NS == nil {
		if err := floating.create(ctx); err != nil {
			return err
		}
	}
	// Half a pair leads to another external network, or to a namespace that has lost its name.
	for side, link := range map[*pass]netlink.Link{p: p.Links[near.Name], floating: floating.Links[far.Name]} {
		if link == nil {
			continue
		}
		p.unlinked = true
		if err := namespace.Unless(unix.ENODEV, side.NS.LinkDel(link)); err != nil {
			return fmt.Errorf("delete the old %s: %w", link.Attrs().Name, err)
		}
	}
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.HardwareAddr, veth.MTU = near.Name, near.MAC[:], near.MTU
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = far.Name, far.MAC[:], netlink.NsFd(floating.NS.FD())
	return p.NS.LinkAdd(veth)
}

// leadsToAnother reports whether the device is another router's link to this floating namespace.
func (p *pass) leadsToAnother(device string) bool {
	return strings.HasPrefix(device, model.ToRouterPrefix) && p.Links[device] != nil && p.planned(device) == nil
}

// announceProxied announces the floating IPs that have come to this node.
func (p *pass) announceProxied(ctx context.Context) error {
	p.Step(func() error {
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
		return nil
	})
	return nil
}

// release gives back what the router had of floating namespaces and want lacks, once every other stage is done.
func (d *Diff) release(ctx context.Context, want *plan.Plan) {
	d.addOutside(func(p *pass) {
		p.Step(func() error {
			if want == nil {
				p.node.allocator.want(p.id, nil)
			}
			if p.unlinked {
				if err := p.node.TidyFloatingNamespaces(ctx); err != nil {
					return err
				}
				p.unlinked = false
			}
			return p.node.allocator.release(p.id, want != nil && want.Floating != nil)
		})
	}, d.passes.Stages()...)
}

// TidyFloatingNamespaces removes what routers have left in floating namespaces, and those that no router uses.
func (n *Node) TidyFloatingNamespaces(ctx context.Context) error {
	names, listErr := netns.List()
	d := n.Router("").newDiff(ctx)
	for _, name := range names {
		if strings.HasPrefix(name, model.FloatingNamespacePrefix) {
			d.addPass(&plan.Namespace{Name: name, Role: plan.Floating}, func(p *pass) { p.addTidyStages(ctx) })
		}
	}
	_, err := d.Commit()
	return errors.Join(listErr, err)
}

func (p *pass) addTidyStages(ctx context.Context) {
	unused := func() bool { return !slices.ContainsFunc(slices.Collect(maps.Keys(p.Links)), p.leadsToAnother) }
	emptied := p.Stage(func() error {
		if unused() {
			return p.compareEmpty(ctx)
		}
		left, err := p.readRouting()
		// A router's routes in the main table have gone with its link. The rest there serve all routers.
		maps.DeleteFunc(left.routes, func(key routeKey, _ heldRoute) bool { return key.table == 0 })
		p.removeRouting(left)
		for name := range p.Links {
			if facesExternalNetwork(name) {
				err = errors.Join(err, p.comparePublished(ctx, name, nil))
			}
		}
		return err
	})
	p.Stage(func() error {
		if unused() {
			return p.compareRemoval()
		}
		return nil
	}, emptied)
}
