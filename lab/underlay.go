package lab

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"shunt/agent/model"
)

// The devices that an Underlay may add to a node.
const (
	// UnderlayBond is an active-backup bond of UnderlayNIC, which starts as the active leg, and BackupNIC.
	UnderlayBond = "bond0"
	// BackupNIC is a second uplink to the network of UnderlayNIC.
	BackupNIC = "backup"
	// UnderlayBridge is the OVS bridge of an internal port.
	UnderlayBridge = "br-phy"
)

// Underlay says what lies between a node's tunnel address and UnderlayNIC. The zero value puts the address on the NIC
// itself, and the fields may be combined.
type Underlay struct {
	// Bond puts UnderlayBond on top of the NIC. The kernel must have the bonding module.
	Bond bool
	// InternalPort puts the address on an internal port of UnderlayBridge. The userspace datapath, which tunnels by
	// itself, always has one.
	InternalPort bool
	// VLAN, unless zero, is the tag of the internal port. Without one it is that of a VLAN device, for which the kernel
	// must have the 8021q module.
	VLAN int
}

func (n *Node) addUnderlay(ctx context.Context, underlay Underlay) (err error) {
	internal := underlay.InternalPort || n.Datapath == model.UserspaceDatapath
	device := UnderlayNIC
	if underlay.Bond {
		device, err = UnderlayBond, n.addBond()
	} else {
		err = n.lab.wire(n.Namespace, UnderlayNIC, UnderlayNIC, nil)
	}
	switch {
	case err != nil:
	case internal:
		device, err = n.addInternalPort(ctx, device, underlay.VLAN)
	case underlay.VLAN != 0:
		device, err = n.addVLAN(device, underlay.VLAN)
	}
	if err != nil {
		return err
	}
	n.TunnelDevice = device
	return n.AddAddress(device, netip.PrefixFrom(n.LocalIP, usualSubnetBits(n.LocalIP)))
}

func (n *Node) addBond() error {
	const linkCheckMilliseconds = 100
	bond := netlink.NewLinkBond(linkAttrs(UnderlayBond, physicalMTU))
	bond.Mode, bond.Miimon = netlink.BOND_MODE_ACTIVE_BACKUP, linkCheckMilliseconds
	if err := n.Netlink.LinkAdd(bond); err != nil {
		return fmt.Errorf("add a bond on %s, which needs the bonding module: %w", n.Name, err)
	}
	if err := n.SetLinkUp(UnderlayBond); err != nil {
		return err
	}
	for _, leg := range []string{UnderlayNIC, BackupNIC} {
		join := func(device string) error { return n.enslave(device, UnderlayBond) }
		if err := n.lab.wire(n.Namespace, leg, UnderlayNIC, join); err != nil {
			return err
		}
		// Waiting here makes the first leg the active one.
		if err := n.awaitCarrier(UnderlayBond); err != nil {
			return err
		}
	}
	return nil
}

// addInternalPort returns the name of the port, which is the bridge's own unless it has a tag.
func (n *Node) addInternalPort(ctx context.Context, uplink string, tag int) (string, error) {
	if err := errors.Join(n.silence(uplink), n.addBridge(ctx, UnderlayBridge, uplink)); err != nil {
		return "", err
	}
	port := UnderlayBridge
	if tag != 0 {
		port = fmt.Sprint("vlan", tag)
		if _, err := n.Run(ctx, "ovs-vsctl", "add-port", UnderlayBridge, port, fmt.Sprint("tag=", tag),
			"--", "set", "Interface", port, "type=internal"); err != nil {
			return "", err
		}
	}
	return port, n.SetLinkUp(port)
}

func usualSubnetBits(address netip.Addr) int {
	if address.Is4() {
		return 24
	}
	return 64
}
