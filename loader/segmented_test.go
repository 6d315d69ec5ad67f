package loader

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/safchain/ethtool"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"shunt/bpf"
)

// vnet is the virtio header of a frame that is to be segmented.
type vnet struct {
	Flags, GSOType                            uint8
	Headers, SegmentSize, SumStart, SumOffset uint16
}

func command(t *testing.T, format string, args ...any) {
	t.Helper()
	words := strings.Fields(fmt.Sprintf(format, args...))
	if output, err := exec.CommandContext(t.Context(), words[0], words[1:]...).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", words, err, output)
	}
}

// offloaded returns a TCP packet as a guest hands it over, with the sum of its pseudo-header for a checksum.
func offloaded(t *testing.T, p packet, segmentSize uint16) []byte {
	frame, header := p.bytes(), vnet{unix.VIRTIO_NET_HDR_F_NEEDS_CSUM, unix.VIRTIO_NET_HDR_GSO_TCPV4, 0, segmentSize, 14 + 20, 16}
	if p.from.ip.Is6() {
		header.GSOType, header.SumStart = unix.VIRTIO_NET_HDR_GSO_TCPV6, 14+40
	}
	header.Headers = header.SumStart + 20
	sum := gopacket.ComputeChecksum(append(p.from.ip.AsSlice(), p.to.ip.AsSlice()...), uint32(unix.IPPROTO_TCP+20+p.size))
	binary.BigEndian.PutUint16(frame[header.SumStart+header.SumOffset:], ^gopacket.FoldChecksum(sum))
	prefix, err := binary.Append(nil, binary.NativeEndian, header)
	must(t, err)
	return append(prefix, frame...)
}

// peersTunnel makes the far end of the uplink's cable the peer, and returns a socket that sends into its VXLAN device.
func (r wiredRig) peersTunnel(t *testing.T, through tunnel) (socket int, nic string) {
	near, err := netlink.LinkByIndex(int(r.uplink))
	must(t, err)
	nic, name := near.Attrs().Name+"peer", fmt.Sprintf("vx%d", devicesMade.Add(1))
	options := "noudpcsum"
	if command(t, "ip address add %s peer %s dev %s nodad", through.from.ip, through.to.ip, nic); through.from.ip.Is6() {
		options = "udp6zerocsumtx"
	}
	t.Cleanup(func() { must(t, netlink.LinkDel(near)) })
	command(t, "ip neighbour add %s lladdr %s dev %s", through.to.ip, net.HardwareAddr(through.to.mac[:]), nic)
	command(t, "ip link add %s up type vxlan id %d local %s remote %s dstport 4789 dev %s %s", name, through.vni, through.from.ip, through.to.ip, nic, options)
	device, err := netlink.LinkByName(name)
	must(t, err)
	socket = listen(t, device.Attrs().Index)
	must(t, unix.SetsockoptInt(socket, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1))
	return socket, nic
}

// readStream reads the payload of a flow from a tap until it has size bytes, and returns the most that one frame had.
func readStream(t *testing.T, tap, size int, segmentSize uint16) (payload []byte, largest int) {
	buffer := make([]byte, 1<<16)
	await(t, "the guest has the data", func() bool {
		for n, err := unix.Read(tap, buffer); err == nil; n, err = unix.Read(tap, buffer) {
			var header vnet
			_, err := binary.Decode(buffer, binary.NativeEndian, &header)
			must(t, err)
			decoded := gopacket.NewPacket(buffer[vnetHeader:n], layers.LayerTypeEthernet, gopacket.Default)
			tcp, isTCP := decoded.TransportLayer().(*layers.TCP)
			if !isTCP {
				continue
			}
			must(t, tcp.SetNetworkLayerForChecksum(decoded.NetworkLayer()))
			_, verdict := tcp.VerifyChecksum()
			if header.Flags&unix.VIRTIO_NET_HDR_F_NEEDS_CSUM == 0 && !verdict.Valid ||
				header.Flags&unix.VIRTIO_NET_HDR_F_NEEDS_CSUM != 0 && int(header.SumStart) != n-vnetHeader-len(tcp.Contents)-len(tcp.Payload) ||
				len(tcp.Payload) > int(segmentSize) && header.SegmentSize != segmentSize {
				t.Errorf("%d bytes have come with %+v and the checksum %+v", len(tcp.Payload), header, verdict)
			}
			payload, largest = append(payload, tcp.Payload...), max(largest, len(tcp.Payload))
		}
		return len(payload) >= size
	})
	return payload, largest
}

