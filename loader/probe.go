package loader

import (
	"github.com/cilium/ebpf"

	"shunt/agent/model"
	"shunt/maps"
)

// HookFor returns the hook that suits a datapath.
func HookFor(datapath model.Datapath) Hook {
	if datapath == model.UserspaceDatapath {
		return XDP
	}
	return TC
}

// Probe has the kernel verify the programs and make their maps, and lets go of both. Nothing is pinned or attached.
func Probe(settings model.FastPathSettings, hook Hook) error {
	spec, err := specFor(settings, hook)
	if err != nil {
		return err
	}
	for _, m := range spec.Maps {
		m.Pinning = ebpf.PinNone
	}
	collection, err := newCollection(spec, "")
	if err != nil {
		return err
	}
	collection.Close()
	return nil
}

// ProbeDevice returns the refusal that Attach would give for a device's traffic control, and attaches nothing.
func ProbeDevice(settings model.FastPathSettings, hook Hook, ifindex maps.Ifindex, role Role) error {
	return (&FastPath{attacher: attacher{pinPath: settings.PinPath}, hook: hook}).checkNothingSkipped(ifindex, role)
}
