package loader

import (
	"encoding/binary"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"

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

// decapsulatesSegmented reports whether the kernel lets a program take a UDP tunnel's headers off a packet that is yet to be
// segmented. One that does not refuses the flag.
func decapsulatesSegmented() bool {
	const decapUDP, vxlanOverhead = 1 << 10, 50 // The first is ADJ_ROOM_DECAP_UDP.
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: "shunt_probe", Type: ebpf.SchedCLS, Instructions: asm.Instructions{
		asm.Mov.Imm(asm.R2, -vxlanOverhead), asm.Mov.Imm(asm.R3, unix.BPF_ADJ_ROOM_MAC), asm.Mov.Imm(asm.R4, decapUDP),
		asm.FnSkbAdjustRoom.Call(), asm.Return(),
	}})
	if err != nil {
		return false
	}
	defer program.Close()
	frame := make([]byte, 128)
	binary.BigEndian.PutUint16(frame[12:], unix.ETH_P_IP)
	refusal, err := program.Run(&ebpf.RunOptions{Data: frame})
	return err == nil && refusal == 0
}
