package loader

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"

	"shunt/bpf"
	"shunt/maps"
)

// Role is what a device is to the fast path.
type Role uint8

// The roles of a device. Of two that ports on one device call for, the later serves both.
const (
	// PortRole is a VM's tap or a physical network's NIC.
	PortRole Role = iota
	// MeteredPortRole is a tap with a limit on what it sends.
	MeteredPortRole
	// PolicedPortRole is the same where the tap has a policer: OVS's, or the stand-in of HoldPolicer.
	PolicedPortRole
	// UplinkRole is the NIC that carries the tunnels.
	UplinkRole
	// TunnelRole is the kernel datapath's device for one type of tunnel.
	TunnelRole
)

// point is one of a device's hooks. It is part of a pinned link's name.
type point string

const (
	tcIngress point = "ingress"
	tcEgress  point = "egress"
	xdpInput  point = "xdp"
	// nativeInput is XDP in the driver.
	nativeInput point = "native"
)

func (p point) tcx() ebpf.AttachType {
	if p == tcEgress {
		return ebpf.AttachTCXEgress
	}
	return ebpf.AttachTCXIngress
}

// Attach puts this process's programs on a device, replacing an earlier agent's without a gap. It changes nothing if
// they are there already. It refuses a device with traffic control that a redirect would skip.
func (f *FastPath) Attach(ifindex maps.Ifindex, role Role) error {
	if err := f.checkNothingSkipped(ifindex, role); err != nil {
		return err
	}
	programs := f.collection.Programs
	if role != TunnelRole {
		if err := f.attachTC(ifindex, tcEgress, programs[bpf.ShuntProgShuntConfirm]); err != nil {
			return fmt.Errorf("attach to TC egress: %w", err)
		}
	}
	if f.hook == XDP {
		if err := f.attachXDP(ifindex, programs[bpf.ShuntProgShuntXdp]); err != nil {
			return fmt.Errorf("attach to XDP: %w", err)
		}
		return nil
	}
	name := [...]string{
		PortRole: bpf.ShuntProgShuntPort, MeteredPortRole: bpf.ShuntProgShuntLimited, PolicedPortRole: bpf.ShuntProgShuntLimited,
		UplinkRole: bpf.ShuntProgShuntUplink, TunnelRole: bpf.ShuntProgShuntTunnel,
	}[role]
	if err := f.attachTC(ifindex, tcIngress, programs[name]); err != nil {
		return fmt.Errorf("attach to TC ingress: %w", err)
	}
	return nil
}

// attacher attaches programs to the devices of one namespace.
type attacher struct {
	// pinPath has the folder of its links.
	pinPath string
	// noTCX records that the kernel has no tcx links, as before 6.6.
	noTCX bool
	// hooksMade counts the TC hooks that were attached where there was none.
	hooksMade int
}

// attachTC prefers a tcx link, which needs no qdisc and so is not in the way of ingress policing.
func (f *attacher) attachTC(ifindex maps.Ifindex, at point, program *ebpf.Program) error {
	if !f.noTCX {
		err := pinLink(linkPath(f.pinPath, ifindex, at), ifindex, program, func() (link.Link, error) {
			f.hooksMade++
			return link.AttachTCX(link.TCXOptions{Interface: int(ifindex), Program: program, Attach: at.tcx()})
		})
		if f.noTCX = errors.Is(err, ebpf.ErrNotSupported); !f.noTCX {
			return err
		}
	}
	return attachFilter(ifindex, at, program, func() { f.hooksMade++ })
}

// HooksMade grows whenever Attach finds a hook missing, which has then missed packets.
func (f *FastPath) HooksMade() int { return f.hooksMade }

// attachXDP uses generic mode, the one that can redirect to any device.
func (f *FastPath) attachXDP(ifindex maps.Ifindex, program *ebpf.Program) error {
	return pinLink(linkPath(f.pinPath, ifindex, xdpInput), ifindex, program, func() (link.Link, error) {
		return link.AttachXDP(link.XDPOptions{Interface: int(ifindex), Program: program, Flags: link.XDPGenericMode})
	})
}

// Detach takes the programs off a device, which need not exist any more.
func (f *FastPath) Detach(ifindex maps.Ifindex) error {
	var errs []error
	for _, at := range []point{nativeInput, xdpInput, tcIngress, tcEgress} {
		errs = append(errs, unpinLink(linkPath(f.pinPath, ifindex, at)))
	}
	return errors.Join(append(errs, detachFilters(ifindex))...)
}

// DetachAllBut takes the programs, an earlier agent's too, off every device but those to keep.
func (f *FastPath) DetachAllBut(keep func(maps.Ifindex) bool) error {
	return detachAllBut(f.pinPath, keep)
}

func detachAll(pinPath string) error {
	return detachAllBut(pinPath, func(maps.Ifindex) bool { return false })
}

func detachAllBut(pinPath string, keep func(maps.Ifindex) bool) error {
	return errors.Join(unpinLinksBut(pinPath, keep), detachFiltersBut(keep))
}

func programID(program *ebpf.Program) (ebpf.ProgramID, error) {
	info, err := program.Info()
	if err != nil {
		return 0, err
	}
	id, _ := info.ID()
	return id, nil
}
