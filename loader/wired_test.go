package loader

import (
	"bytes"
	"encoding/binary"
	"math"
	"testing"
	"time"

	"github.com/gopacket/gopacket/layers"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// A wiredRig has the TC programs attached to veths, for what a test run cannot show: the VLAN tags that travel beside
// a frame, and the way of a redirected one through the confirming hook. Blue is VLAN 7 on the uplink.
type wiredRig struct {
	*rig
	// near has a packet socket on each device, and far one on the other end of its cable.
	near, far map[maps.Ifindex]int
}

const blueVLAN = 7

func newWiredRig(t *testing.T) wiredRig {
	r := wiredRig{newRig(t, TC), map[maps.Ifindex]int{}, map[maps.Ifindex]int{}}
	for device, role := range map[*maps.Ifindex]Role{&r.red1: PortRole, &r.blue1: PortRole, &r.uplink: UplinkRole} {
		*device = newDevice(t)
		near, err := netlink.LinkByIndex(int(*device))
		must(t, err)
		r.near[*device], r.far[*device] = listen(t, near.Attrs().Index), listen(t, near.Attrs().ParentIndex)
		must(t, r.fastPath.Attach(*device, role))
		await(t, "the cable carries frames", func() bool {
			probe := packet{from: at(90, "192.0.2.90"), to: at(91, "192.0.2.91")}.bytes()
			_, _ = unix.Write(r.near[*device], probe)
			_, _ = unix.Write(r.far[*device], probe)
			return arrived(r.far[*device], probe) && arrived(r.near[*device], probe)
		})
	}
	r.red.Ports[0], r.blue.Ports[0] = r.port(r.red1, vm1, true), r.port(r.blue1, vm1, true)
	r.write(r.red)
	r.shareUplink(model.Segment{Type: model.NetworkVLAN, ID: blueVLAN}, true)
	return r
}

func listen(t *testing.T, ifindex int) int {
	must(t, netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: ifindex}}))
	socket, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	t.Cleanup(func() { must(t, unix.Close(socket)) })
	must(t, unix.SetsockoptInt(socket, unix.SOL_PACKET, unix.PACKET_AUXDATA, 1))
	must(t, unix.Bind(socket, &unix.SockaddrLinklayer{Ifindex: ifindex, Protocol: unix.ETH_P_ALL << 8}))
	return socket
}

// arrived reads a socket until it has the frame, or is empty.
func arrived(socket int, want []byte) bool {
	for buffer, control := make([]byte, 2048), make([]byte, 128); ; {
		size, controlSize, _, _, err := unix.Recvmsg(socket, buffer, control, 0)
		if err != nil {
			return false
		}
		var beside unix.TpacketAuxdata
		frame := buffer[:size]
		if _, err := binary.Decode(control[unix.CmsgLen(0):controlSize], binary.NativeEndian, &beside); err == nil && beside.Status&unix.TP_STATUS_VLAN_VALID != 0 {
			frame = tagged(frame, layers.EthernetType(beside.Vlan_tpid), beside.Vlan_tci)
		}
		if bytes.Equal(frame, want) {
			return true
		}
	}
}

// enter sends a frame into a device, and says whether it has hit.
func (r wiredRig) enter(device maps.Ifindex, frame []byte) bool {
	r.t.Helper()
	before := r.counters().Hits
	// The kernel may take its time over the frame, but not overtake it with this one.
	behind := packet{from: at(90, "192.0.2.90"), to: at(92, "192.0.2.92")}.bytes()
	onCores(r.t, allowedCores(r.t)[:1], func(int) error {
		_, err := unix.Write(r.far[device], frame)
		if err == nil {
			_, err = unix.Write(r.far[device], behind)
		}
		return err
	})
	r.awaitAt(r.near[device], behind)
	return r.counters().Hits > before
}

func (r wiredRig) awaitAt(socket int, frame []byte) {
	r.t.Helper()
	for deadline := time.Now().Add(5 * time.Second); !arrived(socket, frame); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatalf("this has not arrived: %x", frame)
		}
	}
}

