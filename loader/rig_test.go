package loader

import (
	"bytes"
	"cmp"
	"net/netip"
	"testing"

	"github.com/cilium/ebpf"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// The rig's node has the VXLAN networks red and blue, whose ports have equal addresses, and the flat or VLAN network
// "public". A port named open has no port security.
var (
	vm1, vm2, open = at(1, "10.0.0.1"), at(2, "10.0.0.2"), at(3, "10.0.0.3")
	remote         = at(4, "10.0.0.4")
	here           = at(11, "192.0.2.11")
	peer, farPeer  = at(12, "192.0.2.12"), at(13, "192.0.2.13")

	toPeer   = tunnel{from: here, to: peer, vni: redVNI}
	fromPeer = tunnel{from: peer, to: here, vni: redVNI}
)

const (
	redVNI, blueVNI = 100, 200
	tenantMTU       = 1450
)

// rig runs the programs on frames through BPF_PROG_TEST_RUN. A test plays the part of OVS by calling sent.
type rig struct {
	t        testing.TB
	settings model.FastPathSettings
	fastPath *FastPath
	sw       *Switch

	red1, red2, redOpen, blue1, blue2, uplink, nic maps.Ifindex

	red, blue maps.Network
	slots     map[maps.Ifindex]maps.Slot
	gsoSize   uint32
}

var rigDevices [7]maps.Ifindex

func newRig(t testing.TB, hook Hook, adjust ...func(*model.FastPathSettings)) *rig {
	t.Helper()
	if rigDevices[0] == 0 {
		for i := range rigDevices {
			rigDevices[i] = newDevice(t)
		}
	}
	d := rigDevices
	r := &rig{
		t: t, settings: newSettings(t), slots: map[maps.Ifindex]maps.Slot{},
		red1: d[0], red2: d[1], redOpen: d[2], blue1: d[3], blue2: d[4], uplink: d[5], nic: d[6],
	}
	for _, change := range adjust {
		change(&r.settings)
	}
	r.fastPath = loadOrReuse(t, r.settings, hook)
	// Under some seeds three flows would meet in a bucket, or two senders in a share.
	r.fastPath.node.Seed = 1
	// No UDP flow matures during a test, however slow the machine.
	r.fastPath.node.UdpYouthJiffies = 1 << 30
	must(t, r.fastPath.writeNode())
	var err error
	r.sw, err = r.fastPath.Reset()
	must(t, err)
	r.setUplink(here, false)
	must(t, r.sw.AllowTCP(true))
	must(t, r.sw.KeepAlive())
	must(t, r.sw.RenewTransit())
	must(t, r.sw.SetTunnel(vxlanTo(peer.ip), true))
	must(t, r.sw.SetTunnel(vxlanTo(farPeer.ip), true))

	remotes := []model.RemotePort{{MAC: remote.mac, Peer: peer.ip}}
	r.red = maps.Network{
		ID: "red", Segment: model.Segment{Type: model.NetworkVXLAN, ID: redVNI}, Exit: r.attachment(0, tenantMTU), Remotes: remotes,
		Ports: []maps.Port{r.port(r.red1, vm1, true), r.port(r.red2, vm2, true), r.port(r.redOpen, open, false)},
	}
	r.blue = maps.Network{
		ID: "blue", Segment: model.Segment{Type: model.NetworkVXLAN, ID: blueVNI}, Exit: r.attachment(0, tenantMTU), Remotes: remotes,
		Ports: []maps.Port{r.port(r.blue1, vm1, true), r.port(r.blue2, vm2, true)},
	}
	r.write(r.red)
	r.write(r.blue)
	return r
}

// tunnelDevice returns the device that plays the kernel's for a type of tunnel.
func (r *rig) tunnelDevice(kind model.NetworkType) maps.Ifindex {
	return cmp.Or(map[model.NetworkType]maps.Ifindex{model.NetworkGeneve: r.blue1, model.NetworkGRE: r.blue2}[kind], r.nic)
}

func (r *rig) setUplink(here endpoint, shared bool) {
	uplink := Uplink{Ifindex: r.uplink, IP: here.ip, MAC: here.mac, Port: 4789, Shared: shared}
	for _, kind := range []model.NetworkType{model.NetworkVXLAN, model.NetworkGeneve, model.NetworkGRE} {
		uplink.Devices[maps.EncapsulationOf(kind)] = r.tunnelDevice(kind)
	}
	must(r.t, r.sw.SetUplink(uplink))
}

// useUnderlay moves the node, and the peer that has red's remote port, to other addresses.
func (r *rig) useUnderlay(here, peer endpoint) {
	r.setUplink(here, false)
	must(r.t, r.sw.SetTunnel(vxlanTo(peer.ip), true))
	must(r.t, r.sw.Renew(r.red.Exit.Slot))
	r.red.Remotes = []model.RemotePort{{MAC: remote.mac, Peer: peer.ip}}
	r.write(r.red)
}

func (r *rig) attachment(device maps.Ifindex, mtu int) *maps.Attachment {
	slot, err := r.sw.Allocate()
	must(r.t, err)
	must(r.t, r.sw.Renew(slot))
	r.slots[device] = slot
	return &maps.Attachment{Ifindex: device, Slot: slot, MTU: mtu}
}

func (r *rig) port(device maps.Ifindex, vm endpoint, filtered bool) maps.Port {
	return maps.Port{Port: &model.Port{MAC: vm.mac, IPs: []netip.Addr{vm.ip, vm.v6().ip}}, Filtered: filtered, Device: r.attachment(device, tenantMTU)}
}

func (r *rig) write(network maps.Network) {
	_, err := r.sw.SetNetwork(network.ID, maps.CompileNetwork(network))
	must(r.t, err)
}

// skbContext is struct __sk_buff as far as gso_size.
type skbContext struct {
	_       [2]uint32
	Mark    uint32
	_       [7]uint32
	Ifindex uint32
	_       [33]uint32
	GSOSize uint32
	_       [3]uint32
}

// xdpContext is struct xdp_md.
type xdpContext struct {
	_, DataEnd, _, Ifindex, _, _ uint32
}

const (
	tcPass      = ^uint32(0)
	tcRedirect  = 7
	xdpPass     = 2
	xdpRedirect = 4
)

func (r *rig) run(program string, device maps.Ifindex, frame []byte) (verdict uint32, out []byte) {
	r.t.Helper()
	options := ebpf.RunOptions{Data: frame, DataOut: make([]byte, len(frame)+512), Context: skbContext{Ifindex: uint32(device), GSOSize: r.gsoSize}}
	if program == bpf.ShuntProgShuntXdp {
		options.Context = xdpContext{DataEnd: uint32(len(frame)), Ifindex: uint32(device)}
	}
	verdict, err := r.fastPath.collection.Programs[program].Run(&options)
	must(r.t, err)
	return verdict, options.DataOut
}

// receive gives a frame to a device's input hook, and returns what the hook forwarded, or nil. Whatever the frame,
// the hook must either forward it or pass it on untouched.
func (r *rig) receive(device maps.Ifindex, frame []byte) []byte {
	r.t.Helper()
	program, pass, redirect := bpf.ShuntProgShuntPort, tcPass, uint32(tcRedirect)
	if r.fastPath.hook == XDP {
		program, pass, redirect = bpf.ShuntProgShuntXdp, xdpPass, xdpRedirect
	} else if device == r.uplink {
		program = bpf.ShuntProgShuntUplink
	}
	verdict, out := r.run(program, device, frame)
	if verdict == redirect {
		return out
	}
	if verdict != pass || !bytes.Equal(out, frame) {
		r.t.Fatalf("a frame that was not forwarded got verdict %d and became\n%x, from\n%x", verdict, out, frame)
	}
	return nil
}

// sent shows the confirming hook a packet that OVS sends.
func (r *rig) sent(device maps.Ifindex, p packet) {
	r.t.Helper()
	if verdict, out := r.run(bpf.ShuntProgShuntConfirm, device, p.bytes()); verdict != tcPass || !bytes.Equal(out, p.bytes()) {
		r.t.Fatalf("the confirming hook gave verdict %d and left\n%x", verdict, out)
	}
}

func (r *rig) counters() maps.Counters {
	counters, err := r.fastPath.Counters()
	must(r.t, err)
	return counters
}

func (r *rig) misses(device maps.Ifindex, p packet, reason string) {
	r.t.Helper()
	r.frameMisses(device, p.bytes(), reason)
}

func (r *rig) frameMisses(device maps.Ifindex, frame []byte, reason string) {
	r.t.Helper()
	before := r.counters()
	if r.receive(device, frame) != nil {
		r.t.Fatalf("the packet was forwarded; want a miss for %s", reason)
	}
	after := r.counters()
	if after.Misses != before.Misses+1 || after.MissReasons[reason] != before.MissReasons[reason]+1 {
		for other, count := range after.MissReasons {
			if count != before.MissReasons[other] {
				r.t.Errorf("counted as %s", other)
			}
		}
		r.t.Fatalf("want one miss for %s", reason)
	}
}

// hits checks that in is forwarded as out, to the device output.
func (r *rig) hits(input maps.Ifindex, in packet, output maps.Ifindex, out packet) {
	r.t.Helper()
	before := r.counters().Hits
	got := r.receive(input, in.bytes())
	if got == nil {
		r.t.Fatalf("the packet was not forwarded; misses: %v", r.counters().MissReasons)
	}
	if !bytes.Equal(got, out.bytes()) {
		r.t.Fatalf("forwarded\n%x, want\n%x", got, out.bytes())
	}
	if r.counters().Hits != before+1 {
		r.t.Fatal("the hit was not counted")
	}
	// A test run does not say where a redirect leads, so the flow has to.
	found := false
	r.eachFlow(func(flow *bpf.ShuntFlow) { found = found || flow.Plan.Ifindex == uint32(output) })
	if !found {
		r.t.Fatalf("no flow leads to device %d", output)
	}
}

// establish takes a flow from its first packet to its first hit.
func (r *rig) establish(input maps.Ifindex, in packet, output maps.Ifindex, out packet) {
	r.t.Helper()
	r.misses(input, in, "unconfirmed")
	r.sent(output, out)
	r.hits(input, in.next(), output, out.next())
}

// eachFlow shows visit every used entry of the cache, and stores what it changes.
func (r *rig) eachFlow(visit func(*bpf.ShuntFlow)) {
	r.t.Helper()
	kernel := r.fastPath.collection.Maps[bpf.ShuntMapFlows]
	slots, flows := make([]uint32, kernel.MaxEntries()), make([]bpf.ShuntFlow, kernel.MaxEntries())
	if n, err := kernel.BatchLookup(new(ebpf.MapBatchCursor), slots, flows, nil); n != len(flows) {
		r.t.Fatal(err)
	}
	for i, flow := range flows {
		if flow.Checksum == 0 {
			continue
		}
		if visit(&flow); flow != flows[i] {
			must(r.t, kernel.Put(slots[i], flow))
		}
	}
}

func vxlanTo(peer netip.Addr) model.Tunnel { return model.Tunnel{Type: model.NetworkVXLAN, Peer: peer} }
