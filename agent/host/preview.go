package host

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"

	"shunt/agent/iptables"
	"shunt/agent/model"
	"shunt/agent/router"
)

// A preview is a pass that only reads.
type preview struct {
	pass
	changes []model.Change
}

// Preview returns the devices, addresses, routes, rules and daemons that Apply would change, and Result.Foreign.
func (r *Router) Preview(ctx context.Context, plan *router.Plan) (changes []model.Change, foreign string, err error) {
	p := &preview{pass: pass{Router: r, plan: plan}}
	rules := map[model.Family]iptables.Ruleset{}
	routes := map[netip.Prefix][]router.NextHop{}
	switch p.ns, err = openNamespace(r.id.Namespace()); {
	case errors.Is(err, fs.ErrNotExist):
		p.note(model.Add, "namespace", r.id.Namespace())
	case err != nil:
		return nil, "", err
	default:
		defer p.ns.close()
		if err := p.readLinks(); err != nil {
			return nil, "", err
		}
		if routes, err = p.readRoutes(); err != nil {
			return nil, "", err
		}
		if rules, err = p.readRules(ctx); err != nil {
			return nil, "", err
		}
	}
	if err := p.compareDevices(); err != nil {
		return nil, "", err
	}
	p.compareRoutes(routes)
	for _, family := range p.node.families() {
		have := rules[family]
		for _, change := range iptables.Changes(have, p.compileRules(family, have)) {
			p.note(change.Action, change.Kind, iptablesPrograms[family]+" "+change.Text)
		}
	}
	p.compareDaemons()
	return p.changes, p.Foreign, nil
}

func (p *preview) note(action model.Action, kind, text string) {
	p.changes = append(p.changes, model.Change{Place: p.id.Namespace(), Action: action, Kind: kind, Text: text})
}

func (p *preview) compareDevices() (err error) {
	for _, link := range p.staleLinks() {
		p.note(model.Remove, "device", link.Attrs().Name)
	}
	for _, device := range p.plan.Devices {
		var have []netip.Prefix
		text := fmt.Sprintf("%s address %s mtu %d", device.Name, device.MAC, device.MTU)
		if link := p.links[device.Name]; link == nil {
			p.note(model.Add, "device", text)
		} else {
			if !p.fits(link, &device) || device.MTU != 0 && link.Attrs().MTU != device.MTU {
				p.note(model.Alter, "device", text)
			}
			if have, err = p.ns.addresses(link); err != nil {
				return err
			}
		}
		for _, address := range missingFrom(device.Addresses, have) {
			p.note(model.Remove, "address", fmt.Sprintf("%s dev %s", address, device.Name))
		}
		for _, address := range missingFrom(have, device.Addresses) {
			p.note(model.Add, "address", fmt.Sprintf("%s dev %s", address, device.Name))
		}
	}
	return nil
}

func (p *preview) compareRoutes(have map[netip.Prefix][]router.NextHop) {
	var added []router.Route
	for _, route := range p.plan.Routes {
		if slices.Equal(have[route.Destination], route.NextHops) {
			delete(have, route.Destination)
		} else {
			added = append(added, route)
		}
	}
	for destination, hops := range have {
		p.note(model.Remove, "route", describeRoute(destination, hops))
	}
	for _, route := range added {
		p.note(model.Add, "route", describeRoute(route.Destination, route.NextHops))
	}
}

func describeRoute(destination netip.Prefix, hops []router.NextHop) string {
	text := destination.String()
	for _, hop := range hops {
		if hop.Via.IsValid() {
			text += " via " + hop.Via.String()
		}
		text += " dev " + hop.Device
	}
	return text
}

func (p *preview) compareDaemons() {
	for _, daemon := range p.plan.Daemons {
		switch running, wanted := runningPID(daemon) != 0, daemon.Config != ""; {
		case wanted && !running:
			p.note(model.Add, "daemon", string(daemon.Service))
		case !wanted && running:
			p.note(model.Remove, "daemon", string(daemon.Service))
		case wanted && !configIsCurrent(daemon):
			p.note(model.Alter, "daemon", string(daemon.Service))
		}
	}
}
