package lab

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"strconv"

	"github.com/vishvananda/netlink"

	"shunt/agent/model"
)

// NIC is the kind of device that joins a VM to its node.
type NIC int

// The kinds of NIC.
const (
	// Veth is a veth pair.
	Veth NIC = iota
	// Tap is a tap with virtio headers, as QEMU opens it. A relay, in the place of vhost-net, copies frames between it
	// and a second tap in the VM. Checksum and segmentation offload are on, except on the userspace datapath.
	Tap
	// PolledTap is a Tap whose frames move only when VM.Relay is called.
	PolledTap
)

const tenantMTU = physicalMTU - 50

// VMSpec describes a VM with one port.
type VMSpec struct {
	Port model.PortID
	MAC  model.MAC
	// Addresses have the lengths of their subnets. A VM that is to use DHCP or SLAAC has none.
	Addresses []netip.Prefix
	// Gateways get default routes: at most one for each family.
	Gateways []netip.Addr
	// MTU is by default 1450, which fits VXLAN.
	MTU int
	NIC NIC
	// Device is the name of the device on the node, by default "tap" and the first 11 characters of Port.
	Device string
	// Hybrid puts a Linux bridge and a veth between Device and the integration bridge, for the iptables firewall.
	Hybrid bool
	// Bridge is by default the integration bridge. A trunk's parent is plugged into its TrunkBridge.
	Bridge string

	// ifindex, for a Veth, and ofport are chosen by the kernel and by OVS if they are empty.
	ifindex int
	ofport  string
}

// VM is a network namespace in the role of a virtual machine. Its device is GuestNIC.
type VM struct {
	*Namespace
	VMSpec
	Node *Node

	relay *relay
}

// Plug makes a VM and plugs it into the integration bridge as Nova does. It does not wait for an agent to wire it.
func (n *Node) Plug(ctx context.Context, spec VMSpec) (*VM, error) {
	spec.MTU = cmp.Or(spec.MTU, tenantMTU)
	spec.Device = cmp.Or(spec.Device, spec.deviceName("tap"))
	spec.Bridge = cmp.Or(spec.Bridge, IntegrationBridge)
	ns, err := n.NewNamespace("VM " + string(spec.Port))
	if err != nil {
		return nil, err
	}
	vm := &VM{Namespace: ns, VMSpec: spec, Node: n}
	if err := vm.connect(); err != nil {
		return nil, err
	}
	if err := vm.configure(); err != nil {
		return nil, err
	}
	if spec.Hybrid {
		if err := vm.addLinuxBridge(ctx); err != nil {
			return nil, err
		}
	}
	id := strconv.Quote(string(spec.Port))
	failMode := "secure"
	if spec.Bridge != IntegrationBridge {
		failMode = "[]" // No agent gives it flows.
	}
	_, err = n.Run(ctx, "ovs-vsctl", "--may-exist", "add-br", spec.Bridge,
		"--", "set", "Bridge", spec.Bridge, "datapath_type="+string(n.Datapath), "fail_mode="+failMode,
		"--", "add-port", spec.Bridge, vm.SwitchPort(),
		"--", "set", "Interface", vm.SwitchPort(), "external_ids:iface-id="+id, "external_ids:vm-uuid="+id,
		"external_ids:iface-status=active", "external_ids:attached-mac="+strconv.Quote(spec.MAC.String()),
		"ofport_request="+cmp.Or(spec.ofport, "[]"))
	if err != nil {
		return nil, err
	}
	return vm, nil
}

func (vm *VM) connect() (err error) {
	ends := cable{{vm.Node.Namespace, vm.Device}, {vm.Namespace, GuestNIC}}
	if vm.NIC == Veth {
		err = ends.addVethAt(vm.ifindex, vm.MTU, vm.Node.Datapath)
	} else if vm.relay, err = ends.addTaps(vm.MTU, vm.Node.Datapath); err == nil {
		vm.Node.onClose(vm.relay.close)
	}
	if err != nil {
		return err
	}
	if vm.NIC == Tap {
		vm.relay.start()
	}
	if err := vm.withLink(GuestNIC, "set the MAC", func(link netlink.Link) error {
		return vm.Netlink.LinkSetHardwareAddr(link, vm.MAC[:])
	}); err != nil {
		return err
	}
	if err := vm.Node.silence(vm.Device); err != nil {
		return err
	}
	return ends.setUp()
}

func (vm *VM) configure() error {
	if err := vm.AddAddress(GuestNIC, vm.Addresses...); err != nil {
		return err
	}
	for _, gateway := range vm.Gateways {
		if err := vm.AddRoute(netip.PrefixFrom(gateway, 0).Masked(), gateway); err != nil {
			return err
		}
	}
	return nil
}

// IPv4 returns the VM's first IPv4 address, or the zero address if it was given none.
func (vm *VM) IPv4() netip.Addr { return vm.firstAddress(netip.Addr.Is4) }

// IPv6 returns the VM's first IPv6 address, or the zero address if it was given none.
func (vm *VM) IPv6() netip.Addr { return vm.firstAddress(netip.Addr.Is6) }

func (vm *VM) firstAddress(inFamily func(netip.Addr) bool) netip.Addr {
	for _, address := range vm.Addresses {
		if inFamily(address.Addr()) {
			return address.Addr()
		}
	}
	return netip.Addr{}
}

// Unplug takes the VM's port off the bridge and destroys the VM.
func (vm *VM) Unplug(ctx context.Context) error {
	defer vm.Close()
	_, err := vm.Node.Run(ctx, "ovs-vsctl", "--if-exists", "del-port", vm.SwitchPort())
	if vm.Hybrid {
		err = errors.Join(err, vm.removeLinuxBridge())
	}
	if vm.relay != nil {
		vm.relay.close()
		return err
	}
	return errors.Join(err, vm.Node.deleteLink(vm.Device))
}
