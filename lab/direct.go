package lab

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"

	"shunt/agent/linux/netdev"
)

// JoinUplinks cables two nodes' UnderlayNICs straight to each other, and has them receive as a NIC does: finished
// frames in a ring, for which the driver builds socket buffers only if XDP leaves them. An ordinary veth is given
// socket buffers, and has to copy them for XDP.
func (l *Lab) JoinUplinks(a, b *Node) error {
	var ports [2]netlink.Link
	for i, node := range []*Node{a, b} {
		uplinks, err := l.uplinksOf(node.Namespace, []string{UnderlayNIC})
		if err != nil {
			return err
		}
		if ports[i], err = l.fabric.Link(uplinks[0][0].device); err != nil {
			return err
		}
		if err := errors.Join(
			l.fabric.Do(func() error { return finishFrames(ports[i].Attrs().Name) }),
			node.Do(func() error { return finishFrames(UnderlayNIC) }),
		); err != nil {
			return err
		}
	}
	return errors.Join(l.passOn(ports[0], ports[1]), l.passOn(ports[1], ports[0]))
}

// finishFrames leaves nothing to travel beside a veth's frames. GRO gives it its ring.
func finishFrames(device string) error {
	return errors.Join(disableOffloads(device), netdev.SetFeatures(device, true, "rx-gro"))
}

func (l *Lab) passOn(from, to netlink.Link) error {
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: "cable", Type: ebpf.XDP, Instructions: asm.Instructions{
		asm.Mov.Imm(asm.R1, int32(to.Attrs().Index)),
		asm.Mov.Imm(asm.R2, 0),
		asm.FnRedirect.Call(),
		asm.Return(),
	}})
	if err != nil {
		return fmt.Errorf("load the cable's program: %w", err)
	}
	defer program.Close()
	return l.fabric.Do(func() error { return netlink.LinkSetXdpFdWithFlags(from, program.FD(), nl.XDP_FLAGS_DRV_MODE) })
}
