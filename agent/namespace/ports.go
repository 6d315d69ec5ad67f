package namespace

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netdev"
	"shunt/agent/linux/sysctl"
	"shunt/agent/model"
	"shunt/agent/ovs/vswitch"
)

// ComparePlug leaves a device that is plugged as it should be, and replaces any other.
func (p *Pass) ComparePlug(ctx context.Context, device Device) error {
	if device.Port == "" {
		return nil
	}
	link := p.Links[device.Name]
	// That Open vSwitch is away keeps a device from being plugged, but not from being compared.
	if err := p.diff.connect(); err != nil {
		if link == nil {
			p.ChangeDevice(device, p.diff.connect)
		} else {
			p.Step(func() error { return fmt.Errorf("%s: %w", device.Name, err) })
		}
		return nil
	}
	spec := vswitch.PortSpec{
		Bridge: p.node.settings.OVS.IntegrationBridge, Name: device.Name, Type: internalPort,
		ExternalIDs: vswitch.VIFExternalIDs(device.Port, device.MAC), Dead: true,
	}
	plug := p.plugInternal
	if p.node.settings.UseVeth {
		spec.Name, spec.Type, plug = VethPeer(device.Name), "", p.plugVeth
	}
	iface, onBridge := p.node.DB.Interface(spec.Name)
	if other := iface.PortID(); other != "" && other != device.Port {
		return fmt.Errorf("port %s cannot be plugged, because port %s already has the name %s", device.Port, other, spec.Name)
	}
	if link != nil && onBridge && iface.Bridge == spec.Bridge && iface.PortID() == device.Port && p.fits(link, device) {
		return nil
	}
	p.ChangeDevice(device, func() error {
		if link != nil {
			if err := p.Unplug(ctx, link); err != nil {
				return err
			}
		}
		p.Plugged = append(p.Plugged, device.Name)
		return plug(ctx, device, spec)
	})
	return nil
}

// fits reports whether link can go on serving as device.
func (p *Pass) fits(link netlink.Link, device Device) bool {
	veth := p.node.settings.UseVeth
	// An internal port that ovs-vswitchd had to make anew turns up outside, and the old device is dead.
	return isVeth(link) == veth && slices.Equal(link.Attrs().HardwareAddr, device.MAC[:]) && (veth || !ExistsOutside(device.Name))
}

func (p *Pass) plugInternal(ctx context.Context, device Device, spec vswitch.PortSpec) error {
	p.node.plugging.RLock()
	defer p.node.plugging.RUnlock()
	// A pass that gave up waiting may have left the port. Making it anew each time would never outrun a slow switch.
	iface, _ := p.node.DB.Interface(spec.Name)
	if iface.Bridge != spec.Bridge || iface.Type != spec.Type || iface.OFPort == 0 ||
		!maps.Equal(iface.ExternalIDs, spec.ExternalIDs) || !ExistsOutside(spec.Name) {
		if err := p.node.DB.AddPort(ctx, spec); err != nil {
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
	if err := netlink.LinkSetNsFd(link, p.NS.FD()); err != nil {
		return fmt.Errorf("move the device into the namespace: %w", err)
	}
	return nil
}

func (p *Pass) plugVeth(ctx context.Context, device Device, spec vswitch.PortSpec) error {
	// The other end of such a leftover is in a namespace that has lost its name.
	if leftover, err := netlink.LinkByName(spec.Name); err == nil && isVeth(leftover) {
		if err := netlink.LinkDel(leftover); err != nil && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("delete the old %s: %w", spec.Name, err)
		}
	}
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.MTU = spec.Name, device.MTU
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = device.Name, device.MAC[:], netlink.NsFd(p.NS.FD())
	if err := netlink.LinkAdd(veth); err != nil {
		return fmt.Errorf("create the veth pair: %w", err)
	}
	if p.node.HasIPv6() {
		// A link-local address here would let the tenant's network talk to the node.
		if _, err := sysctl.Set("net/ipv6/conf/"+spec.Name+"/disable_ipv6", "1"); err != nil {
			return err
		}
	}
	if p.node.settings.OVS.Datapath == model.UserspaceDatapath {
		// That datapath forwards frames as it finds them, with their checksums unfinished.
		err := p.NS.Do(func() error {
			return netdev.SetFeatures(device.Name, false, "tx-checksum-ip-generic", "tx-checksum-sctp")
		})
		if err != nil {
			return err
		}
	}
	return p.node.DB.AddPort(ctx, spec)
}

// Unplug removes a device and its port.
func (p *Pass) Unplug(ctx context.Context, link netlink.Link) error {
	if err := p.node.DB.DeletePort(ctx, BridgePort(link)); err != nil {
		return err
	}
	return p.DeleteLink(link)
}

// DeleteLink removes a device, unless it is gone already, as that of an internal port usually is with the port.
func (p *Pass) DeleteLink(link netlink.Link) error {
	delete(p.Links, link.Attrs().Name)
	return Unless(unix.ENODEV, p.NS.LinkDel(link))
}
