package loader

import (
	"bytes"
	"fmt"
	"slices"
	"testing"

	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/bpf"
	"shunt/maps"
)

// These tests look at what travels beside a frame, and decides how a real NIC or a guest with several queues fares.

const (
	queues = 4
	// manyFlows leave one of the queues unused in fewer than one run in ten million.
	manyFlows = 64
	// vnetHeader is the size of the virtio header before each of a tap's frames.
	vnetHeader = 10
)

// plugQueuedTap moves vm1 of the network red to a tap, and returns the guest's side of each queue.
func (r *rig) plugQueuedTap(count int) (files []int) {
	name := fmt.Sprintf("tap%d", devicesMade.Add(1))
	for range count {
		request, err := unix.NewIfreq(name)
		must(r.t, err)
		request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_MULTI_QUEUE | unix.IFF_VNET_HDR)
		file, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		must(r.t, err)
		r.t.Cleanup(func() { must(r.t, unix.Close(file)) })
		must(r.t, unix.IoctlIfreq(file, unix.TUNSETIFF, request))
		files = append(files, file)
	}
	tap, err := netlink.LinkByName(name)
	must(r.t, err)
	must(r.t, netlink.LinkSetUp(tap))
	r.red1 = maps.Ifindex(tap.Attrs().Index)
	r.red.Ports[0] = r.port(r.red1, vm1, true)
	r.write(r.red)
	must(r.t, r.fastPath.Attach(r.red1, PortRole))
	return files
}

// deliver sends a leased packet in from the tunnel, and returns the queue and the virtio flags with which it arrives.
func (r wiredRig) deliver(t *testing.T, p packet, through tunnel, tap []int) (queue int, flags byte) {
	t.Helper()
	behind := r.behindTunnel(r.fastPath.collection.Programs[bpf.ShuntProgShuntTunnel], through)
	behind.forwards(t, p.bytes())
	r.sent(r.red1, p)
	if !behind.forwards(t, p.bytes()) || !r.enter(r.uplink, p.through(through).bytes()) {
		t.Fatalf("the flow does not hit; misses: %v", r.counters().MissReasons)
	}
	buffer := make([]byte, 2048)
	await(t, "the guest has the packet", func() bool {
		queue = slices.IndexFunc(tap, func(file int) bool {
			for {
				size, err := unix.Read(file, buffer)
				if err != nil || bytes.Equal(buffer[vnetHeader:size], p.bytes()) {
					return err == nil
				}
			}
		})
		return queue >= 0
	})
	return queue, buffer[0]
}

// nextFlow returns a packet of the nth flow, and ends the leases of the others, which could fill its bucket.
func (r *rig) nextFlow(p packet, n int) packet {
	r.eachFlow(func(flow *bpf.ShuntFlow) { flow.Plan.Expires = 0 })
	return p.with(func(p *packet) { p.fromPort = uint16(30000 + n) })
}

func TestQueuesOfATapShareDecapsulatedFlows(t *testing.T) {
	r := newWiredRig(t)
	tap := r.plugQueuedTap(queues)
	for _, through := range []tunnel{fromPeer, {from: peer.v6(), to: here.v6(), vni: redVNI}} {
		r.useUnderlay(through.to, through.from)
		for _, p := range []packet{remoteUDP.reply(), remoteUDP.reply().v6()} {
			var used [queues]int
			for n := 0; n < manyFlows && slices.Contains(used[:], 0); n++ {
				queue, _ := r.deliver(t, r.nextFlow(p, n), through, tap)
				used[queue]++
			}
			if slices.Contains(used[:], 0) {
				t.Errorf("flows from %s, through a tunnel from %s, have taken the queues %v times", p.from.ip, through.from.ip, used)
			}
		}
	}
}

func TestChecksumVerdictOfTheNICOutlastsDecapsulation(t *testing.T) {
	r := newWiredRig(t)
	tap := r.plugQueuedTap(1)
	verify := asm.Instructions{asm.Mov.Reg(asm.R1, asm.R6), asm.Mov.Imm(asm.R2, unix.BPF_CSUM_LEVEL_INC), asm.FnCsumLevel.Call()}
	// The NIC has verified nothing, the outer UDP header, or the inner one too.
	for verified, want := range []bool{false, false, true} {
		nic := r.before(r.fastPath.collection.Programs[bpf.ShuntProgShuntUplink], slices.Repeat(verify, verified)...)
		must(t, r.fastPath.attachTC(r.uplink, tcIngress, nic))
		for _, p := range []packet{remoteUDP.reply(), remoteUDP.reply().v6()} {
			if _, flags := r.deliver(t, p, fromPeer, tap); flags&unix.VIRTIO_NET_HDR_F_DATA_VALID != 0 != want {
				t.Errorf("with %d checksums verified, the guest gets the flags %#x for a packet from %s", verified, flags, p.from.ip)
			}
		}
	}
}

func TestQueuesOfANICShareEncapsulatedFlows(t *testing.T) {
	r := newRig(t, TC)
	tap := r.plugQueuedTap(1)[0]
	nic := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "queued", NumTxQueues: queues, NumRxQueues: queues}, PeerName: "queuedpeer"}
	must(t, netlink.LinkAdd(nic))
	t.Cleanup(func() { must(t, netlink.LinkDel(nic)) })
	cable, err := netlink.LinkByName(nic.PeerName)
	must(t, err)
	must(t, netlink.LinkSetUp(cable))
	wire := listen(t, nic.Index)
	r.uplink = maps.Ifindex(nic.Index)
	r.useUnderlay(here, peer)

	// The socket's filter cuts each frame to a length that tells its queue.
	const ancillaryQueue, shortest = 0xfffff000 + 24, 100
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: ancillaryQueue},
		{Code: unix.BPF_ALU | unix.BPF_ADD | unix.BPF_K, K: shortest},
		{Code: unix.BPF_RET | unix.BPF_A},
	}
	must(t, unix.SetsockoptSockFprog(wire, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}))

	// All flows get the same outer headers, so only the inner ones can spread them.
	var used [queues]int
	for n := 0; n < manyFlows && slices.Contains(used[:], 0); n++ {
		p, buffer := r.nextFlow(remoteUDP, n), make([]byte, 2048)
		r.establish(r.red1, p, r.uplink, p.through(toPeer))
		await(t, "the packet is on the wire", func() bool {
			_, _ = unix.Write(tap, append(make([]byte, vnetHeader), p.bytes()...))
			for {
				size, err := unix.Read(wire, buffer)
				if err != nil {
					return false
				}
				if bytes.Equal(buffer[:shortest], p.through(toPeer).bytes()[:shortest]) {
					used[size-shortest]++
					return true
				}
			}
		})
	}
	if slices.Contains(used[:], 0) {
		t.Errorf("the flows have taken the queues %v times", used)
	}
}
