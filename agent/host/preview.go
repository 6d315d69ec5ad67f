package host

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"

	"shunt/agent/iptables"
	"shunt/agent/linux/daemon"
	xtables "shunt/agent/linux/iptables"
	"shunt/agent/linux/iptables/ruleset"
	"shunt/agent/linux/netns"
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
	var result Result
	for _, ns := range plan.Namespaces() {
		p := &preview{pass: pass{Router: r, Result: &result, plan: ns}}
		if err := p.compare(ctx); err != nil {
			return nil, "", err
		}
		changes = append(changes, p.changes...)
	}
	if plan.Central == nil {
		err = r.visit(r.id.SNATNamespace(), func(p *pass) error {
			changes = append(changes, model.Change{Place: p.plan.Name, Action: model.Remove, Kind: "namespace", Text: p.plan.Name})
			return nil
		})
	}
	return changes, result.Foreign, err
}

func (p *preview) compare(ctx context.Context) (err error) {
	rules := map[model.Family]ruleset.Ruleset{}
	var routes routing
	switch p.ns, err = netns.Open(p.plan.Name); {
	case errors.Is(err, fs.ErrNotExist):
		p.note(model.Add, "namespace", p.plan.Name)
	case err != nil:
		return err
	default:
		defer p.ns.Close()
		if err := p.readLinks(); err != nil {
			return err
		}
		if routes, err = p.readRouting(); err != nil {
			return err
		}
		if rules, err = p.readRules(ctx); err != nil {
			return err
		}
	}
	for _, link := range p.staleLinks() {
		p.note(model.Remove, "device", link.Attrs().Name)
	}
	for i := range p.plan.Devices {
		if err := p.compareDevice(&p.plan.Devices[i]); err != nil {
			return err
		}
	}
	if !p.keepalivedRuns() {
		p.compareRoutes(routes)
	}
	for _, family := range p.node.families {
		have := rules[family]
		for _, change := range iptables.L3Agent.Changes(have, p.compileRules(family, have)) {
			p.note(change.Action, change.Kind, xtables.Program(family)+" "+change.Text)
		}
	}
	p.compareDaemons()
	return nil
}

func (p *preview) note(action model.Action, kind, text string) {
	p.changes = append(p.changes, model.Change{Place: p.plan.Name, Action: action, Kind: kind, Text: text})
}

func (p *preview) compareDevice(device *router.Device) (err error) {
	var stale []netip.Prefix
	var neighbours []model.Neighbour
	missing := device.Addresses
	text := fmt.Sprintf("%s address %s mtu %d", device.Name, device.MAC, device.MTU)
	if link := p.links[device.Name]; link == nil {
		p.note(model.Add, "device", text)
	} else {
		if device.Port != "" && !p.fits(link, device) || device.MTU != 0 && link.Attrs().MTU != device.MTU {
			p.note(model.Alter, "device", text)
		}
		if stale, missing, err = p.compareAddresses(link, device); err != nil {
			return err
		}
		if neighbours, err = permanentNeighbours(p.ns, link); err != nil {
			return err
		}
	}
	for _, address := range stale {
		p.note(model.Remove, "address", fmt.Sprintf("%s dev %s", address, device.Name))
	}
	for _, address := range missing {
		p.note(model.Add, "address", fmt.Sprintf("%s dev %s", address, device.Name))
	}
	for _, n := range missingFrom(device.Neighbours, neighbours) {
		p.note(model.Remove, "neighbour", fmt.Sprintf("%s dev %s lladdr %s", n.Address, device.Name, n.MAC))
	}
	for _, n := range missingFrom(neighbours, device.Neighbours) {
		p.note(model.Add, "neighbour", fmt.Sprintf("%s dev %s lladdr %s", n.Address, device.Name, n.MAC))
	}
	return nil
}

func (p *preview) compareRoutes(have routing) {
	replaced := map[routeKey][]router.NextHop{}
	for _, route := range p.plan.Routes {
		key := routeKey{route.Table, route.Destination}
		replaced[key] = have.routes[key]
	}
	routes, rules, stale := p.compareRouting(have)
	for key, hops := range stale.routes {
		p.note(model.Remove, "route", describeRoute(key, hops))
	}
	for _, route := range routes {
		key := routeKey{route.Table, route.Destination}
		if hops := replaced[key]; hops != nil {
			p.note(model.Remove, "route", describeRoute(key, hops))
		}
		p.note(model.Add, "route", describeRoute(key, route.NextHops))
	}
	for _, rule := range stale.rules {
		p.note(model.Remove, "routing rule", describeRule(rule))
	}
	for _, rule := range rules {
		p.note(model.Add, "routing rule", describeRule(rule))
	}
}

func describeRoute(key routeKey, hops []router.NextHop) string {
	text := key.destination.String()
	for _, hop := range hops {
		if hop.Via.IsValid() {
			text += " via " + hop.Via.String()
		}
		text += " dev " + hop.Device
	}
	if key.table != 0 {
		text += fmt.Sprint(" table ", key.table)
	}
	return text
}

func (p *preview) compareDaemons() {
	for _, d := range allDaemons(p.plan) {
		switch running, wanted := daemon.PID(d) != 0, d.Config != ""; {
		case wanted && !running:
			p.note(model.Add, "daemon", string(d.Service))
		case !wanted && running:
			p.note(model.Remove, "daemon", string(d.Service))
		case wanted && !daemon.Current(d):
			p.note(model.Alter, "daemon", string(d.Service))
		}
	}
}