// carries takes a flow from its first packet to its first hit. A test run confirms, with the tag put beside the frame.
func (r wiredRig) carries(input maps.Ifindex, in []byte, output maps.Ifindex, out packet, vlan uint16) {
	r.t.Helper()
	r.enter(input, in)
	r.leave(output, out, vlan)
	if !r.enter(input, in) {
		r.t.Fatalf("the flow got no lease; misses: %v", r.counters().MissReasons)
	}
	r.awaitAt(r.far[output], out.with(func(p *packet) { p.vlan = vlan }).bytes())
}

// leave shows the confirming hook a packet as the kernel datapath sends it.
func (r wiredRig) leave(device maps.Ifindex, p packet, vlan uint16) {
	confirm := r.door(bpf.ShuntProgShuntConfirm, device)
	if vlan != 0 {
		confirm.program = r.before(confirm.program, pushTag...)
	}
	confirm.forwards(r.t, p.bytes())
}

func TestTagsBesideAFrame(t *testing.T) {
	const customer, service = layers.EthernetTypeDot1Q, layers.EthernetTypeQinQ
	r := newWiredRig(t)
	inbound := remoteUDP.reply()
	r.carries(r.uplink, tagged(inbound.bytes(), customer, blueVLAN), r.blue1, inbound, 0)
	r.carries(r.blue1, remoteUDP.bytes(), r.uplink, remoteUDP, blueVLAN)
	r.blue.Ports[0].QoS = model.QoS{MarkDSCP: true, DSCP: 26}
	r.write(r.blue)
	marked := remoteUDP.with(func(p *packet) { p.port = 5002 })
	r.carries(r.blue1, marked.bytes(), r.uplink, marked.with(func(p *packet) { p.tos = 26 << 2 }), blueVLAN)

	// A guest on the VLAN cannot pass a packet off as the node's own VXLAN.
	r.enter(r.red1, remoteUDP.bytes())
	if r.leave(r.uplink, remoteUDP.through(toPeer), blueVLAN); r.enter(r.red1, remoteUDP.bytes()) {
		t.Error("VXLAN within a VLAN has confirmed a flow")
	}
	r.leaseByTunnel(inbound, r.red1)
	if !r.enter(r.uplink, inbound.through(fromPeer).bytes()) {
		t.Fatal("VXLAN does not hit")
	}

	for name, c := range map[string]struct {
		input maps.Ifindex
		frame []byte
	}{
		"an empty tag":        {r.blue1, tagged(remoteUDP.bytes(), customer, 0)},
		"a service tag":       {r.uplink, tagged(inbound.bytes(), service, blueVLAN)},
		"a tag within a tag":  {r.uplink, tagged(tagged(inbound.bytes(), customer, blueVLAN), customer, blueVLAN+1)},
		"VXLAN within a VLAN": {r.uplink, tagged(inbound.through(fromPeer).bytes(), customer, blueVLAN)},
	} {
		if r.enter(c.input, c.frame) {
			t.Errorf("a frame with %s has hit", name)
		}
	}
}

func TestAForwardedPacketConfirmsNothing(t *testing.T) {
	r := newWiredRig(t)
	r.carries(r.red1, remoteUDP.bytes(), r.uplink, remoteUDP.through(toPeer), 0)
	// The packet that is to renew the lease is dropped by OVS, and the same one follows it.
	r.eachFlow(func(flow *bpf.ShuntFlow) { flow.RenewalMargin = math.MaxUint32 })
	if r.enter(r.red1, remoteUDP.bytes()) || !r.enter(r.red1, remoteUDP.bytes()) {
		t.Fatalf("want a renewal and then a hit, got %+v", r.counters())
	}
	r.awaitAt(r.far[r.uplink], remoteUDP.through(toPeer).bytes())
	if leases := r.counters().Leases; leases != 1 {
		t.Fatalf("%d leases were granted, want 1", leases)
	}
}
