//go:build e2e

package traffic_test

import (
	"fmt"
	"slices"
	"strings"

	"github.com/cilium/ebpf"

	"shunt/agent/admin"
	"shunt/agent/model"
	"shunt/agent/source/topology"
)

func (c cloud) fullMap() {
	node, bystander := c.Member("node1"), c.open("udp", "far")
	c.wantFast(bystander)
	devices, err := ebpf.LoadPinnedMap(node.Path(model.DefaultPinPath+"/devices"), nil)
	c.Must(err)
	defer devices.Close()
	var padding []uint64
	for ifindex := uint64(1 << 20); devices.Put(ifindex, make([]byte, devices.ValueSize())) == nil; ifindex++ {
		padding = append(padding, ifindex)
	}

	c.Edit(func(f *topology.File) {
		late := *f.Port("near")
		late.Name, late.Network = "late", "red"
		f.Ports = append(f.Ports, late)
	})
	c.Cleanup(func() { c.Must(c.Unplug(c.Deadline(), "late")) })
	late := func(status admin.SwitchStatus) admin.Port {
		return status.Ports[slices.IndexFunc(status.Ports, func(p admin.Port) bool { return p.ID == "late" })]
	}
	const reason = "no room in the map devices"
	status := c.Status(node)
	if port := late(status); port.State != admin.PortUp || port.Accelerated || !strings.Contains(port.Reason, reason) ||
		!status.FastPath.Enabled || !strings.Contains(strings.Join(status.FastPath.Limits, "\n"), reason) {
		c.Fatalf("status has %+v and %+v", port, status.FastPath)
	}
	c.wantFast(bystander)

	_, err = devices.BatchDelete(padding, nil)
	c.Must(err)
	c.Await(func() error {
		if status := c.Status(node); !late(status).Accelerated || len(status.FastPath.Limits) > 0 {
			return fmt.Errorf("with room in the map, status has %+v and %q", late(status), status.FastPath.Limits)
		}
		return nil
	})
}
