package lab

import (
	"context"
	"fmt"
	"strings"

	"shunt/agent/model"
)

// HandOver destroys the VM on a port, and plugs one into the port heir that has its MAC, its addresses, its ifindex
// and its OpenFlow port number. The new VM hangs on a veth. The topology is left as it is.
func (c *Cluster) HandOver(ctx context.Context, port, heir string) error {
	old := c.vms[port]
	if old == nil {
		return fmt.Errorf("no VM is plugged into port %s", port)
	}
	spec, err := old.numberedSpec(ctx)
	if err != nil {
		return err
	}
	if err := c.Unplug(ctx, port); err != nil {
		return err
	}
	spec.Port, spec.Device, spec.NIC = model.PortID(heir), "", Veth
	vm, err := old.Node.Plug(ctx, spec)
	if err != nil {
		return err
	}
	c.vms[heir] = vm
	got, err := vm.numberedSpec(ctx)
	if err == nil && (got.ifindex != spec.ifindex || got.ofport != spec.ofport) {
		err = fmt.Errorf("%s has ifindex %d and ofport %s instead of %d and %s", vm.Device, got.ifindex, got.ofport, spec.ifindex, spec.ofport)
	}
	return err
}

// numberedSpec returns the VM's spec with the numbers that it has now.
func (vm *VM) numberedSpec(ctx context.Context) (VMSpec, error) {
	link, err := vm.Node.Link(vm.Device)
	if err != nil {
		return VMSpec{}, err
	}
	ofport, err := vm.Node.Run(ctx, "ovs-vsctl", "get", "Interface", vm.SwitchPort(), "ofport")
	spec := vm.VMSpec
	spec.ifindex, spec.ofport = link.Attrs().Index, strings.TrimSpace(ofport)
	return spec, err
}
