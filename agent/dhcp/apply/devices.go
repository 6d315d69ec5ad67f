package apply

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/dhcp/plan"
	"shunt/agent/linux/netdev"
	"shunt/agent/model"
	"shunt/agent/namespace"
	"shunt/agent/set"
)

// addDeviceStages configures a device that is there even while Open vSwitch is away, and plugged cannot be done.
func (p *pass) addDeviceStages(ctx context.Context, server *plan.Server, needs ...*namespace.Stage) (plugged, configured *namespace.Stage) {
	device := namespace.Device{Name: server.Device, Port: server.Port, MAC: server.MAC, MTU: server.MTU}
	plugged = p.Stage(func() error { return p.ComparePlug(ctx, device) }, needs...)
	present := p.Stage(func() error {
		if p.Links[device.Name] == nil {
			p.Step(func() error { return fmt.Errorf("%s is not plugged", device.Name) })
		} else if slices.Contains(p.Plugged, device.Name) {
			// Their sockets are bound to the device that this one replaces.
			p.StopDaemons(ctx, server.Dnsmasq, p.plan.Proxy)
		}
		return nil
	}, needs...)
	up := p.Stage(func() error {
		err := p.CompareMTU(device)
		p.CompareUp(device.Name)
		return err
	}, present)
	return plugged, p.Stage(func() error { return p.compareAddresses(server) }, up)
}

// compareAddresses announces nothing, and has no address probed for a duplicate.
func (p *pass) compareAddresses(server *plan.Server) (err error) {
	var have []netip.Prefix
	if link := p.Links[server.Device]; link != nil {
		if have, err = namespace.Addresses(p.NS, link, true); err != nil {
			return err
		}
	}
	for _, address := range set.Without(have, server.Addresses) {
		if addr := address.Addr(); addr.Is4() || !addr.IsLinkLocalUnicast() || addr == model.MetadataIPv6 {
			p.RemoveAddress(server.Device, address)
		}
	}
	for _, address := range set.Without(server.Addresses, have) {
		p.AddAddress(server.Device, address, func() {})
	}
	return nil
}

func (p *pass) compareRoutes() error {
	have, err := p.readRoutes()
	if err != nil {
		return err
	}
	change := func(action model.Action, route plan.Route, write func(*netlink.Route) error) {
		text, r := route.Destination.String(), &netlink.Route{Dst: netdev.IPNet(route.Destination), Protocol: unix.RTPROT_STATIC, Scope: netlink.SCOPE_LINK}
		if route.Via.IsValid() {
			text, r.Gw, r.Scope = text+" via "+route.Via.String(), route.Via.AsSlice(), netlink.SCOPE_UNIVERSE
		}
		p.Change(action, "route", text+" dev "+route.Device, func() error {
			r.LinkIndex = p.Links[route.Device].Attrs().Index
			return write(r)
		})
	}
	for _, route := range set.Without(have, p.plan.Routes) {
		change(model.Remove, route, func(r *netlink.Route) error { return namespace.Unless(unix.ESRCH, p.NS.RouteDel(r)) })
	}
	for _, route := range set.Without(p.plan.Routes, have) {
		change(model.Add, route, func(r *netlink.Route) error { return p.NS.RouteReplace(r) })
	}
	return nil
}

// readRoutes returns the static routes through the servers' devices.
func (p *pass) readRoutes() (have []plan.Route, err error) {
	for _, server := range p.plan.Servers {
		link := p.Links[server.Device]
		if link == nil {
			continue
		}
		routes, err := netdev.Consistent(func() ([]netlink.Route, error) { return p.NS.RouteList(link, netlink.FAMILY_ALL) })
		if err != nil {
			return nil, fmt.Errorf("list routes: %w", err)
		}
		for _, route := range routes {
			if route.Protocol == unix.RTPROT_STATIC && route.Dst != nil {
				have = append(have, plan.Route{Destination: netdev.Prefix(route.Dst), Via: netdev.Addr(route.Gw), Device: server.Device})
			}
		}
	}
	return have, nil
}
