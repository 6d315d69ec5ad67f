package loader

import (
	"bytes"
	"encoding/binary"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"shunt/agent/linux/netdev"
	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

var vlanStripping = []string{"rx-vlan-hw-parse", "rx-vlan-stag-hw-parse"}

func withUplinkXDP(settings *model.FastPathSettings) { settings.UplinkXDP = true }

// plugTap gives the node native XDP and moves vm1 of the network red to a real tap. It returns the guest's side of it.
func (r *rig) plugTap() *os.File {
	uplink, _ := newUplink(r.t)
	must(r.t, r.fastPath.AdjustNativeXDP(maps.Ifindex(uplink.Attrs().Index), UplinkRole))
	tap := &netlink.Tuntap{Mode: netlink.TUNTAP_MODE_TAP, Flags: netlink.TUNTAP_NO_PI, Queues: 1, NonPersist: true}
	must(r.t, netlink.LinkAdd(tap))
	r.t.Cleanup(func() { must(r.t, tap.Fds[0].Close()) })
	must(r.t, netlink.LinkSetUp(tap))
	r.red1 = maps.Ifindex(tap.Index)
	r.red.Ports[0] = r.port(r.red1, vm1, true)
	r.write(r.red)
	must(r.t, r.fastPath.AdjustNativeXDP(r.red1, PortRole))
	return tap.Fds[0]
}

// native returns what the driver's program forwarded, or nil if it passed the frame on untouched.
func (r *rig) native(frame []byte) []byte {
	r.t.Helper()
	options := ebpf.RunOptions{Data: frame, DataOut: make([]byte, len(frame)+512)}
	verdict, err := r.fastPath.collection.Programs[bpf.ShuntProgShuntNative].Run(&options)
	must(r.t, err)
	if verdict == xdpRedirect {
		return options.DataOut
	}
	if verdict != xdpPass || !bytes.Equal(options.DataOut, frame) {
		r.t.Fatalf("a frame that was not forwarded got verdict %d and became\n%x, from\n%x", verdict, options.DataOut, frame)
	}
	return nil
}

func (r *rig) wantNative(p packet, forwarded bool) {
	r.t.Helper()
	if got := r.native(p.through(fromPeer).bytes()); forwarded != (got != nil) || forwarded && !bytes.Equal(got, p.bytes()) {
		r.t.Fatalf("got %x; want the packet forwarded: %t", got, forwarded)
	}
}

// withUnfinishedChecksum returns the frame of a sender that leaves the UDP checksum to its NIC.
func withUnfinishedChecksum(p packet) []byte {
	const payload, udpHeader = 32, 8
	sum := uint32(unix.IPPROTO_UDP + udpHeader + payload)
	for addresses := append(p.from.ip.AsSlice(), p.to.ip.AsSlice()...); len(addresses) > 0; addresses = addresses[2:] {
		sum += uint32(binary.BigEndian.Uint16(addresses))
	}
	frame := p.bytes()
	binary.BigEndian.PutUint16(frame[len(frame)-payload-2:], uint16(sum%0xffff))
	return frame
}

func TestNativeXDPTakesOnlyLeasedUDPForATap(t *testing.T) {
	r := newRig(t, TC, withUplinkXDP)
	r.plugTap()
	must(t, r.fastPath.AdjustNativeXDP(r.red2, PortRole))
	udp := remoteUDP.reply()
	tcp, toVeth := udp.with(func(p *packet) { p.tcp = "A" }), packet{from: remote, to: vm2}

	for _, p := range []packet{udp, udp.v6()} {
		r.wantNative(p, false)
		r.leaseByTunnel(p, r.red1)
		r.wantNative(p, true)
		outer := func(change func(*tunnel)) []byte {
			changed := fromPeer
			change(&changed)
			return p.through(changed).bytes()
		}
		unknownFlag := outer(func(*tunnel) {})
		unknownFlag[42] |= 0x80
		for name, frame := range map[string][]byte{
			"no tunnel":              p.bytes(),
			"an unknown flag":        unknownFlag,
			"another network":        outer(func(o *tunnel) { o.vni = blueVNI }),
			"an outer checksum":      outer(func(o *tunnel) { o.checksum = true }),
			"a congestion mark":      outer(func(o *tunnel) { o.tos = 3 }),
			"an unfinished checksum": withUnfinishedChecksum(p.through(fromPeer)),
		} {
			if r.native(frame) != nil {
				t.Errorf("a frame with %s was forwarded", name)
			}
		}
	}
	r.leaseByTunnel(tcp, r.red1)
	r.wantNative(tcp, false)
	r.leaseByTunnel(toVeth, r.red2)
	r.wantNative(toVeth, false)

	// A packet that climbs the stack is not overtaken.
	r.wantNative(udp.with(func(p *packet) { p.size = tenantMTU }), false)
	r.wantNative(udp, false)
	r.leaseByTunnel(udp, r.red1)
	r.wantNative(udp, true)

	must(t, SetMode(r.settings.PinPath, Off))
	r.wantNative(udp, false)
	must(t, SetMode(r.settings.PinPath, On))
	r.wantNative(udp, true)

	must(t, netlink.QdiscAdd(&netlink.GenericQdisc{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: int(r.red1), Parent: netlink.HANDLE_ROOT}, QdiscType: "pfifo"}))
	must(t, r.fastPath.AdjustNativeXDP(r.red1, PortRole))
	r.wantNative(udp, false)
}

