package apply

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/netdev"
	"shunt/agent/model"
)

const (
	internalPort   = "internal"
	vethPeerPrefix = "tap"
)

// portPrefixes begin the names of the devices that are plugged into the integration bridge.
var portPrefixes = []string{model.InterfacePrefix, model.GatewayPrefix, model.HAPrefix, model.SNATPortPrefix, model.AgentGatewayPrefix}

func isRouterDevice(name string) bool {
	return slices.ContainsFunc(portPrefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

func leadsToFloating(name string) bool { return strings.HasPrefix(name, model.ToFloatingPrefix) }

func isGatewayDevice(name string) bool { return strings.HasPrefix(name, model.GatewayPrefix) }

// vethPeer returns the name that a router's veth has on the bridge's side.
func vethPeer(device string) string {
	_, id, _ := strings.Cut(device, "-")
	return vethPeerPrefix + id
}

func isVeth(link netlink.Link) bool { return link.Type() == "veth" }

// bridgePort returns the name by which the bridge knows a router's device.
func bridgePort(link netlink.Link) string {
	if isVeth(link) {
		return vethPeer(link.Attrs().Name)
	}
	return link.Attrs().Name
}

// existsOutside reports whether the agent's own namespace has a device of that name.
func existsOutside(name string) bool {
	_, err := netlink.LinkByName(name)
	return err == nil
}

func (p *pass) readLinks() error {
	links, err := netdev.Consistent(p.ns.LinkList)
	if err != nil {
		return fmt.Errorf("list devices: %w", err)
	}
	p.links = map[string]netlink.Link{}
	for _, link := range links {
		p.links[link.Attrs().Name] = link
	}
	return nil
}

// planned returns the plan's device of that name, or nil.
func (p *pass) planned(name string) *plan.Device {
	if i := slices.IndexFunc(p.plan.Devices, func(d plan.Device) bool { return d.Name == name }); i >= 0 {
		return &p.plan.Devices[i]
	}
	return nil
}

func (p *pass) staleLinks() []netlink.Link {
	var stale []netlink.Link
	for name, link := range p.links {
		if (isRouterDevice(name) || leadsToFloating(name)) && p.planned(name) == nil {
			stale = append(stale, link)
		}
	}
	return stale
}

func (p *pass) setStaleDown() error {
	for _, link := range p.staleLinks() {
		if err := p.ns.LinkSetDown(link); err != nil {
			return fmt.Errorf("bring %s down: %w", link.Attrs().Name, err)
		}
	}
	return nil
}

func (p *pass) compareStale(ctx context.Context) error {
	for _, link := range p.staleLinks() {
		p.change(model.Remove, "device", link.Attrs().Name, func() error { return p.unplug(ctx, link) })
	}
	return nil
}

func (p *pass) compareUp(name string) {
	if link := p.links[name]; link != nil && link.Attrs().Flags&net.FlagUp == 0 {
		p.change(model.Alter, "device", name+" up", func() error { return p.ns.LinkSetUp(link) })
	}
}

func (p *pass) compareSettings(device *plan.Device) error {
	link := p.links[device.Name]
	compareMTU := func(link netlink.Link, write func() error) {
		if link != nil && device.MTU != 0 && link.Attrs().MTU != device.MTU {
			p.change(model.Alter, "device", fmt.Sprint(link.Attrs().Name, " mtu ", device.MTU), write)
		}
	}
	compareMTU(link, func() error { return p.ns.LinkSetMTU(link, device.MTU) })
	if link != nil && isVeth(link) && device.Port != "" {
		peer, err := netlink.LinkByName(vethPeer(device.Name))
		if err != nil {
			return fmt.Errorf("find %s: %w", vethPeer(device.Name), err)
		}
		compareMTU(peer, func() error { return netlink.LinkSetMTU(peer, device.MTU) })
		if peer.Attrs().Flags&net.FlagUp == 0 {
			p.change(model.Alter, "device", peer.Attrs().Name+" up", func() error { return netlink.LinkSetUp(peer) })
		}
	}
	return p.compareSysctls(link != nil, device.Sysctls, device.Defaults)
}

// changeDevice adds the step that makes a device, or replaces the one of that name.
func (p *pass) changeDevice(device *plan.Device, write func() error) {
	action := model.Add
	if p.links[device.Name] != nil {
		action = model.Alter
	}
	p.change(action, "device", fmt.Sprintf("%s address %s mtu %d", device.Name, device.MAC, device.MTU), func() error {
		if err := write(); err != nil {
			return err
		}
		return p.readLinks()
	})
}
