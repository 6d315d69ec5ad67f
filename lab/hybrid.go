package lab

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/vishvananda/netlink"
)

// bridgeFilterSwitches make a Linux bridge show its traffic to iptables. They exist once br_netfilter is loaded.
var bridgeFilterSwitches = []string{"net/bridge/bridge-nf-call-iptables", "net/bridge/bridge-nf-call-ip6tables"}

func (n *Namespace) filterBridges(value string) error {
	for _, key := range bridgeFilterSwitches {
		if err := n.Sysctl(key, value); err != nil {
			return err
		}
	}
	return nil
}

// enableBridgeFilter does what a deployment tool does to a node that is to use the hybrid firewall.
func (n *Node) enableBridgeFilter(ctx context.Context) error {
	if err := n.filterBridges("1"); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if _, err := n.Run(ctx, "modprobe", "br_netfilter"); err != nil {
		return err
	}
	// The module starts out filtering in every namespace.
	return errors.Join(n.lab.fabric.filterBridges("0"), n.filterBridges("1"))
}

func (s VMSpec) deviceName(prefix string) string { return fmt.Sprintf("%s%.11s", prefix, s.Port) }

// LinuxBridge returns the name of a hybrid VM's own bridge.
func (s VMSpec) LinuxBridge() string { return s.deviceName("qbr") }

// SwitchPort returns the name of the VM's port on the integration bridge: its Device, or "qvo…" if it is hybrid.
func (vm *VM) SwitchPort() string {
	if vm.Hybrid {
		return vm.deviceName("qvo")
	}
	return vm.Device
}

// addLinuxBridge puts the VM's device on a bridge of its own, and leads a veth from there, as os-vif does.
func (vm *VM) addLinuxBridge(ctx context.Context) error {
	n := vm.Node
	if err := n.enableBridgeFilter(ctx); err != nil {
		return err
	}
	bridge, inner, outer := vm.LinuxBridge(), vm.deviceName("qvb"), vm.SwitchPort()
	if err := n.Netlink.LinkAdd(&netlink.Bridge{
		LinkAttrs: linkAttrs(bridge, vm.MTU), MulticastSnooping: new(false), AgeingTime: new(uint32(0)),
	}); err != nil {
		return fmt.Errorf("add bridge %s on %s: %w", bridge, n.Name, err)
	}
	ends := cable{{n.Namespace, inner}, {n.Namespace, outer}}
	if err := ends.addVeth(vm.MTU, n.Datapath); err != nil {
		return err
	}
	if err := errors.Join(
		n.silence(bridge), n.silence(inner), n.silence(outer),
		n.withLink(inner, "make promiscuous", n.Netlink.SetPromiscOn),
		n.withLink(outer, "make promiscuous", n.Netlink.SetPromiscOn),
		n.enslave(inner, bridge), n.enslave(vm.Device, bridge), n.SetLinkUp(bridge),
	); err != nil {
		return err
	}
	return ends.setUp()
}

func (vm *VM) removeLinuxBridge() error {
	return errors.Join(vm.Node.deleteLink(vm.SwitchPort()), vm.Node.deleteLink(vm.LinuxBridge()))
}
