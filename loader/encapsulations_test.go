package loader

import (
	"testing"

	"github.com/cilium/ebpf/asm"

	"shunt/agent/model"
	"shunt/bpf"
	"shunt/maps"
)

// useTunnels makes a network one of another type, with the same id.
func (r *rig) useTunnels(network *maps.Network, kind model.NetworkType) (out, in tunnel) {
	must(r.t, r.sw.SetTunnel(model.Tunnel{Type: kind, Peer: peer.ip}, true))
	network.Segment.Type = kind
	r.write(*network)
	id := uint32(network.Segment.ID)
	return tunnel{kind: kind, from: here, to: peer, vni: id}, tunnel{kind: kind, from: peer, to: here, vni: id}
}

// leaseFrom gets a flow from a tunnel its lease, at the hook that predicts such packets.
func (r *rig) leaseFrom(through tunnel, in packet, output maps.Ifindex, out packet) {
	r.t.Helper()
	if r.fastPath.hook == XDP {
		r.misses(r.uplink, in.through(through), "unconfirmed")
	} else if r.behindTunnel(r.fastPath.collection.Programs[bpf.ShuntProgShuntTunnel], through).forwards(r.t, in.bytes()) {
		r.t.Fatal("the flow had a lease already")
	}
	r.sent(output, out)
}

func TestGeneveAndGRE(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		for _, kind := range []model.NetworkType{model.NetworkGeneve, model.NetworkGRE} {
			r := newRig(t, hook)
			out, in := r.useTunnels(&r.red, kind)
			for _, p := range []packet{remoteUDP, remoteUDP.v6(), remoteUDP.with(func(p *packet) { p.tcp = "A" })} {
				r.establish(r.red1, p, r.uplink, p.through(out))
				r.leaseFrom(in, p.reply(), r.red1, p.reply())
				r.hits(r.uplink, p.reply().next().through(in), r.red1, p.reply().next())
			}
			flagsAt := map[model.NetworkType]int{model.NetworkGeneve: transportAt + 8, model.NetworkGRE: transportAt}[kind]
			for bit := range 32 {
				frame := remoteUDP.reply().through(in).bytes()
				if frame[flagsAt+bit/8] ^= 1 << (bit % 8); r.receive(r.uplink, frame) != nil {
					t.Errorf("%s was forwarded with bit %d of its first word changed", kind, bit)
				}
			}
		}
	})
}

func TestEqualIDsOfTwoTypesAreTwoNetworks(t *testing.T) {
	forEachHook(t, func(t *testing.T, hook Hook) {
		for _, kind := range []model.NetworkType{model.NetworkGeneve, model.NetworkGRE} {
			r, p := newRig(t, hook), remoteUDP.reply()
			r.blue.Segment.ID = redVNI
			_, toBlue := r.useTunnels(&r.blue, kind)
			r.leaseFrom(fromPeer, p, r.red1, p)
			r.leaseFrom(toBlue, p, r.red1, p)
			if r.receive(r.uplink, p.through(toBlue).bytes()) != nil {
				t.Fatalf("%s was taken for VXLAN", kind)
			}
			r.hits(r.uplink, p.through(fromPeer), r.red1, p)

			// A peer counts only for the types that it has a tunnel of.
			stranger := toBlue
			stranger.from, p.from = farPeer, at(77, "10.0.0.77")
			before := r.counters().MissReasons["unknown_input"]
			r.receive(r.uplink, p.through(stranger).bytes())
			if hook == TC {
				r.behindTunnel(r.fastPath.collection.Programs[bpf.ShuntProgShuntTunnel], stranger).forwards(t, p.bytes())
			}
			if r.counters().MissReasons["unknown_input"] != before+1 {
				t.Errorf("a peer with only VXLAN was heard by %s", kind)
			}
		}
	})
}

func TestGenevesOptionsTakeOVS(t *testing.T) {
	r, p := newRig(t, TC), remoteUDP.reply()
	_, in := r.useTunnels(&r.red, model.NetworkGeneve)
	r.leaseFrom(in, p, r.red1, p)
	program := r.fastPath.collection.Programs[bpf.ShuntProgShuntTunnel]
	if !r.behindTunnel(program, in).forwards(t, p.bytes()) {
		t.Fatal("a packet without options was not forwarded")
	}
	for _, size := range []int32{4, 8} {
		// The bytes of the tunnel's key serve for options.
		withOptions := r.behindTunnel(program, in, asm.Mov.Reg(asm.R1, asm.R6), asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, -8),
			asm.Mov.Imm(asm.R3, size), asm.FnSkbSetTunnelOpt.Call())
		if withOptions.forwards(t, p.bytes()) {
			t.Errorf("a packet with %d bytes of options was forwarded", size)
		}
	}
}