func (r wiredRig) bytesQueued(t *testing.T) uint64 {
	qdiscs, err := listQdiscs(deviceAt(r.red1))
	must(t, err)
	return qdiscs[slices.IndexFunc(qdiscs, func(q netlink.Qdisc) bool { return q.Type() == "htb" })].Attrs().Statistics.Basic.Bytes
}

func TestSegmentedPacketsLeaveTheirTunnelOnTheUplink(t *testing.T) {
	types, err := os.ReadFile("/sys/kernel/btf/vmlinux")
	must(t, err)
	able := bytes.Contains(types, []byte("BPF_F_ADJ_ROOM_DECAP_L4_UDP"))
	for _, through := range []tunnel{fromPeer, {from: peer.v6(), to: here.v6(), vni: redVNI}} {
		t.Run(through.from.ip.String(), func(t *testing.T) {
			r := newWiredRig(t)
			if r.fastPath.node.DecapsulatesSegmented != able {
				t.Fatalf("the probe says %t", !able)
			}
			r.useUnderlay(through.to, through.from)
			tap := r.plugQueuedTap(1)[0]
			// A shaper has to make sense of the packet's headers.
			must(t, netlink.QdiscAdd(netlink.NewHtb(netlink.QdiscAttrs{LinkIndex: int(r.red1), Parent: netlink.HANDLE_ROOT})))
			sender, nic := r.peersTunnel(t, through)
			features, err := ethtool.NewEthtool()
			must(t, err)
			defer features.Close()
			must(t, features.Change(strings.TrimSuffix(nic, "peer"), map[string]bool{"rx-gro": true}))

			const size, segmentSize = 20_000, 1000
			for i, c := range []struct{ onWire, guestOffloads bool }{{false, true}, {false, false}, {true, true}, {true, false}} {
				// The sender cuts the packet up for a wire, and the receiver's GRO joins what it can.
				must(t, features.Change(nic, map[string]bool{"tx-udp_tnl-segmentation": !c.onWire, "tx-tcp-segmentation": !c.onWire, "tx-tcp6-segmentation": !c.onWire}))
				offloads := 0
				if c.guestOffloads {
					offloads = unix.TUN_F_CSUM | unix.TUN_F_TSO4 | unix.TUN_F_TSO6
				}
				must(t, unix.IoctlSetInt(tap, unix.TUNSETOFFLOAD, offloads))
				inbound := packet{from: remote, to: vm1, tcp: "A"}
				for _, p := range []packet{inbound, inbound.v6()} {
					p = r.nextFlow(p, i)
					r.behindTunnel(r.fastPath.collection.Programs[bpf.ShuntProgShuntTunnel], through).forwards(t, p.bytes())
					r.sent(r.red1, p)
					before, queued := r.counters().Hits, r.bytesQueued(t)
					p.size = size
					_, err := unix.Write(sender, offloaded(t, p, segmentSize))
					must(t, err)
					if !able {
						if r.enter(r.uplink, localUDP.bytes()); !c.onWire && r.counters().Hits != before {
							t.Errorf("a packet from %s has hit", p.from.ip)
						}
						continue
					}
					payload, largest := readStream(t, tap, size, segmentSize)
					t.Logf("%+v from %s: %d hits, and up to %d bytes in a frame", c, p.from.ip, r.counters().Hits-before, largest)
					// It counts the headers of each segment.
					if queued, want := r.bytesQueued(t)-queued, uint64(size+size/segmentSize*(len(p.bytes())-size)); queued < want || queued > want+500 {
						t.Errorf("%+v: the shaper has counted %d bytes from %s, want %d", c, queued, p.from.ip, want)
					}
					if frame := p.bytes(); !bytes.Equal(payload, frame[len(frame)-size:]) {
						t.Errorf("%+v: the data from %s has changed", c, p.from.ip)
					}
					if !c.guestOffloads && largest != segmentSize || c.guestOffloads && !c.onWire && largest != size {
						t.Errorf("%+v: the data from %s has come in frames of up to %d bytes", c, p.from.ip, largest)
					}
				}
			}
		})
	}
}
