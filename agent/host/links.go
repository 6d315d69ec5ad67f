package host

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netdev"
	"shunt/agent/linux/sysctl"
	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
	"shunt/agent/router"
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
func (p *pass) planned(name string) *router.Device {
	if i := slices.IndexFunc(p.plan.Devices, func(d router.Device) bool { return d.Name == name }); i >= 0 {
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

func (p *pass) setUp(link netlink.Link) error {
	if link.Attrs().Flags&net.FlagUp != 0 {
		return nil
	}
	p.Changed = true
	if err := p.ns.LinkSetUp(link); err != nil {
		return fmt.Errorf("bring %s up: %w", link.Attrs().Name, err)
	}
	return nil
}

func (p *pass) setDown(links []netlink.Link) error {
	for _, link := range links {
		if err := p.ns.LinkSetDown(link); err != nil {
			return fmt.Errorf("bring %s down: %w", link.Attrs().Name, err)
		}
	}
	return nil
}

// ensurePlugged leaves a device that is plugged as it should be, and replaces any other.
func (p *pass) ensurePlugged(ctx context.Context, device *router.Device) error {
	if device.Port == "" {
		return nil
	}
	if err := p.node.db.Connect(ctx); err != nil {
		return err
	}
	spec := vswitch.PortSpec{
		Bridge: p.node.settings.OVS.IntegrationBridge, Name: device.Name, Type: internalPort,
		ExternalIDs: vswitch.VIFExternalIDs(device.Port, device.MAC), Dead: true,
	}
	veth := p.node.settings.UseVeth
	if veth {
		spec.Name, spec.Type = vethPeer(device.Name), ""
	}
	iface, onBridge := p.node.db.Interface(spec.Name)
	if other := iface.PortID(); other != "" && other != device.Port {
		return fmt.Errorf("port %s cannot be plugged, because port %s already has the name %s", device.Port, other, spec.Name)
	}
	if link := p.links[device.Name]; link != nil {
		if onBridge && iface.Bridge == spec.Bridge && iface.PortID() == device.Port && p.fits(link, device) {
			return nil
		}
		if err := p.unplug(ctx, link); err != nil {
			return err
		}
	}
	p.Changed, p.plugged = true, append(p.plugged, device.Name)
	plug := p.plugInternal
	if veth {
		plug = p.plugVeth
	}
	if err := plug(ctx, device, spec); err != nil {
		return err
	}
	return p.readLinks()
}

// fits reports whether link can go on serving as device.
func (p *pass) fits(link netlink.Link, device *router.Device) bool {
	veth := p.node.settings.UseVeth
	// An internal port that ovs-vswitchd had to make anew turns up outside, and the old device is dead.
	return isVeth(link) == veth && slices.Equal(link.Attrs().HardwareAddr, device.MAC[:]) && (veth || !existsOutside(device.Name))
}

func (p *pass) plugInternal(ctx context.Context, device *router.Device, spec vswitch.PortSpec) error {
	p.node.plugging.RLock()
	defer p.node.plugging.RUnlock()
	// A pass that gave up waiting may have left the port. Making it anew each time would never outrun a slow switch.
	iface, _ := p.node.db.Interface(spec.Name)
	if iface.Bridge != spec.Bridge || iface.Type != spec.Type || iface.OFPort == 0 ||
		!maps.Equal(iface.ExternalIDs, spec.ExternalIDs) || !existsOutside(spec.Name) {
		if err := p.node.db.AddPort(ctx, spec); err != nil {
			return err
		}
	}
	link, err := netlink.LinkByName(device.Name)
	if err != nil {
		return fmt.Errorf("find the new port's device; the agent must share ovs-vswitchd's network namespace: %w", err)
	}
	if err := netlink.LinkSetHardwareAddr(link, device.MAC[:]); err != nil {
		return fmt.Errorf("set the MAC address: %w", err)
	}
	if err := netlink.LinkSetNsFd(link, p.ns.FD()); err != nil {
		return fmt.Errorf("move the device into the namespace: %w", err)
	}
	return nil
}

func (p *pass) plugVeth(ctx context.Context, device *router.Device, spec vswitch.PortSpec) error {
	// The other end of such a leftover is in a namespace that has lost its name.
	if leftover, err := netlink.LinkByName(spec.Name); err == nil && isVeth(leftover) {
		if err := netlink.LinkDel(leftover); err != nil && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("delete the old %s: %w", spec.Name, err)
		}
	}
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.MTU = spec.Name, device.MTU
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = device.Name, device.MAC[:], netlink.NsFd(p.ns.FD())
	if err := netlink.LinkAdd(veth); err != nil {
		return fmt.Errorf("create the veth pair: %w", err)
	}
	if p.node.ipv6 {
		// A link-local address here would let the tenant's network talk to the node.
		if _, err := sysctl.Set("net/ipv6/conf/"+spec.Name+"/disable_ipv6", "1"); err != nil {
			return err
		}
	}
	if p.node.settings.OVS.Datapath == model.UserspaceDatapath {
		// That datapath forwards frames as it finds them, with their checksums unfinished.
		if err := p.ns.Do(func() error { return disableChecksumOffload(device.Name) }); err != nil {
			return fmt.Errorf("switch checksum offload off: %w", err)
		}
	}
	return p.node.db.AddPort(ctx, spec)
}

func disableChecksumOffload(device string) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	value := struct{ command, enabled uint32 }{command: unix.ETHTOOL_STXCSUM}
	request := struct {
		name [unix.IFNAMSIZ]byte
		data unsafe.Pointer
		_    [16]byte
	}{data: unsafe.Pointer(&value)}
	copy(request.name[:], device)
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request)))
	if errno != 0 {
		return errno
	}
	return nil
}

func (p *pass) configure(link netlink.Link, device *router.Device) error {
	if device.MTU != 0 && link.Attrs().MTU != device.MTU {
		p.Changed = true
		if err := p.ns.LinkSetMTU(link, device.MTU); err != nil {
			return fmt.Errorf("set the MTU to %d: %w", device.MTU, err)
		}
	}
	if isVeth(link) && device.Port != "" {
		if err := configureVethPeer(device); err != nil {
			return fmt.Errorf("configure %s: %w", vethPeer(device.Name), err)
		}
	}
	if err := p.setSysctls(device.Sysctls); err != nil {
		return err
	}
	return p.setUp(link)
}

func configureVethPeer(device *router.Device) error {
	peer, err := netlink.LinkByName(vethPeer(device.Name))
	if err == nil && device.MTU != 0 && peer.Attrs().MTU != device.MTU {
		err = netlink.LinkSetMTU(peer, device.MTU)
	}
	if err == nil && peer.Attrs().Flags&net.FlagUp == 0 {
		err = netlink.LinkSetUp(peer)
	}
	return err
}

func (p *pass) unplug(ctx context.Context, link netlink.Link) error {
	p.Changed = true
	name := link.Attrs().Name
	if leadsToFloating(name) {
		p.unlinked = true
	} else if err := p.node.db.DeletePort(ctx, bridgePort(link)); err != nil {
		return err
	}
	delete(p.links, name)
	// An internal port's device usually goes with the port.
	if err := p.ns.LinkDel(link); err != nil && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("delete %s: %w", name, err)
	}
	return nil
}
