package trace

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/iptables"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/linux/netdev"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

// routerView reads a router's namespace, whichever agent has built it.
type routerView struct {
	// ID is empty for a floating namespace, which routers share.
	ID        model.RouterID
	Namespace string
	Legs      []Leg
}

// Leg is one of a router's devices.
type Leg struct {
	Name string
	Up   bool
	// Addresses have the lengths of their subnets. Floating IPs are among them.
	Addresses []netip.Prefix
	// Neighbours are those that the router has resolved. Silent has those that did not answer when last asked.
	Neighbours map[netip.Addr]model.MAC
	Silent     []netip.Addr

	index int
}

// viewRouters reads the devices of every router on the node, in all of its namespaces.
func viewRouters() ([]*routerView, error) {
	entries, err := os.ReadDir(netns.Dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var views []*routerView
	for _, entry := range entries {
		view := &routerView{Namespace: entry.Name()}
		switch kind, id, _ := strings.Cut(view.Namespace, "-"); kind + "-" {
		case model.NamespacePrefix, model.SNATNamespacePrefix:
			view.ID = model.RouterID(id)
		case model.FloatingNamespacePrefix:
		default:
			continue
		}
		if err := view.in(view.readLegs); err == nil {
			views = append(views, view)
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	return views, nil
}

func (v *routerView) in(read func(*netns.Namespace) error) error {
	ns, err := netns.Open(v.Namespace)
	if err == nil {
		defer ns.Close()
		err = read(ns)
	}
	if err != nil {
		return fmt.Errorf("read namespace %s: %w", v.Namespace, err)
	}
	return nil
}

func (v *routerView) readLegs(ns *netns.Namespace) error {
	links, linksErr := netdev.Consistent(ns.LinkList)
	addresses, addressesErr := netdev.Consistent(func() ([]netlink.Addr, error) { return ns.AddrList(nil, netlink.FAMILY_ALL) })
	neighbours, neighboursErr := netdev.Consistent(func() ([]netlink.Neigh, error) { return ns.NeighList(0, netlink.FAMILY_ALL) })
	for _, link := range links {
		attrs := link.Attrs()
		leg := Leg{Name: attrs.Name, Up: attrs.Flags&net.FlagUp != 0, Neighbours: map[netip.Addr]model.MAC{}, index: attrs.Index}
		for _, address := range addresses {
			if address.LinkIndex == leg.index {
				leg.Addresses = append(leg.Addresses, netdev.Prefix(address.IPNet))
			}
		}
		for _, neighbour := range neighbours {
			switch {
			case neighbour.LinkIndex != leg.index:
			case neighbour.State == netlink.NUD_FAILED:
				leg.Silent = append(leg.Silent, netdev.Addr(neighbour.IP))
			case len(neighbour.HardwareAddr) == len(model.MAC{}):
				leg.Neighbours[netdev.Addr(neighbour.IP)] = model.MAC(neighbour.HardwareAddr)
			}
		}
		v.Legs = append(v.Legs, leg)
	}
	return errors.Join(linksErr, addressesErr, neighboursErr)
}

// Rules reads the router's iptables rules. hidden names further rules that iptables cannot show, if there are any.
func (v *routerView) Rules(ctx context.Context, family model.Family) (rules ruleset.Ruleset, hidden string, err error) {
	err = v.in(func(ns *netns.Namespace) error {
		saved, err := iptables.Save(ctx, ns, family)
		if rules = saved.Rules; saved.Incomplete {
			hidden = "tables that " + iptables.Program(family) + "-save cannot read"
		} else if err == nil {
			hidden, err = iptables.NativeTable(ns)
		}
		return err
	})
	return rules, hidden, err
}

// Way is where the kernel routes a packet. At most one of Refusal, Local and Leg is set.
type Way struct {
	// Refusal says why the packet is not routed.
	Refusal string
	// Local says that the packet is for the router itself.
	Local bool
	Leg   *Leg
	// NextHop is the destination itself if that is on the link.
	NextHop netip.Addr
}

var routingRefusals = map[unix.Errno]string{
	unix.ENETUNREACH:  "it has no route",
	unix.EHOSTUNREACH: "it has no route, or forwarding is off",
	unix.EACCES:       "a route prohibits it",
	unix.EINVAL:       "the source is not valid on that device, or the route is a black hole",
	unix.EXDEV:        "the source fails the reverse-path filter",
}

// Route asks the kernel what it would do with a packet that has passed PREROUTING.
func (v *routerView) Route(p *ruleset.Packet) (way Way, err error) {
	err = v.in(func(ns *netns.Namespace) error {
		options := &netlink.RouteGetOptions{Iif: p.In, SrcAddr: p.Source.Addr().AsSlice(), Mark: p.Mark}
		routes, err := ns.RouteGetWithOptions(p.Destination.Addr().AsSlice(), options)
		if errno, ok := errors.AsType[unix.Errno](err); ok && routingRefusals[errno] != "" {
			way.Refusal = routingRefusals[errno]
			return nil
		}
		if err != nil {
			return fmt.Errorf("look up the route to %s: %w", p.Destination.Addr(), err)
		}
		for _, route := range routes {
			if way.Local = route.Type != unix.RTN_UNICAST; way.Local {
				return nil
			}
			if way.NextHop = p.Destination.Addr(); route.Gw != nil {
				way.NextHop = netdev.Addr(route.Gw)
			}
			for i := range v.Legs {
				if v.Legs[i].index == route.LinkIndex {
					way.Leg = &v.Legs[i]
					return nil
				}
			}
		}
		return errors.New("its devices have just changed; try again")
	})
	return way, err
}
