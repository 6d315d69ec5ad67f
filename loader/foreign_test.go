package loader

import (
	"errors"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/maps"
)

// addForeignProgram attaches another's program to a device in the kernel's newest way, and returns what removes it.
func addForeignProgram(t *testing.T, device maps.Ifindex, at point) (remove func() error) {
	program := assemble(t, ebpf.SchedCLS)
	attached, err := link.AttachTCX(link.TCXOptions{Interface: int(device), Program: program, Attach: at.tcx()})
	if !errors.Is(err, ebpf.ErrNotSupported) {
		must(t, err)
		t.Cleanup(func() { attached.Close() })
		return attached.Detach
	}
	must(t, addClsact(device))
	filter := &netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: int(device), Parent: at.parent(), Handle: 1, Priority: 0xf001, Protocol: unix.ETH_P_ALL},
		Fd:          program.FD(), Name: "other", DirectAction: true,
	}
	must(t, netlink.FilterAdd(filter))
	return func() error { return netlink.FilterDel(filter) }
}

func addShaper(t *testing.T, device maps.Ifindex) (remove func() error) {
	shaper := netlink.NewHtb(netlink.QdiscAttrs{LinkIndex: int(device), Handle: netlink.MakeHandle(1, 0), Parent: netlink.HANDLE_ROOT})
	must(t, netlink.QdiscAdd(shaper))
	return func() error { return netlink.QdiscDel(shaper) }
}

func TestADeviceWithControlThatARedirectSkipsIsRefused(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		f := load(t, newSettings(t), hook)
		for name, c := range map[string]struct {
			add     func(maps.Ifindex) func() error
			refused bool
		}{
			"an ingress program": {func(d maps.Ifindex) func() error { return addForeignProgram(t, d, tcIngress) }, true},
			"an egress program":  {func(d maps.Ifindex) func() error { return addForeignProgram(t, d, tcEgress) }, hook == XDP},
			"a shaper":           {func(d maps.Ifindex) func() error { return addShaper(t, d) }, hook == XDP},
		} {
			device := newDevice(t)
			for _, order := range []string{"before", "after"} {
				remove := c.add(device)
				if err := f.Attach(device, PortRole); errors.Is(err, ErrForeignFilter) != c.refused || !c.refused && err != nil {
					t.Errorf("with %s that came %s the hooks, got %v; want a refusal: %t", name, order, err, c.refused)
				}
				must(t, remove())
				must(t, f.Attach(device, PortRole))
			}
		}
	})
}

func TestNativeXDPLeavesATapWithAnEgressProgramToTC(t *testing.T) {
	r, p := newRig(t, TC, withUplinkXDP), remoteUDP.reply()
	r.plugTap()
	must(t, r.fastPath.Attach(r.red1, PortRole))
	must(t, r.fastPath.AdjustNativeXDP(r.red1, PortRole))
	r.leaseByTunnel(p, r.red1)
	r.wantNative(p, true)
	addForeignProgram(t, r.red1, tcEgress)
	must(t, r.fastPath.AdjustNativeXDP(r.red1, PortRole))
	r.wantNative(p, false)
}
