package apply

import (
	"errors"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/daemon"
	"shunt/agent/linux/netdev"
	"shunt/agent/model"
)

// reloadTime is how long keepalived gets to change its routes itself.
const reloadTime = 500 * time.Millisecond

// compareVirtualRoutes takes from a primary the routes that keepalived no longer has in its configuration. From version
// 2.3.2 on, a reload leaves an untracked route in the kernel, also beside the one that was to replace it.
func (p *pass) compareVirtualRoutes() error {
	v := p.plan.VRRP
	// keepalived removes a tracked route itself, and gives up its turn if another does.
	if v.State != model.HAPrimary || !p.node.settings.HA.NoTrack {
		return nil
	}
	have, err := p.readRouting()
	if err != nil {
		return err
	}
	for key, held := range have.routes {
		at := slices.IndexFunc(v.Routes, func(route plan.Route) bool { return route.Destination == key.destination })
		if key.table != 0 || at >= 0 && !held.rivalled && sameGateways(held.hops, v.Routes[at].NextHops) {
			continue
		}
		if !daemon.Current(v.Keepalived) {
			p.Step(func() error { p.Due = time.Now().Add(reloadTime); return nil })
			return nil
		}
		p.Change(model.Remove, "route", describeRoute(key, held.hops), func() error {
			if err := p.removeEvery(key); err != nil || at < 0 {
				return err
			}
			return p.replaceRoute(v.Routes[at], held.protocol)
		})
	}
	return nil
}

// sameGateways leaves the devices out, which the kernel chooses for most of keepalived's routes.
func sameGateways(a, b []plan.NextHop) bool {
	return len(a) == len(b) && !slices.ContainsFunc(a, func(hop plan.NextHop) bool {
		return !slices.ContainsFunc(b, func(other plan.NextHop) bool { return other.Via == hop.Via })
	})
}

// removeEvery removes all of keepalived's routes to a destination. The kernel cannot be told which of several is meant.
func (p *pass) removeEvery(key routeKey) error {
	for _, protocol := range []netlink.RouteProtocol{unix.RTPROT_STATIC, unix.RTPROT_KEEPALIVED} {
		var err error
		for err == nil {
			err = p.NS.RouteDel(&netlink.Route{Dst: netdev.IPNet(key.destination), Scope: netlink.SCOPE_NOWHERE, Protocol: protocol})
		}
		if !errors.Is(err, unix.ESRCH) {
			return err
		}
	}
	return nil
}
