package lab

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/source/topology"
)

// TrunkBridge returns the name that Neutron gives the bridge of a trunk.
func TrunkBridge(id model.TrunkID) string { return fmt.Sprintf("%s%.10s", model.TrunkBridgePrefix, id) }

// SubportNIC returns the name of a subport's device in its VM.
func SubportNIC(vlan model.SegmentID) string { return fmt.Sprintf("%s.%d", GuestNIC, vlan) }

// AddSubport gives a trunk's VM a VLAN device for a subport. It needs the 8021q module.
func (vm *VM) AddSubport(subport model.Subport, addresses ...netip.Prefix) error {
	vlan := &netlink.Vlan{LinkAttrs: linkAttrs(SubportNIC(subport.VLAN), vm.MTU), VlanId: int(subport.VLAN)}
	vlan.HardwareAddr = subport.MAC[:]
	if err := vm.withLink(GuestNIC, "add a VLAN device, which needs the 8021q module", func(link netlink.Link) error {
		vlan.ParentIndex = link.Attrs().Index
		return vm.Netlink.LinkAdd(vlan)
	}); err != nil {
		return err
	}
	if err := vm.SetLinkUp(vlan.Name); err != nil {
		return err
	}
	return vm.AddAddress(vlan.Name, addresses...)
}

// isSubport reports whether a port has no VM of its own.
func isSubport(file *topology.File, name string) bool {
	return slices.ContainsFunc(file.Ports, func(parent topology.Port) bool {
		return slices.ContainsFunc(parent.Subports, func(subport topology.Subport) bool { return subport.Port == name })
	})
}

// wiredAsTrunk reports whether a device is a trunk's parent that the agent has dealt with. Its status then names the
// patch port and not the device.
func (n *Node) wiredAsTrunk(ctx context.Context, device string, ports []admin.Port) bool {
	return slices.ContainsFunc(ports, func(port admin.Port) bool {
		if !strings.HasPrefix(port.Device, "tpi-") || port.State == admin.PortWaiting {
			return false
		}
		id, err := n.Run(ctx, "ovs-vsctl", "get", "Interface", device, "external_ids:iface-id")
		return err == nil && strings.Trim(id, "\"\n") == string(port.ID)
	})
}
