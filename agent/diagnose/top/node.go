package top

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"sync"

	"github.com/vishvananda/netlink"

	"shunt/agent/admin"
	"shunt/agent/diagnose"
	"shunt/agent/linux/netdev"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

// node has the talkers, and what it takes to tell whose a packet is.
type node struct {
	runDir string
	// status and wiring are zero beside a stock L2 agent.
	status admin.SwitchStatus
	wiring admin.Wiring

	ports   map[model.PortID]*port
	routers []*router
	// legs has the routers' ports. Their traffic counts as their routers'.
	legs []leg

	mu       sync.Mutex
	warnings []string
}

type port struct {
	admin.Port
	talker
	// index is that of the guest's device. It is zero if the kernel has none here, as for vhost-user.
	index int
	// zone is zero unless the port's connections are tracked, and sources has the addresses by which they are known.
	zone    model.Zone
	sources []model.AddressPair
	drops   map[model.DropReason]float64
}

type router struct {
	admin.Router
	talker
	namespaces []*netns.Namespace
	drops      float64
}

type leg struct {
	admin.Port
	router *router
}

func readNode(ctx context.Context, request Request) (n *node, err error) {
	n = &node{runDir: request.RunDir, ports: map[model.PortID]*port{}}
	var l2Err error
	if n.status, l2Err = admin.Query[admin.SwitchStatus](ctx, n.runDir, admin.L2); l2Err == nil {
		n.wiring, l2Err = admin.Ask[admin.Wiring](ctx, n.runDir, admin.L2, admin.TopicWiring)
	}
	routing, l3Err := admin.Query[admin.RoutingStatus](ctx, n.runDir, admin.L3)
	if l2Err != nil && (l3Err != nil || !errors.Is(l2Err, admin.ErrNotRunning)) {
		return nil, l2Err
	}
	if l3Err != nil && !errors.Is(l3Err, admin.ErrNotRunning) {
		n.warn(l3Err)
	}
	if err = n.addRouters(routing.Routers); err == nil {
		err = n.addPorts()
	}
	if err == nil {
		err = n.choose(request)
	}
	if err != nil {
		n.close()
		return nil, err
	}
	for _, p := range n.ports {
		p.Name = nameIn(n.status.Status, p.ID, p.Name)
	}
	for _, r := range n.routers {
		r.Name = nameIn(routing.Status, r.ID, r.Name)
	}
	return n, nil
}

// nameIn allows for a topology file, whose names are the ids.
func nameIn[ID ~string](agent admin.Status, id ID, name model.Name) model.Name {
	if agent.Source.Kind == "topology" {
		return model.Name(id)
	}
	return name
}

// addRouters goes by the namespaces, so that it finds a stock agent's routers too.
func (n *node) addRouters(known []admin.Router) error {
	names, err := netns.List()
	if err != nil {
		return err
	}
	for _, name := range names {
		kind, id, _ := strings.Cut(name, "-")
		if kind += "-"; kind != model.NamespacePrefix && kind != model.SNATNamespacePrefix {
			continue
		}
		ns, err := netns.Open(name)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			n.warn(err)
			continue
		}
		r := n.router(model.RouterID(id), known)
		r.namespaces = append(r.namespaces, ns)
		links, err := netdev.Consistent(ns.LinkList)
		if err != nil {
			return fmt.Errorf("list the devices of %s: %w", name, err)
		}
		for _, link := range links {
			if i := slices.IndexFunc(n.status.Ports, func(p admin.Port) bool { return p.Device == link.Attrs().Name }); i >= 0 {
				n.legs = append(n.legs, leg{n.status.Ports[i], r})
			}
		}
	}
	return nil
}

func (n *node) router(id model.RouterID, known []admin.Router) *router {
	if i := slices.IndexFunc(n.routers, func(r *router) bool { return r.ID == id }); i >= 0 {
		return n.routers[i]
	}
	r := &router{Router: admin.Router{ID: id}}
	if i := slices.IndexFunc(known, func(r admin.Router) bool { return r.ID == id }); i >= 0 {
		r.Router = known[i]
	}
	n.routers = append(n.routers, r)
	return r
}

func (n *node) addPorts() error {
	links, err := netdev.Consistent(netlink.LinkList)
	if err != nil {
		return fmt.Errorf("list the devices: %w", err)
	}
	indexes := map[string]int{}
	for _, link := range links {
		indexes[link.Attrs().Name] = link.Attrs().Index
	}
	for _, status := range n.status.Ports {
		p := &port{Port: status, index: indexes[status.GuestDevice()]}
		// Generic XDP takes a packet before any packet socket, and sends it on past them.
		p.samplesHits = n.status.FastPath.Hook != "xdp"
		n.ports[p.ID] = p
	}
	for _, l := range n.legs {
		delete(n.ports, l.ID)
	}
	for _, wired := range n.wiring.Ports {
		if p := n.ports[wired.ID]; p != nil && wired.Filtered() && !diagnose.PolicyOf(wired, n.wiring.Groups).Stateless {
			p.zone, p.sources = wired.Zone, wired.Sources()
		}
	}
	return nil
}

// choose marks the talkers that the request asks for.
func (n *node) choose(request Request) error {
	everything := request.Port == "" && request.Router == ""
	routers := make([]admin.Router, len(n.routers))
	for i, r := range n.routers {
		r.shown, routers[i] = everything, r.Router
	}
	for _, p := range n.ports {
		p.shown = everything
	}
	if request.Router != "" {
		found, err := admin.FindRouter(routers, request.Router)
		if err != nil {
			return err
		}
		n.router(found.ID, nil).shown = true
	}
	if request.Port == "" {
		return nil
	}
	found, err := admin.FindPort(n.status.Ports, request.Port)
	if p := n.ports[found.ID]; p != nil {
		p.shown = true
	}
	for _, l := range n.legs {
		l.router.shown = l.router.shown || l.ID == found.ID
	}
	return err
}

// warn notes why a part of the report is missing. err may be nil.
func (n *node) warn(err error) {
	if err != nil {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.warnings = append(n.warnings, err.Error())
	}
}

// namespaces yields those of the routers that are shown.
func (n *node) namespaces(yield func(*router, *netns.Namespace) bool) {
	for _, r := range n.routers {
		for _, ns := range r.namespaces {
			if r.shown && !yield(r, ns) {
				return
			}
		}
	}
}

func (n *node) close() {
	for _, r := range n.routers {
		for _, ns := range r.namespaces {
			ns.Close()
		}
	}
}
