package namespace

import (
	"fmt"
	"net"
	"strings"

	"github.com/vishvananda/netlink"

	"shunt/agent/linux/netdev"
	"shunt/agent/model"
)

const (
	internalPort = "internal"
	// VethPeerPrefix begins the name of a veth on the bridge's side.
	VethPeerPrefix = "tap"
)

// Device is a namespace's end of a port or of a veth pair.
type Device struct {
	Name string
	// Port is empty for a device that is not plugged into the integration bridge.
	Port model.PortID
	MAC  model.MAC
	// MTU is zero if the device keeps its own.
	MTU int
}

// VethPeer returns the name that a namespace's veth has on the bridge's side.
func VethPeer(device string) string {
	_, id, _ := strings.Cut(device, "-")
	return VethPeerPrefix + id
}

func isVeth(link netlink.Link) bool { return link.Type() == "veth" }

// BridgePort returns the name by which the bridge knows a namespace's device.
func BridgePort(link netlink.Link) string {
	if isVeth(link) {
		return VethPeer(link.Attrs().Name)
	}
	return link.Attrs().Name
}

// ExistsOutside reports whether the agent's own namespace has a device of that name.
func ExistsOutside(name string) bool {
	_, err := netlink.LinkByName(name)
	return err == nil
}

func (p *Pass) readLinks() error {
	links, err := netdev.Consistent(p.NS.LinkList)
	if err != nil {
		return fmt.Errorf("list devices: %w", err)
	}
	p.Links = map[string]netlink.Link{}
	for _, link := range links {
		p.Links[link.Attrs().Name] = link
	}
	return nil
}

// CompareUp brings a device up, if it exists.
func (p *Pass) CompareUp(name string) {
	if link := p.Links[name]; link != nil && link.Attrs().Flags&net.FlagUp == 0 {
		p.Change(model.Alter, "device", name+" up", func() error { return p.NS.LinkSetUp(link) })
	}
}

// CompareMTU also brings a veth up on the bridge's side.
func (p *Pass) CompareMTU(device Device) error {
	link := p.Links[device.Name]
	compareMTU := func(link netlink.Link, write func() error) {
		if link != nil && device.MTU != 0 && link.Attrs().MTU != device.MTU {
			p.Change(model.Alter, "device", fmt.Sprint(link.Attrs().Name, " mtu ", device.MTU), write)
		}
	}
	compareMTU(link, func() error { return p.NS.LinkSetMTU(link, device.MTU) })
	if link != nil && isVeth(link) && device.Port != "" {
		peer, err := netlink.LinkByName(VethPeer(device.Name))
		if err != nil {
			return fmt.Errorf("find %s: %w", VethPeer(device.Name), err)
		}
		compareMTU(peer, func() error { return netlink.LinkSetMTU(peer, device.MTU) })
		if peer.Attrs().Flags&net.FlagUp == 0 {
			p.Change(model.Alter, "device", peer.Attrs().Name+" up", func() error { return netlink.LinkSetUp(peer) })
		}
	}
	return nil
}

// ChangeDevice adds the step that makes a device, or replaces the one of that name.
func (p *Pass) ChangeDevice(device Device, write func() error) {
	action := model.Add
	if p.Links[device.Name] != nil {
		action = model.Alter
	}
	p.Change(action, "device", fmt.Sprintf("%s address %s mtu %d", device.Name, device.MAC, device.MTU), func() error {
		if err := write(); err != nil {
			return err
		}
		return p.readLinks()
	})
}
