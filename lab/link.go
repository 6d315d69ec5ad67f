package lab

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netdev"
	"shunt/agent/model"
)

const carrierTimeout = 30 * time.Second

func linkAttrs(name string, mtu int) netlink.LinkAttrs {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = name, mtu
	return attrs
}

// Link looks a device up.
func (n *Namespace) Link(device string) (netlink.Link, error) {
	if n.Netlink == nil {
		return nil, fmt.Errorf("find %s in %s: %w", device, n.Name, net.ErrClosed)
	}
	link, err := n.Netlink.LinkByName(device)
	if err != nil {
		return nil, fmt.Errorf("find %s in %s: %w", device, n.Name, err)
	}
	return link, nil
}

func (n *Namespace) withLink(device, action string, f func(netlink.Link) error) error {
	link, err := n.Link(device)
	if err != nil {
		return err
	}
	if err := f(link); err != nil {
		return fmt.Errorf("%s in %s: %s: %w", device, n.Name, action, err)
	}
	return nil
}

// SetLinkUp brings a device up.
func (n *Namespace) SetLinkUp(device string) error {
	return n.withLink(device, "bring up", n.Netlink.LinkSetUp)
}

func (n *Namespace) deleteLink(device string) error {
	return n.withLink(device, "delete", n.Netlink.LinkDel)
}

// enslave makes a device a port of a Linux bridge, or a leg of a bond.
func (n *Namespace) enslave(device, master string) error {
	upper, err := n.Link(master)
	if err != nil {
		return err
	}
	return n.withLink(device, "join to "+master, func(link netlink.Link) error { return n.Netlink.LinkSetMaster(link, upper) })
}

// addVLAN returns the name of the new device, which is up.
func (n *Namespace) addVLAN(parent string, id int) (string, error) {
	vlan := &netlink.Vlan{LinkAttrs: linkAttrs(fmt.Sprintf("%s.%d", parent, id), physicalMTU), VlanId: id}
	if err := n.withLink(parent, "add a VLAN device, which needs the 8021q module", func(link netlink.Link) error {
		vlan.ParentIndex = link.Attrs().Index
		return n.Netlink.LinkAdd(vlan)
	}); err != nil {
		return "", err
	}
	return vlan.Name, n.SetLinkUp(vlan.Name)
}

// AddAddress gives a device addresses, each with the length of its subnet.
func (n *Namespace) AddAddress(device string, addresses ...netip.Prefix) error {
	for _, address := range addresses {
		if err := n.withLink(device, "add "+address.String(), func(link netlink.Link) error {
			return n.Netlink.AddrReplace(link, &netlink.Addr{IPNet: netdev.IPNet(address), Flags: unix.IFA_F_NODAD})
		}); err != nil {
			return err
		}
	}
	return nil
}

// AddRoute routes a destination through a gateway.
func (n *Namespace) AddRoute(destination netip.Prefix, gateway netip.Addr) error {
	if err := n.Netlink.RouteReplace(&netlink.Route{Dst: netdev.IPNet(destination), Gw: gateway.AsSlice()}); err != nil {
		return fmt.Errorf("route %s via %s in %s: %w", destination, gateway, n.Name, err)
	}
	return nil
}

// silence keeps the namespace's own stack off a switch port. The userspace datapath only copies a port's frames, so
// the stack would otherwise answer them as well.
func (n *Namespace) silence(device string) error {
	if err := n.Sysctl("net/ipv6/conf/"+device+"/disable_ipv6", "1"); err != nil {
		return err
	}
	if err := n.Sysctl("net/ipv4/conf/"+device+"/rp_filter", "1"); err != nil {
		return err
	}
	return n.withLink(device, "turn ARP off", n.Netlink.LinkSetARPOff)
}

// cable is two devices that are joined to each other.
type cable [2]struct {
	ns     *Namespace
	device string
}

func (c cable) addVeth(mtu int, datapath model.Datapath) error { return c.addVethAt(0, mtu, datapath) }

// addVethAt gives the first end an ifindex. Zero leaves the choice to the kernel.
func (c cable) addVethAt(ifindex, mtu int, datapath model.Datapath) error {
	veth := netlink.NewVeth(linkAttrs(c[0].device, mtu))
	veth.Index, veth.PeerName, veth.PeerNamespace = ifindex, c[1].device, netlink.NsFd(c[1].ns.handle)
	if err := c[0].ns.Netlink.LinkAdd(veth); err != nil {
		return fmt.Errorf("add veth %s in %s: %w", c[0].device, c[0].ns.Name, err)
	}
	if datapath == model.KernelDatapath {
		return nil
	}
	for _, end := range c {
		if err := end.ns.DisableOffloads(end.device); err != nil {
			return fmt.Errorf("turn offloads off on %s in %s: %w", end.device, end.ns.Name, err)
		}
	}
	return nil
}

// setUp returns once the cable carries frames, which can be a second after both ends are up.
func (c cable) setUp() error {
	for _, end := range c {
		if err := end.ns.SetLinkUp(end.device); err != nil {
			return err
		}
	}
	if err := c[0].ns.awaitCarrier(c[0].device); err != nil {
		return err
	}
	return c[1].ns.awaitCarrier(c[1].device)
}

func (n *Namespace) awaitCarrier(device string) error {
	ctx, cancel := context.WithTimeout(context.Background(), carrierTimeout)
	defer cancel()
	return Await(ctx, func() error {
		link, err := n.Link(device)
		if err == nil && link.Attrs().RawFlags&unix.IFF_RUNNING == 0 {
			return fmt.Errorf("%s in %s has no carrier", device, n.Name)
		}
		return err
	})
}