func hasNativeXDP(t *testing.T, device maps.Ifindex) bool {
	t.Helper()
	found, err := netlink.LinkByIndex(int(device))
	must(t, err)
	return found.Attrs().Xdp != nil && found.Attrs().Xdp.AttachMode == nl.XDP_ATTACHED_DRV
}

// newUplink returns a device that is fit for native XDP, and the other end of its cable.
func newUplink(t testing.TB) (uplink, cable netlink.Link) {
	uplink, err := netlink.LinkByIndex(int(newDevice(t)))
	must(t, err)
	cable, err = netlink.LinkByIndex(uplink.Attrs().ParentIndex)
	must(t, err)
	must(t, netdev.SetFeatures(uplink.Attrs().Name, false, vlanStripping...))
	return uplink, cable
}

func TestNativeXDPDeliversIntoARealTap(t *testing.T) {
	r := newRig(t, TC, withUplinkXDP)
	guest, p := r.plugTap(), remoteUDP.reply()
	r.leaseByTunnel(p, r.red1)
	uplink, cable := newUplink(t)
	must(t, netlink.LinkSetUp(uplink))
	must(t, netlink.LinkSetUp(cable))
	must(t, r.fastPath.AdjustNativeXDP(maps.Ifindex(uplink.Attrs().Index), UplinkRole))

	socket, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	defer unix.Close(socket)
	// A cable loses frames until the kernel has seen its carrier, and the tap also gets the kernel's own.
	for frame, deadline := make([]byte, 2048), time.Now().Add(time.Minute); time.Now().Before(deadline); {
		_ = unix.Sendto(socket, p.through(fromPeer).bytes(), 0, &unix.SockaddrLinklayer{Ifindex: cable.Attrs().Index})
		must(t, guest.SetReadDeadline(time.Now().Add(50*time.Millisecond)))
		if size, _ := guest.Read(frame); bytes.Equal(frame[:size], p.bytes()) {
			return
		}
	}
	t.Fatal("the packet did not reach the guest")
}

func TestNativeXDPGoesOnlyOnAFitUplink(t *testing.T) {
	settings := newSettings(t)
	unasked := load(t, settings, TC)
	withUplinkXDP(&settings)
	asked := load(t, settings, TC)
	device, cable := newUplink(t)
	uplink := maps.Ifindex(device.Attrs().Index)
	adjust := func(f *FastPath, device maps.Ifindex, role Role, attached bool, reason string) {
		t.Helper()
		err := f.AdjustNativeXDP(device, role)
		if hasNativeXDP(t, device) != attached || (err == nil) != (reason == "") || err != nil && !strings.Contains(err.Error(), reason) {
			t.Fatalf("got %v; want attached: %t, and the reason %q", err, attached, reason)
		}
	}

	adjust(asked, uplink, UplinkRole, true, "")
	adjust(unasked, uplink, UplinkRole, false, "")
	adjust(asked, uplink, UplinkRole, true, "")
	adjust(asked, uplink, PortRole, false, "")
	for _, feature := range vlanStripping {
		adjust(asked, uplink, UplinkRole, true, "")
		must(t, netdev.SetFeatures(device.Attrs().Name, true, feature))
		adjust(asked, uplink, UplinkRole, false, feature)
		must(t, netdev.SetFeatures(device.Attrs().Name, false, feature))
	}
	adjust(asked, uplink, UplinkRole, true, "")
	must(t, asked.Detach(uplink))
	if hasNativeXDP(t, uplink) {
		t.Fatal("the program outlasts Detach")
	}

	must(t, netlink.LinkSetMTU(cable, 9000))
	adjust(asked, uplink, UplinkRole, false, "refuses the program")
	bridge := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: device.Attrs().Name + "br"}}
	must(t, netlink.LinkAdd(bridge))
	adjust(asked, maps.Ifindex(bridge.Index), UplinkRole, false, "not a NIC")
}
