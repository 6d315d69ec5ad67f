package apply

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"shunt/agent/l3/plan"
	"shunt/agent/model"
	"shunt/agent/namespace"
)

// portPrefixes begin the names of the devices that are plugged into the integration bridge.
var portPrefixes = []string{model.InterfacePrefix, model.GatewayPrefix, model.HAPrefix, model.SNATPortPrefix, model.AgentGatewayPrefix}

func isRouterDevice(name string) bool {
	return slices.ContainsFunc(portPrefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

func leadsToFloating(name string) bool { return strings.HasPrefix(name, model.ToFloatingPrefix) }

func isGatewayDevice(name string) bool { return strings.HasPrefix(name, model.GatewayPrefix) }

// planned returns the plan's device of that name, or nil.
func (p *pass) planned(name string) *plan.Device {
	if i := slices.IndexFunc(p.plan.Devices, func(d plan.Device) bool { return d.Name == name }); i >= 0 {
		return &p.plan.Devices[i]
	}
	return nil
}

func (p *pass) staleLinks() []netlink.Link {
	var stale []netlink.Link
	for name, link := range p.Links {
		if (isRouterDevice(name) || leadsToFloating(name)) && p.planned(name) == nil {
			stale = append(stale, link)
		}
	}
	return stale
}

func (p *pass) setStaleDown() error {
	for _, link := range p.staleLinks() {
		if err := p.NS.LinkSetDown(link); err != nil {
			return fmt.Errorf("bring %s down: %w", link.Attrs().Name, err)
		}
	}
	return nil
}

func (p *pass) compareStale(ctx context.Context) error {
	for _, link := range p.staleLinks() {
		p.Change(model.Remove, "device", link.Attrs().Name, func() error { return p.unplug(ctx, link) })
	}
	return nil
}

func deviceOf(d *plan.Device) namespace.Device {
	return namespace.Device{Name: d.Name, Port: d.Port, MAC: d.MAC, MTU: d.MTU}
}

func (p *pass) compareSettings(device *plan.Device) error {
	if err := p.CompareMTU(deviceOf(device)); err != nil {
		return err
	}
	return p.CompareSysctls(p.Links[device.Name] != nil, device.Sysctls, device.Defaults)
}

func (p *pass) unplug(ctx context.Context, link netlink.Link) error {
	if !leadsToFloating(link.Attrs().Name) {
		return p.Unplug(ctx, link)
	}
	p.unlinked = true
	return p.DeleteLink(link)
}
